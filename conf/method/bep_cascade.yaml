# The cascade of binary encoded predictions: a few scores per level.
name: bep_cascade
lr: 2e-2
weight_decay: 0.1
