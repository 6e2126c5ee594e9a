# The cascade hinge loss on a coupled head with path sums.
name: cascade
lr: 3e-3
weight_decay: 0.0
hidden: null  # a hidden layer's width; null: 512 on a frozen text encoder, else 0
margin: 2.0
