"""Independent heads trained on generated rows and on wordnet_leaf, cached, with rows they have not seen."""

import gzip
import logging
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.speed.measure import Setting
from hierloss import CascadeHead, Hierarchy
from hierloss.functional import fused_cascade_loss

FEATURES, BATCH = 384, 256
_LENGTH = 6.0  # of a row of features, as in a training run
_NOISE = 7.0  # of a row around its leaf's mean; the nearest mean is then wrong for about a fifth of the rows
_HELD_OUT = 2048

Rows = tuple[Tensor, Tensor]


class Trained(NamedTuple):
    """A linear head, and centred held-out rows."""

    tree: Hierarchy
    weight: Tensor
    bias: Tensor
    features: Tensor
    target: Tensor


def decimal_tree(height: int) -> Hierarchy:
    """Ten children to a node, and so 10 ** `height` labels."""
    return Hierarchy.from_paths(product("0123456789", repeat=height))


def generated(height: int, setting: Setting) -> Trained:
    """Each node's mean is its parent's plus unit noise, and a row is a leaf's mean plus much more."""
    tree = decimal_tree(height)

    def train() -> list[Tensor]:
        labels = tree.labels.to(setting.device)
        offsets = torch.randn(len(tree), FEATURES, device=setting.device)
        means = F.embedding_bag(tree.ancestors.to(setting.device)[labels, 1:], offsets, mode="sum")
        scale = _LENGTH / (FEATURES * (height + _NOISE**2)) ** 0.5

        def draw(rows: int) -> Rows:
            chosen = torch.randint(len(labels), (rows,), device=setting.device)
            return scale * torch.normal(means[chosen], _NOISE), labels[chosen]

        start = F.normalize(means) * scale * (FEATURES * height) ** 0.5  # `initialize` trusts equal lengths
        return _fit(tree, (start, labels), draw, max(400, len(labels) // BATCH), draw(_HELD_OUT))

    return Trained(tree, *_cached(setting.cache / f"generated_{height}.pt", train, setting.device))


def wordnet(setting: Setting) -> Trained:
    """Definitions to hypernyms, from frozen all-MiniLM-L6-v2, for ten epochs."""
    folder = setting.data / "data" / "wordnet_leaf"
    with gzip.open(folder / "taxonomy.txt.gz", "rt", encoding="utf-8") as lines:
        tree = Hierarchy.from_paths(lines.read().splitlines())

    def embed() -> dict[str, tuple[Tensor, list[str]]]:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(setting.device))
        tables = {
            split: pd.read_csv(folder / f"{split}.csv.gz", na_filter=False) for split in ("train", "val")
        }
        return {
            split: (model.encode(table.text.tolist(), convert_to_tensor=True), table.label.tolist())
            for split, table in tables.items()
        }

    def train() -> list[Tensor]:
        embedded = _cached(setting.cache / "wordnet_embeddings.pt", embed, setting.device)
        (features, target), val = (
            (_LENGTH * vectors, tree.encode(labels).to(setting.device))
            for vectors, labels in (embedded["train"], embedded["val"])
        )

        def draw(rows: int, among: Rows = (features, target)) -> Rows:
            chosen = torch.randperm(len(among[1]))[:rows]
            return among[0][chosen], among[1][chosen]

        return _fit(tree, (features, target), draw, 10 * len(target) // BATCH, draw(_HELD_OUT, val))

    return Trained(tree, *_cached(setting.cache / "wordnet.pt", train, setting.device))


def _fit(
    tree: Hierarchy, start: Rows, draw: Callable[[int], Rows], steps: int, held_out: Rows
) -> list[Tensor]:
    """Start from the class means of `start`, and take `steps` steps of Adam at a falling rate."""
    head = CascadeHead(FEATURES, tree).to(start[0].device).initialize(*start)
    optimizer = torch.optim.SparseAdam(
        [{"params": head.weight, "lr": 3e-3}, {"params": head.bias, "lr": 3e-2}]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        features, target = draw(BATCH)
        optimizer.zero_grad()
        loss = fused_cascade_loss(
            features - head.center, head.weight, head.bias, target, tree, sparse_grad=True
        )
        loss.backward()
        optimizer.step()
        schedule.step()
    return [head.weight.detach(), head.bias.detach(), held_out[0] - head.center, held_out[1]]


def _cached(file: Path, make: Callable[[], Any], device: torch.device) -> Any:
    if not file.exists():
        logging.getLogger(__name__).info("Making %s, once", file)
        torch.manual_seed(0)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), partial := file.with_suffix(".partial"))
        partial.replace(file)
    return torch.load(file, map_location=device)
