# Always the root: the baseline that learns nothing.
name: root
lr: 0.0
weight_decay: 0.0
