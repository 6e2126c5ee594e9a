# @package _global_
# A first look at a text data set: a frozen encoder and few epochs.
encoder:
  freeze: true
trainer:
  max_epochs: 5
