# Numeric tables, .npy arrays or svmlight files, and the encoder for them.
defaults:
  - /schema/features@_here_
  - override /encoder@_global_.encoder: linear
