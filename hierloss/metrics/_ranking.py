"""How well logits rank the labels by their distance from the truth."""

from typing import Any

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.tables import sum_downward_
from hierloss._core.targets import Classes
from hierloss.metrics._metric import LogitMetric, mean

_ONE = 2**30  # a row's error is counted in steps of 1 / _ONE


class RankingError(LogitMetric):
    """The weighted share of label pairs in which the label farther from the truth has the higher logit.

    With truth y, the pair a, b weighs |d(y, a) − d(y, b)|, and a tie counts half. The result is the mean
    over rows: 0 for the best order, ½ for chance and 1 for the worst. `preds` is `[..., labels]`, in the
    order of `tree.labels`; NaN is −∞.

    Args:
        tree: The labels.
        ignore_index: A target whose rows do not count.
        classes: The node id of each logit, if they are not in the order of `tree.labels`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> RankingError(tree)(torch.tensor([[1.0, 2.0, 0.0]]), tree.encode(["c"]))
    tensor(0.1667)
    """

    higher_is_better = False
    plot_upper_bound = 1.0

    def __init__(
        self,
        tree: Hierarchy,
        *,
        ignore_index: int | None = -100,
        classes: Classes | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, classes=classes, **kwargs)
        self._add_counts(2)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        # Over pairs, Σ (c_a − c_b) · sign(u_a − u_b) = Σ_a c_a · lead(u)_a. That is the weight in order
        # less the weight out of order, and with u = c it is the whole weight.
        closeness = self._closeness(target)
        whole = (closeness * _lead(closeness)).sum(1)
        agreement = (closeness * _lead(preds)).sum(1)
        error = torch.where(whole > 0, (1 - agreement / whole) / 2, 0).clamp(0, 1)
        self._counts.add_(torch.stack([(error * _ONE).round().long() * counted, counted]).sum(1))

    def _closeness(self, target: Tensor) -> Tensor:
        """`[rows, labels]`: −d(y, label), plus the constant that makes each row's least value 0."""
        tables = self._tables
        lengths = tables.lengths.double() if target.is_cpu or target.is_cuda else tables.lengths
        path = tables.ancestors[target]
        gains = (-lengths).repeat(len(target), 1).scatter_(1, path, lengths[path])
        closeness = sum_downward_(gains, tables)[:, tables.labels]
        return closeness - closeness.amin(1, keepdim=True)

    def compute(self) -> Tensor:
        return mean(*self._counts) / _ONE


def _lead(values: Tensor) -> Tensor:
    """For each entry, how many of its row are lower, less how many are higher."""
    ordered, order = values.contiguous().sort()
    lower, not_higher = (torch.searchsorted(ordered, ordered, right=right) for right in (False, True))
    return torch.empty_like(order).scatter_(1, order, lower + not_higher - values.shape[1])
