"""Sets of labels: micro AU(PRC) by C-HMCNN's protocol, and texts against logistic regressions and HiClass."""

from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch
from torch.nn import functional as F

import hierloss
from benchmarks.quality.rivals import Rows, hiclass_along
from benchmarks.quality.scoring import Figures
from hierloss import metrics
from hierloss.encoders._cache import VectorCache

PUBLISHED = {
    "cellcycle_fun": 0.255,
    "eisen_fun": 0.306,
    "cellcycle_go": 0.413,
    "eisen_go": 0.455,
    "enron": 0.756,
}
TEXTS = ["biotools_edam", "cve_cwe"]


def _table(folder: Path, split: str) -> pd.DataFrame:
    return pd.read_csv(folder / f"{split}.csv.gz", dtype={"label": str})


def auprc(folder: Path, seeds: int, split: str = "test") -> Figures:
    """It trains on the training and validation files, less the `split` that is scored."""
    train, rows, found = (
        [_table(folder, x) for x in ("train", "val") if x != split],
        _table(folder, split),
        [],
    )
    for seed in range(seeds):
        options = {"taxonomy": folder / "graph.tsv", "label_sep": "|", "encoder": "mlp", "seed": seed}
        model = hierloss.fit(train, test=rows, verbose=False, **options)
        graph, p = model.tree, torch.from_numpy(model.probabilities(rows))[:, 1:]
        tops = (graph.levels == 1).nonzero()[:, 0] if folder.name.endswith("_go") else []
        truth = graph.encode_sets(rows.label.str.split("|"))
        found.append(float(metrics.MicroAveragePrecision(graph, ignore_nodes=tops)(p, truth)))
    return {
        "published": PUBLISHED[folder.name],
        "mean": fmean(found),
        "least": min(found),
        "most": max(found),
    }


def texts(folder: Path) -> dict[str, Figures]:
    """The rivals get the frozen encoder's features, and the best `C` on the validation rows."""
    tables = {split: _table(folder, split) for split in ("train", "val", "test")}
    options = {"taxonomy": folder / "graph.tsv", "label_sep": "|", "encoder_options": {"freeze": True}}
    model = hierloss.fit(*tables.values(), verbose=False, **options)
    graph, body = model.tree, model.encoder.text
    cache = VectorCache(None, 2.0, body.cache_key())
    x = {name: body.whitening(body.embed_raw(list(rows.text), cache)) for name, rows in tables.items()}
    y = {name: graph.encode_sets(rows.label.str.split("|")) for name, rows in tables.items()}
    decode = hierloss.GraphDecoder(graph)

    def figures(scores: torch.Tensor, split: str) -> Figures:
        answers = decode(scores)
        return {
            "set distance": float(metrics.SetDistance(graph)(answers, y[split])),
            "micro F1": float(metrics.SetF1(graph)(answers, y[split])),
        }

    def per_node(c: float, *, on_parents_rows: bool) -> dict[str, Figures]:
        parents, children = (graph.edges[graph.edges[:, 0] > 0] - 1).T
        outside = torch.zeros_like(y["train"]).index_add_(1, children, 1 - y["train"][:, parents]) > 0
        used = y["train"].any(0)
        linear = _logistic(x["train"], y["train"][:, used], ~(outside & on_parents_rows)[:, used], c)
        never = {split: torch.full_like(y[split], -1) for split in ("val", "test")}
        return {
            s: figures(scores.masked_scatter(used, linear(x[s]).detach()), s) for s, scores in never.items()
        }

    def hiclass(c: float) -> dict[str, Figures]:
        """It learns one label a row, so a row is there once for each of its labels."""
        sets = [graph.encode(labels) for labels in graph.decode_sets(y["train"])]
        features = x["train"].repeat_interleave(torch.tensor([len(labels) for labels in sets]), 0)
        train = Rows(features, None, torch.cat(sets))
        predict = hiclass_along(_routes(graph, train.target), train, c)
        answers = {s: graph.decode(predict(Rows(x[s], None, y[s]))) for s in ("val", "test")}
        return {s: figures(graph.encode_sets(zip(labels)) - 0.5, s) for s, labels in answers.items()}

    options["encoder_options"] |= {"spelling": 0, "typos": 0}
    models = {
        "hierloss": model,
        "hierloss, on the rivals' features": hierloss.fit(*tables.values(), verbose=False, **options),
    }
    found = {
        name: {"set distance": each.metrics["test/set_distance"], "micro F1": each.metrics["test/micro_f1"]}
        for name, each in models.items()
    }
    for name, rival in {
        "a logistic regression per node": partial(per_node, on_parents_rows=False),
        "the same, on its parents' rows": partial(per_node, on_parents_rows=True),
        "HiClass": hiclass,
    }.items():
        trials = [rival(c) for c in (0.03, 0.1, 0.3, 1.0)]
        found[name] = min(trials, key=lambda trial: trial["val"]["set distance"])["test"]
    return found


def _routes(graph: hierloss.LabelGraph, target: torch.Tensor) -> dict[int, tuple[int, ...]]:
    """The way to each label by each node's last parent. An extra leaf lets it end at an inner node."""
    parent = {child: above for above, child in graph.edges.tolist()}

    def way(node: int) -> tuple[int, ...]:
        return (*way(parent[node]), node) if node else ()

    return {label: (*way(label), label) for label in target.unique().tolist()}


def _logistic(x: torch.Tensor, y: torch.Tensor, counted: torch.Tensor, c: float) -> torch.nn.Linear:
    """scikit-learn's objective and solver for each column of `y`, all at once, which is quicker."""
    linear, weights = torch.nn.Linear(x.shape[1], y.shape[1]), counted.float()
    linear.weight.data.zero_()
    linear.bias.data = (((y * weights).sum(0) + 0.5) / (weights.sum(0) + 1)).logit()
    scale = (1 / c + (y * weights).sum(0) / 20).rsqrt()  # about the same curvature for rare and common nodes
    step = torch.zeros(y.shape[1], x.shape[1] + 1, requires_grad=True)
    optimizer, start = (
        torch.optim.LBFGS([step], max_iter=60, history_size=10, line_search_fn="strong_wolfe"),
        linear.bias.data,
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        weight, bias = step[:, 1:] * scale[:, None], start + step[:, 0] * scale / 4
        linear.weight.data, linear.bias.data = weight.detach(), bias.detach()
        total = F.binary_cross_entropy_with_logits(F.linear(x, weight, bias), y, weights, reduction="sum")
        (total := total + weight.square().sum() / (2 * c)).backward()
        return total

    optimizer.step(loss)
    loss()  # the last call may have been a trial of the line search
    return linear
