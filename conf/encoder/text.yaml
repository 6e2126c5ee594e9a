# A Hugging Face encoder, by name or folder.
kind: text
name: sentence-transformers/all-MiniLM-L6-v2
freeze: false    # true: embed each text once, and train the method alone
max_length: 256  # in tokens
pooling: mean    # or cls
words: 0.7       # the weight of the word part of the features; 0 leaves it out
dropout: 0.2
lr: 1e-4
weight_decay: 0.01
