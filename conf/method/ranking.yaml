# Pairwise hinges between the true label and the others, weighted by tree distance.
name: ranking
lr: 2e-2
weight_decay: 0.1
