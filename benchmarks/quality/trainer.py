"""The `Trainer` example of docs/own-model.md, beside `AutoModelForSequenceClassification`."""

from tempfile import TemporaryDirectory

import torch
import transformers as hf

from hierloss import MajorityDecoder
from hierloss._data.corpus import Corpus
from hierloss._data.splits import joined
from hierloss.hf import AutoModelForHierarchicalClassification

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ARGUMENTS = {"num_train_epochs": 5, "per_device_train_batch_size": 32, "warmup_steps": 0.1}
RATES = (1e-4, 2e-4, 4e-4)
SYSTEMS = (
    "`AutoModelForSequenceClassification`, argmax",
    "the same, `MajorityDecoder`",
    "`AutoModelForHierarchicalClassification`",
)


def figures(corpus: Corpus) -> dict[str, float]:
    """The rate that is best for the flat model on the validation rows, and each test tree distance at it."""
    flat = {lr: _distances(corpus, lr, flat=True) for lr in RATES}
    lr = min(RATES, key=lambda lr: flat[lr]["val"][0])
    found = flat[lr]["test"] + _distances(corpus, lr, flat=False)["test"]
    return {"lr": lr} | dict(zip(SYSTEMS, found, strict=True))


def _distances(corpus: Corpus, lr: float, *, flat: bool) -> dict[str, list[float]]:
    hf.set_seed(0)
    tree, tokenizer = corpus.tree, hf.AutoTokenizer.from_pretrained(NAME)
    splits = corpus.splits | {"val": joined([corpus.splits["tuning"], corpus.splits["held_out"]])}

    def rows(split: str) -> list[dict]:
        texts, target, *_ = splits[split]
        labels = torch.searchsorted(tree.labels, target) if flat else target
        return [{**tokenizer(text), "labels": y} for text, y in zip(texts, labels.tolist(), strict=True)]

    def distances(split: str) -> list[float]:
        predictions = trainer.predict(rows(split)).predictions
        if flat:
            logits = torch.as_tensor(predictions)
            answers = [tree.labels[logits.argmax(1)], MajorityDecoder(tree)(logits.softmax(1))]
        else:
            answers = [torch.as_tensor(predictions[1])]
        return [float(tree.distance(nodes, splits[split].target).mean()) for nodes in answers]

    if flat:
        model = hf.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(tree.labels))
    else:
        model = AutoModelForHierarchicalClassification.from_pretrained(NAME, tree=tree)
    with TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "per_device_eval_batch_size": 128}
        arguments = hf.TrainingArguments(folder, learning_rate=lr, **ARGUMENTS, **quiet)
        trainer = hf.Trainer(model, arguments, train_dataset=rows("train"), processing_class=tokenizer)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
        return {split: distances(split) for split in ("val", "test")}
