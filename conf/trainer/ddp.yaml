# Every GPU of the machine.
defaults:
  - default
  - _self_

devices: auto
strategy: ddp
