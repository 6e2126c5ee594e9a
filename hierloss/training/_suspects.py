"""The labels that a model doubts most when it has not seen their rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from hierloss._calibration.temperature import fit_logit_scale
from hierloss._classifier.judge import in_batches
from hierloss._core.graph import coded_name
from hierloss._data.corpus import read_corpus
from hierloss._settings import Settings
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._folds import count_folds, train_folds
from hierloss.training._recipe import build_body, check_method, input_kind
from hierloss.training._trainer import quietly

_FOLDS = 4
_DOUBTFUL = 0.05  # the probability of its label below which a row is listed
_WORTH_SUGGESTING = 0.1


def rank_suspects(settings: Settings, say: Callable[[str], None]) -> pd.DataFrame:
    """The rows of `data.train` whose label is least probable out of fold. The encoder is frozen."""
    if settings.data.has_sets:
        raise ValueError("check does not work with sets of labels")
    changes: Any = {"val": None, "test": None, "test_fraction": 0, "skip_invalid": True}
    frozen: Any = {"freeze": True} if hasattr(settings.encoder, "freeze") else {}
    data = replace(settings.data, **changes, folds=settings.data.folds or _FOLDS)
    settings = replace(settings, data=data, encoder=replace(settings.encoder, **frozen))
    with quietly():
        corpus = read_corpus(data, input_kind(settings), folds=count_folds(settings, warm=False)[0])
        if not corpus.fold_count:
            raise ValueError("there are too few distinct rows to tell which labels are likely wrong")
        check_method(settings.method, corpus)
        module = CorpusDataModule(corpus, data.batch_size, settings)
        method, cases, rows, _ = train_folds(settings, module, build_body(settings, module), say).unseen

    tree, batches, parts = corpus.tree, in_batches(method, cases.features, cases.target), []
    scale = fit_logit_scale(tree.labels, method.label_logits, batches)
    with torch.no_grad():
        for features, target in batches:
            p = (scale * method.label_logits(features).cpu().double()).softmax(1)
            parts.append(
                (p.gather(1, torch.searchsorted(tree.labels, target.cpu())[:, None])[:, 0], *p.max(1))
            )
    own, best, column = map(torch.cat, zip(*parts, strict=True))
    order = (own / best).argsort(stable=True)
    order = order[((own < _DOUBTFUL) & (own < best / 2))[order]]
    nodes = tree.labels[column[order]].where(best[order] >= _WORTH_SUGGESTING, tree.root)
    suggested = ["" if node == tree.root else coded_name(tree, node) for node in nodes.tolist()]
    reasons = [f"from the other rows, a model gives {x:.0%} to another label" for x in best[order].tolist()]
    return pd.DataFrame(
        {
            "line": rows.places[order, 1].numpy(),
            "problem": "likely wrong label",
            "reason": reasons,
            "suggestion": suggested,
            "probability": [float(f"{x:.2g}") for x in own[order].tolist()],
        }
    )
