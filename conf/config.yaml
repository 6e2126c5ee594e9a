# The choices of data, encoder, method, optimizer, scheduler and trainer are in hierloss/_settings.py.
defaults:
  - schema/run@_here_
  - _self_
  - encoder: text
  - data: demo
  - method: cascade
  - optimizer: adamw
  - scheduler: auto
  - trainer: default
  - logger: null
  - callbacks: null
  - experiment: null
  - override hydra/job_logging: none

hydra:
  # Both follow output_dir, and without it become the first free one of runs/1, runs/2, ...
  run: {dir: ""}
  sweep: {dir: ""}
  output_subdir: null  # a run writes its own config.yaml
  hydra_logging:  # Hydra's lines, without those of every other library
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
