"""The probabilities of a graph's nodes for some rows, from a method's logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hierloss._calibration.calibrator import fit_platt
from hierloss._calibration.temperature import Batches
from hierloss._core.graph import LabelGraph
from hierloss._core.lineage import holds, lineage_of
from hierloss._core.shortlist import Scored
from hierloss._core.tables import highest_children

_PLATT_PAIRS = 2**20  # of a row and a node; two numbers need no more
_BINS, _WIDEST = 2**18, 20.0  # of the log-odds, for the tally of a ranking


class SetChances(NamedTuple):
    """On the CPU, with a row each. A node that a row does not list has no chance, and the root pads."""

    nodes: Tensor  # ascending
    p: Tensor  # that each is in the set
    below: Tensor  # the highest `p` among each one's children
    labels: Tensor  # the nodes that may be labels
    label_p: Tensor  # the chance that each is one; -1 if it never is

    @staticmethod
    def of(graph: LabelGraph, listed: Scored, p: Tensor, label_shares: Tensor | float = 1.0) -> "SetChances":
        """`p` is that of the `listed`. Where that is all nodes, `label_shares` say how often each is a label.

        Otherwise the listed are labels, and a node is in the set unless all of them at or below it are not.
        """
        labels, lineage = (listed.columns + 1).expand_as(p), lineage_of(graph)
        if listed.is_whole:
            label_p = torch.where(torch.as_tensor(label_shares) > 0, p * label_shares, -1)
            return SetChances(labels, p, highest_children(p, lineage.edges), labels, label_p)
        nodes = lineage.closed(labels)
        p_nodes = any_of(p, torch.searchsorted(nodes, lineage.ancestors(labels).flatten(1)), nodes.shape[1])
        p_nodes[nodes == 0] = 0
        return SetChances(nodes, p_nodes, lineage.highest_children(nodes, p_nodes), labels, p)

    def shown(self, cut: float) -> Tensor:
        """The mask of the nodes that reach `cut` while none of their children does."""
        return (self.p >= cut) & (self.below < cut)

    def are_true(self, graph: LabelGraph, target: Tensor) -> Tensor:
        """The mask of the nodes that are in the sets of the labels `target`."""
        if self.nodes is self.labels:
            return lineage_of(graph).filled(target)
        return holds(lineage_of(graph).closed(target), self.nodes)

    def tally_ranking(self, graph: LabelGraph, target: Tensor) -> Tensor:
        """`[2, bins + 2]`, to be added up for `ranking_figures`.

        It counts all pairs of a row and a node, and the true ones, by their probability; and then the first
        one and the first five nodes of each row, and the true ones.
        """
        truth, rows = self.are_true(graph, target), len(target)
        bins = ((self.p.logit().clamp(-_WIDEST, _WIDEST) / _WIDEST + 1) * (_BINS - 1) / 2).long()
        tally = torch.stack([x.bincount(minlength=_BINS + 2) for x in (bins.flatten(), bins[truth])])
        true = int(lineage_of(graph).closed(target).count_nonzero())
        tally[:, 0] += torch.tensor([rows * (len(graph) - 1), true]) - tally.sum(1)
        hits = truth.gather(1, self.p.topk(min(5, self.p.shape[1])).indices)
        tally[:, -2:] = torch.tensor([[rows, 5 * rows], [int(hits[:, 0].sum()), int(hits.sum())]])
        return tally


def ranking_figures(tally: Tensor, graph: LabelGraph) -> dict[str, float]:
    pairs, true = tally[:, :-2].flip(1).double()
    precision = true.cumsum(0) / pairs.cumsum(0).clamp_min(1)
    at_k = {k: float(hits / ranked) for k, (ranked, hits) in zip((1, 5), tally[:, -2:].T, strict=True)}
    return {
        "micro_auprc": float(precision @ true / true.sum().clamp_min(1)),
        **{f"precision_at_{k}": x for k, x in at_k.items() if k < len(graph)},
    }


def any_of(p: Tensor, places: Tensor, width: int) -> Tensor:
    """`[rows, width]`: the chance of any of a place's events. Each of `p` has equally many `places`."""
    logs = (1 - p).clamp_min(1e-7).log()[..., None].expand(-1, -1, places.shape[1] // p.shape[1])
    return 1 - p.new_zeros(p.shape[0], width).scatter_add(1, places, logs.flatten(1)).exp()


def true_among(graph: LabelGraph, listed: Scored, target: Tensor) -> Tensor:
    """The mask of the logits that should be high, for rows with the labels `target`."""
    if listed.is_whole:
        return lineage_of(graph).filled(target)
    return (listed.columns[..., None] + 1 == target[:, None]).any(2)


@torch.no_grad()
def fit_set_platt(method: Any, batches: Batches) -> Tensor:
    """The slope and the intercept that calibrate a method's logits."""
    step = 1 + sum(len(target) for _, target in batches) * method.scored_labels // _PLATT_PAIRS
    logits, truth = [], []
    for features, target in batches:
        logits.append((listed := method.scored(features[::step])).logits.cpu())
        truth.append(true_among(method.tree, listed, target[::step]).cpu())
    return fit_platt(torch.cat(logits).flatten(), torch.cat(truth).flatten(), pull=0.5).float()
