# Scaled numeric features through hidden layers.
kind: mlp
components: 1024  # sparse rows with more used columns are projected on this many directions
width: 512
depth: 2
dropout: 0.2
lr: 3e-3
weight_decay: 0.1
