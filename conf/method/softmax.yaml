# Cross-entropy on the default's logits, with a fitted temperature and Theorem 1's decoder.
name: softmax
lr: 3e-3
weight_decay: 0.0
hidden: null  # a hidden layer's width; null: 512 on a frozen text encoder, else 0
