# One-versus-all hinges over the labels, blind to the tree.
name: flat_ova
lr: 2e-2
weight_decay: 0.1
