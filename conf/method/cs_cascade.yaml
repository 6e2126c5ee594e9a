# The cascade of Crammer and Singer's multiclass hinge.
name: cs_cascade
lr: 1e-2
weight_decay: 0.1
