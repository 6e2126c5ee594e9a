"""A toy coding task and a tiny encoder for it, which need no download."""

import random

import pandas as pd
import torch

LABELS = {
    "Animal > Bird > Hen": "hen egg coop",
    "Animal > Bird > Owl": "owl night hoot",
    "Animal > Dog": "dog bark bone",
    "Plant > Tree > Fir/Pine": "fir needle cone",
    "Plant > Tree > Oak, red": "oak acorn leaf",
    "Plant > Rose": "rose thorn petal",
}
WORDS = " ".join(LABELS.values()).split()


def toy_rows(rows, seed=0):
    """Texts of a few words, most of which belong to the row's label."""
    rng = random.Random(seed)
    labels = rng.choices(list(LABELS), k=rows)
    texts = [
        " ".join(
            rng.choice(LABELS[label].split() if rng.random() < 0.85 else WORDS)
            for _ in range(rng.randint(2, 6))
        )
        for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})


CODES = dict(zip(LABELS, ["011", "012", "013", "021", "022", "023"], strict=True))
TAXONOMY = 'code,title\n01,Farms\n011,Hen\n012,Owl\n013,Dog\n02,Woods\n021,Fir\n022,"Oak, red"\n023,Rose\n'


def office_rows(rows, seed=0):
    """The same task with codes, and with a number in each text, so that no text is repeated."""
    table, rng = toy_rows(rows, seed).replace(CODES), random.Random(seed)
    return table.assign(text=[f"{text} {rng.randrange(10**7)}" for text in table.text])


def toy_features(rows, seed=0):
    """The same task as word counts, on very different scales."""
    table = toy_rows(rows, seed)
    counts = {word: table.text.str.count(word) * 10.0 ** (i % 4) + 50 for i, word in enumerate(WORDS)}
    return pd.DataFrame(counts).assign(label=table.label)


def save_tiny_encoder(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=16, **sizes)).save_pretrained(
        folder
    )
    return folder


def save_architecture(kind, tokenizer_folder, folder, **settings):
    """A tiny model of any `model_type`, with that tokenizer."""
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    config = hf.AutoConfig.for_model(kind, **sizes | ARCHITECTURES.get(kind, {}) | settings)
    hf.AutoModel.from_config(config).bfloat16().save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder


ARCHITECTURES = {
    "distilbert": {"hidden_dim": 8},
    "gpt2": {},
    "llama": {"intermediate_size": 8},
    "longformer": {"intermediate_size": 8, "attention_window": 4},
    "modernbert": {"intermediate_size": 8, "pad_token_id": 0},
    "roberta": {"intermediate_size": 8},
    "t5": {"d_kv": 4, "d_ff": 8},
    "xlnet": {"d_inner": 8, "d_head": 4},
}
