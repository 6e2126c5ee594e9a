"""The paper's template: a cascade from any multiclass loss and predictor that can abstain."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from hierloss._core.decoder import Proposals, checked_thresholds, decide, labelled, tune_thresholds
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import Reduction, check_reduction, reduce_rows
from hierloss._core.targets import checked_target
from hierloss._core.tensors import at_least_float32, check_rows, to_device
from hierloss._core.tree_module import TreeModule


class CascadeTemplate(TreeModule):
    """The loss Σ_j ψ(anc_j(y), u_j), and the answer of the deepest level that does not abstain.

    Level j is a multiclass problem whose classes, from 0 to `level_sizes[j - 1] - 1`, are the nodes of
    level j or less in the order of their ids. Scores are a list of h tensors `[..., d_j]`, of whatever widths
    `loss` and `predictor` expect. Both are given one level at a time as `[rows, d_j]`, in float32 or better.
    Calling the module gives node ids.

    Args:
        tree: The labels.
        loss: ψ, from scores and classes `[rows]` to losses `[rows]`.
        predictor: From scores to `(confidence, classes)`, both `[rows]`. A level abstains unless its
            confidence is above its threshold and its class is one of the level's.
        thresholds: One number, or one per level.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> cascade = CascadeTemplate(
        ...     tree,
        ...     loss=lambda u, classes: torch.nn.functional.cross_entropy(u, classes, reduction="none"),
        ...     predictor=lambda u: u.softmax(1).max(1),
        ...     thresholds=0.5,
        ... )
        >>> cascade.level_sizes
        (3, 5)
        >>> tree.decode(cascade([torch.tensor([[0.0, 0.0, 3.0]]), torch.zeros(1, 5)]))
        ['b']
    """

    thresholds: Tensor

    def __init__(
        self,
        tree: Hierarchy,
        *,
        loss: Callable[[Tensor, Tensor], Tensor],
        predictor: Callable[[Tensor], tuple[Tensor, Tensor]],
        thresholds: float | Sequence[float] | Tensor,
    ) -> None:
        super().__init__(tree, fingerprint=True)
        self._loss, self._predictor = loss, predictor
        self._untuned = checked_thresholds(thresholds, tree)
        self._add_buffer("thresholds", self._untuned)

    @property
    def level_sizes(self) -> tuple[int, ...]:
        """n_1..n_h: the number of classes of each level, which are the nodes at it or above it."""
        return self.tree.level_starts[2:]

    def loss(
        self,
        scores: Sequence[Tensor],
        target: Tensor,
        *,
        reduction: Reduction = "mean",
        ignore_index: int = -100,
    ) -> Tensor:
        """The sum of the levels' losses, for a target `[...]` of node ids."""
        check_reduction(reduction)
        levels = self._as_rows(scores)
        tables = self._tables(levels[0].device)
        labels, counted = checked_target(target, self.tree, ignore_index)
        check_rows(scores[0], target)
        losses = [
            _per_row(self._loss(u, tables.classes_at(j, labels.reshape(-1))), u, "loss")
            for j, u in enumerate(levels, 1)
        ]
        return reduce_rows(torch.stack(losses).sum(0).view(target.shape), counted, reduction)

    def forward(self, scores: Sequence[Tensor]) -> Tensor:
        proposals = self._propose(scores)
        return decide(proposals, to_device(self.thresholds, proposals.nodes.device), self.tree.root)

    def tune(self, scores: Sequence[Tensor], target: Tensor, *, ignore_index: int = -100) -> Self:
        """Set the thresholds to minimise tree distance on these rows, which should be validation rows.

        On them the result is never worse than the thresholds that the cascade was built with.
        """
        return self.tune_batches([(scores, target)], ignore_index=ignore_index)

    @torch.no_grad()
    def tune_batches(
        self, batches: Iterable[tuple[Sequence[Tensor], Tensor]], *, ignore_index: int = -100
    ) -> Self:
        """`tune` on an iterable of `(scores, target)`, in O(rows · h) memory."""
        rows = (labelled(self._propose(x), target, self.tree, ignore_index) for x, target in batches)
        self.thresholds.copy_(tune_thresholds(self.tree, rows, self._untuned))
        return self

    @torch.no_grad()
    def _propose(self, scores: Sequence[Tensor]) -> Proposals:
        confidences, nodes = [], []
        for j, u in enumerate(self._as_rows(scores), 1):
            choices = self._tables(u.device).down_to(j)
            confidence, classes = (_per_row(values, u, "predictor") for values in self._predictor(u))
            if classes.is_floating_point():
                raise TypeError(f"predictor must give (confidence, integer classes), got {classes.dtype}")
            known = (classes >= 0) & (classes < choices.shape[0])
            confidences.append(torch.where(known, confidence, -torch.inf))
            nodes.append(choices[torch.where(known, classes.long(), 0)])
        shape = (*scores[0].shape[:-1], self.tree.height)
        return Proposals(torch.stack(confidences, 1).view(shape), torch.stack(nodes, 1).view(shape))

    def _as_rows(self, scores: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(scores, Tensor) or len(scores) != self.tree.height:
            got = "one tensor (see tree.split_levels)" if isinstance(scores, Tensor) else len(scores)
            raise ValueError(f"expected a list of {self.tree.height} tensors, one per level, got {got}")
        if any(u.shape[:-1] != scores[0].shape[:-1] for u in scores):
            raise ValueError(f"the levels differ in rows: {[list(u.shape) for u in scores]}")
        return [u.reshape(-1, u.shape[-1]).to(at_least_float32(u.dtype)) for u in scores]


def _per_row(values: Tensor, scores: Tensor, source: str) -> Tensor:
    if values.shape != scores.shape[:1]:
        raise ValueError(
            f"{source} must give one value per row, shape [{len(scores)}], got {list(values.shape)}"
        )
    return values
