# Numeric tables, .npy arrays or svmlight files.
defaults:
  - override /encoder@_global_.encoder: linear

kind: features
train: null
val: null           # null: val_fraction of the training rows
test: null          # null: test_fraction of the training rows
train_labels: null  # for .npy: a table with the label column, row for row
val_labels: null
test_labels: null
columns: null       # null: all but the label's
label: label        # a column of paths, codes or names, or [one,per,level]
taxonomy: null      # null: the tree of the labels of all splits
taxonomy_options: {kind: null, keep_parent: null, sep: null, columns: null, sheet: null, lengths: true}
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
batch_size: null    # per process; null: 256
