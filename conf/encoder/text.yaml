# A Hugging Face encoder, by name or folder.
kind: text
name: sentence-transformers/all-MiniLM-L6-v2
freeze: false    # true: embed each text once, and train the method alone
max_length: 256  # in tokens
pooling: mean    # or cls
lr: 1e-4
weight_decay: 0.01
