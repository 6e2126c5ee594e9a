# A hinge for each pair of labels, and a vote; at most 256 labels.
name: all_vs_all
lr: 1e-2
weight_decay: 0.1
