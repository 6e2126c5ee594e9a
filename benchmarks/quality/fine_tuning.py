"""Fine-tuning beside the frozen model, and beside other libraries with the same encoder."""

import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
import transformers as hf
from sklearn.metrics import f1_score
from torch import Tensor

import hierloss
from benchmarks.quality.rivals import Predictor, Rival, Rows
from benchmarks.quality.scoring import Figures, best_decoder, figures_of
from benchmarks.quality.text_rivals import TEXT_RIVALS, of_all_labels
from hierloss import Hierarchy
from hierloss._data.labels import name_as_text
from hierloss._settings import TEXT_MODEL
from hierloss.encoders._encoder import cpu_has_bfloat16
from hierloss.io import read_hierarchy

CUTS = [("trec", None), ("naics", 3000), ("ecoicop", 2500), ("mwpd_products", 2000), ("trec", 500)]
FEW_ROWS = 500  # up to which SetFit runs
_MOST_ROWS = {"val": 1000, "test": 2000}
_EPOCHS, _BATCH, _HEAD_RATE = 5, 32, 1e-2


def _in_half() -> torch.autocast:
    """The rivals get the precision that hierloss chooses."""
    return torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16(), cache_enabled=False)


def _transformers(tree: Hierarchy, train: Rows, val: Rows, lr: float, seed: int) -> Predictor:
    """Its new head has a rate of its own, without which it is far too slow to learn many labels."""
    hf.set_seed(seed)
    tokenizer = hf.AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = hf.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL, num_labels=len(tree.labels))

    def dataset(rows: Rows) -> list[dict[str, Any]]:
        labels = torch.searchsorted(tree.labels, rows.target).tolist()
        tokens = (tokenizer(text, truncation=True, max_length=256) for text in rows.texts)
        return [{**x, "labels": label} for x, label in zip(tokens, labels, strict=True)]

    groups = [
        {"params": model.base_model.parameters()},
        {"params": model.classifier.parameters(), "lr": _HEAD_RATE},
    ]
    with TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            num_train_epochs=_EPOCHS,
            per_device_train_batch_size=_BATCH,
            warmup_steps=0.1,
            train_sampling_strategy="group_by_length",
            use_cpu=True,
            bf16=cpu_has_bfloat16(),
            save_strategy="no",
            disable_tqdm=True,
        )
        optimizers = torch.optim.AdamW(groups, lr, fused=True), None
        trainer = hf.Trainer(
            model, arguments, train_dataset=dataset(train), processing_class=tokenizer, optimizers=optimizers
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    trainer.args.train_sampling_strategy = "sequential"  # or `predict` would reorder the rows too
    return lambda rows: torch.from_numpy(trainer.predict(dataset(rows)).predictions)


def _setfit(tree: Hierarchy, train: Rows, val: Rows, lr: float, seed: int) -> Predictor:
    import setfit
    from datasets import Dataset

    model = setfit.SetFitModel.from_pretrained(TEXT_MODEL)
    rows = Dataset.from_dict({"text": train.texts, "label": train.target.tolist()})
    with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(None):
        arguments = setfit.TrainingArguments(
            batch_size=_BATCH, num_iterations=10, body_learning_rate=lr, seed=seed, save_strategy="no"
        )
        with _in_half():
            setfit.Trainer(model, arguments, train_dataset=rows).train_embeddings(
                train.texts, rows["label"][:]
            )
    model.model_head.fit(model.encode(train.texts), train.target.numpy())
    labels = torch.from_numpy(model.model_head.classes_)
    return lambda rows: of_all_labels(
        tree, labels, model.model_head.decision_function(model.encode(rows.texts))
    )


RIVALS = {
    "transformers": Rival(_transformers, (1e-4, 3e-4)),
    "SetFit": Rival(_setfit, (1e-4, 3e-4)),
    "TF-IDF and an SVM": TEXT_RIVALS["tfidf_svm"],
}
OWN = {"hierloss": {}, "hierloss, frozen": {"encoder_options": {"freeze": True}}}


def figures(folder: Path, rows: int | None, system: str) -> Figures:
    """On the test rows, with the seconds of one run."""
    measure = partial(_own, OWN[system]) if system in OWN else partial(_rival, RIVALS[system])
    return _on_cut(folder, rows, measure)


def _on_cut(folder: Path, rows: int | None, measure: Callable[..., Figures]) -> Figures:
    tables = {}
    for split, most in ({"train": rows} | _MOST_ROWS).items():
        table = pd.read_csv(folder / f"{split}.csv.gz", dtype=str, keep_default_na=False)
        tables[split] = table.sample(frac=1, random_state=0)[:most]
    return measure(read_hierarchy(folder / "taxonomy.txt"), **tables)


def _own(
    options: dict[str, Any], tree: Hierarchy, train: pd.DataFrame, val: pd.DataFrame, test: pd.DataFrame
) -> Figures:
    start = time.process_time()
    model = hierloss.fit(train, val, taxonomy=tree, test_fraction=0, cache_gb=0, verbose=False, **options)
    found = {"seconds": time.process_time() - start, "val": model.metrics["val/tree_distance"]}
    scores = model.evaluate(test)
    return found | {"tree_distance": scores["tree_distance"], "accuracy": scores["top1_accuracy"]}


def _rival(rival: Rival, tree: Hierarchy, train: pd.DataFrame, **scored: pd.DataFrame) -> Figures:
    """The setting that is best on the validation rows. As hierloss does, it learns the labels' names too."""
    names = [name_as_text(tree, label) for label in tree.labels.tolist()]
    rows = Rows(None, [*train.text, *names], torch.cat([tree.encode(train.label), tree.labels]))
    val, test = (Rows(None, list(table.text), tree.encode(table.label)) for table in scored.values())

    def attempt(setting: float) -> tuple[Figures, Any]:
        start = time.process_time()
        predict = rival.fit(tree, rows, val, setting, 0)
        logits: Tensor = predict(val)
        decode = best_decoder(tree, logits, val.target)
        distance = figures_of(tree, val.target, *decode(logits))["tree_distance"]
        found = {"setting": setting, "seconds": time.process_time() - start, "val": distance}
        return found, lambda: decode(predict(test))

    found, answers = min(map(attempt, rival.grid), key=lambda trial: trial[0]["val"])
    return found | figures_of(tree, test.target, *answers())


def _products(folder: Path) -> Figures:
    """With the shop's own category, and cut short enough for a CPU."""
    model = hierloss.fit(
        *(folder / f"{split}.csv.gz" for split in ("train", "val", "test")),
        text=["shop_category", "text"],
        categories="shop_category",
        taxonomy=folder / "taxonomy.txt",
        encoder="large",
        encoder_options={"max_length": 40},
        max_epochs=3,
        verbose=False,
    )
    return _challenge_figures(model, pd.read_csv(folder / "test.csv.gz", keep_default_na=False))


def _challenge_figures(model: hierloss.Classifier, test: pd.DataFrame) -> Figures:
    """The challenge wants a full code for every row, so it gets the likeliest."""
    tree, p = model.tree, torch.from_numpy(model.probabilities(test))
    answers, truth = (
        tree.ancestors[tree.leaves[p[:, tree.leaves].argmax(1)]],
        tree.ancestors[tree.encode(test.label)],
    )
    levels = {f"F1, level {j}": f1_score(truth[:, j], answers[:, j], average="weighted") for j in (1, 2, 3)}
    return levels | {"mean": sum(levels.values()) / 3, "tree distance": model.metrics["test/tree_distance"]}


def _questions(folder: Path) -> Figures:
    return _on_cut(folder, None, partial(_own, {"encoder": "large"}))


WITH_LARGE = {"trec": _questions, "mwpd_products": _products}  # the runs with a base-sized encoder
