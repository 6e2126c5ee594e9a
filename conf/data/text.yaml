# Tables of texts and labels.
kind: text
train: null
val: null          # null: val_fraction of the training rows
test: null         # null: test_fraction of the training rows
text: text         # a column, or [several,to,join]
label: label       # a column of paths, codes or names, or [one,per,level]
taxonomy: null     # null: the tree of the labels of all splits
taxonomy_options: {kind: null, keep_parent: null, sep: null, columns: null, sheet: null, lengths: true}
label_names: true  # each label's own name is a training row too
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
batch_size: null   # per process; null: 64 for fine-tuning, 256 for a frozen encoder
