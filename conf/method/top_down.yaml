# A softmax at each node over its children, followed greedily from the root.
name: top_down
lr: 1e-2
weight_decay: 0.3
