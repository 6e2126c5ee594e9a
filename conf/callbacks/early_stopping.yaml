# The rate still falls to zero at trainer.max_epochs, so raise that when you add this.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/tree_distance
  mode: min
  patience: 3
  min_delta: 0.0
