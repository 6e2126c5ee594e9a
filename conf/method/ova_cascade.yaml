# The cascade hinge loss on the paper's independent heads.
name: ova_cascade
lr: 3e-3
weight_decay: 0.0
hidden: null  # a hidden layer's width; null: 512 on a frozen text encoder, else 0
