# pip install wandb
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${output_dir}
  project: hierloss
  entity: null
  group: null
  name: null
  offline: false
