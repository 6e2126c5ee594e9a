"""Half of the training labels cut to level 2 or 3, and three things to do with those rows."""

from statistics import fmean

import pandas as pd
import torch

import hierloss
from hierloss._data.corpus import Corpus
from hierloss._data.splits import joined
from hierloss.encoders import TextEncoder


def figures(corpus: Corpus, seeds: int) -> dict[str, float]:
    """Each way's mean test tree distance, with a frozen encoder. The seed also picks the rows to cut."""
    tree, (texts, target, *_) = corpus.tree, corpus.splits["train"]
    val, test = joined([corpus.splits["tuning"], corpus.splits["held_out"]]), corpus.splits["test"]

    def table(texts: list[str], nodes: torch.Tensor) -> pd.DataFrame:
        return pd.DataFrame({"text": list(texts), "label": tree.decode(nodes)})

    def distance(way: str, seed: int) -> float:
        generator = torch.Generator().manual_seed(seed)
        cut = torch.randperm(len(target), generator=generator) < len(target) // 2
        level = torch.randint(2, 4, target.shape, generator=generator)
        train = table(texts, torch.where(cut, tree.ancestors[target, level], target))
        model = hierloss.fit(
            train[~cut.numpy()] if way == "dropped" else train,
            table(*val[:2]),
            table(*test[:2]),
            taxonomy=tree,
            encoder=TextEncoder(freeze=True),
            seed=seed,
            partial_labels=way == "partial labels",
            verbose=False,
        )
        return model.metrics["test/tree_distance"]

    ways = ("dropped", "exact labels", "partial labels")
    return {way: fmean(distance(way, seed) for seed in range(seeds)) for way in ways}
