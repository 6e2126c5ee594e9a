# A logistic regression per subtree, and the deepest node above one half.
name: plug_in
lr: 2e-2
weight_decay: 0.1
