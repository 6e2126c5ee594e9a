# A run stops by itself. This ends it sooner, before the rate has fallen.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/tree_distance
  mode: min
  patience: 3
  min_delta: 0.0
