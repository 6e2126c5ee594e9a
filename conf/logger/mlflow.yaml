# pip install mlflow
mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,'sqlite:///${output_dir}/mlflow.db'}
  experiment_name: hierloss
  run_name: null
