# ICD-10-CM inclusion terms of four chapters, labelled with their categories.
kind: demo
label_names: true
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
batch_size: null
