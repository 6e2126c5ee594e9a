# The hierarchical SVM whose margins are tree distances.
name: hsvm_margin
lr: 2e-2
weight_decay: 0.1
