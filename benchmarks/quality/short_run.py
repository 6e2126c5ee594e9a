"""Three epochs of the `Trainer` on few rows and many labels, beside a plain loop with cross-entropy."""

from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.quality.trainer import ARGUMENTS, NAME
from hierloss import Hierarchy, MajorityDecoder
from hierloss.hf import AutoModelForHierarchicalClassification

LABELS, ROWS, EPOCHS, SEEDS = 170, 2_000, 3, 3
RATE = 2e-4  # of the docs' example
BODY_RATES, HEAD_RATES = (5e-5, 1e-4, 2e-4), (3e-3, 1e-2, 3e-2)

Rows = list[dict[str, Any]]


def figures(folder: Path) -> dict[str, float]:
    """The plain loop's best rates on the validation rows, and the mean test tree distance of each system."""
    cut = Cut(folder)
    body, head = min(product(BODY_RATES, HEAD_RATES), key=lambda rates: cut.plain_loop(*rates, 0, "val"))
    return {
        "body lr": body,
        "head lr": head,
        "cross-entropy and `MajorityDecoder`": fmean(
            cut.plain_loop(body, head, seed, "test") for seed in range(SEEDS)
        ),
        "`AutoModelForHierarchicalClassification`": fmean(cut.trainer(seed, "test") for seed in range(SEEDS)),
    }


class Cut:
    """The rows of some labels, which are drawn at random."""

    def __init__(self, folder: Path) -> None:
        tables = {split: pd.read_csv(folder / f"{split}.csv.gz") for split in ("train", "val", "test")}
        classes = list(tables["train"].label.drop_duplicates().sample(LABELS, random_state=0))
        tables = {split: table[table.label.isin(classes)] for split, table in tables.items()}
        shuffled = tables["train"].sample(frac=1, random_state=0)
        tables["train"] = shuffled[:ROWS]
        tables["val"] = pd.concat(
            [tables["val"], shuffled[ROWS : 2 * ROWS]]
        )  # its own are too few to choose by
        self.tree, self.tokenizer = Hierarchy.from_classes(classes), hf.AutoTokenizer.from_pretrained(NAME)
        self.rows: dict[str, Rows] = {
            split: [
                {**self.tokenizer(text), "labels": classes.index(label)}
                for text, label in zip(table.text, table.label, strict=True)
            ]
            for split, table in tables.items()
        }

    def trainer(self, seed: int, split: str) -> float:
        hf.set_seed(seed)
        model = AutoModelForHierarchicalClassification.from_pretrained(NAME, tree=self.tree)
        with TemporaryDirectory() as folder:
            options = ARGUMENTS | {"num_train_epochs": EPOCHS, "save_strategy": "no", "disable_tqdm": True}
            arguments = hf.TrainingArguments(folder, learning_rate=RATE, seed=seed, **options)
            trainer = hf.Trainer(
                model, arguments, train_dataset=self.rows["train"], processing_class=self.tokenizer
            )
            trainer.remove_callback(hf.PrinterCallback)
            trainer.train()
            return self._distance(torch.as_tensor(trainer.predict(self.rows[split]).predictions[1]), split)

    def plain_loop(self, body_rate: float, head_rate: float, seed: int, split: str) -> float:
        hf.set_seed(seed)
        body, pad = hf.AutoModel.from_pretrained(NAME), hf.DataCollatorWithPadding(self.tokenizer)
        head = nn.Linear(body.config.hidden_size, LABELS)

        def logits(batch: dict[str, Tensor]) -> Tensor:
            mask = batch["attention_mask"]
            states = body(batch["input_ids"], mask).last_hidden_state
            return head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

        batches = DataLoader(self.rows["train"], 32, shuffle=True, collate_fn=pad)
        groups = [
            {"params": body.parameters(), "lr": body_rate},
            {"params": head.parameters(), "lr": head_rate},
        ]
        optimizer, steps = torch.optim.AdamW(groups), EPOCHS * len(batches)
        schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        body.train()
        for _ in range(EPOCHS):
            for batch in batches:
                optimizer.zero_grad()
                F.cross_entropy(logits(batch), batch["labels"]).backward()
                optimizer.step()
                schedule.step()
        body.eval()
        with torch.no_grad():
            found = torch.cat([logits(batch) for batch in DataLoader(self.rows[split], 128, collate_fn=pad)])
        return self._distance(MajorityDecoder(self.tree)(found.softmax(1)), split)

    def _distance(self, nodes: Tensor, split: str) -> float:
        target = torch.tensor([row["labels"] for row in self.rows[split]])
        return float(self.tree.distance(nodes, target).mean())
