defaults:
  - config
  - schema/comparison@_here_
  - _self_
