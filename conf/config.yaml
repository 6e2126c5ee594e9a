defaults:
  - _self_
  - encoder: text
  - data: demo
  - method: cascade
  - trainer: default
  - experiment: null

seed: 0
output_dir: null  # null: the first free one of runs/1, runs/2, ...
overwrite: false  # replace an earlier run in output_dir
resume: false     # go on from the last epoch that the run in output_dir finished
start_from: null  # a model folder whose encoder and nodes' weights to start from
