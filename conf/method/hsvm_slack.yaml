# The hierarchical SVM whose slacks are weighted by tree distance.
name: hsvm_slack
lr: 1e-2
weight_decay: 0.1
