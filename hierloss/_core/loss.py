"""The cascade hinge loss, ψ_cas."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from hierloss._core.checks import at_least_float32, check_rows, check_width, checked_labels
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import Tables
from hierloss._core.tree_module import TreeModule
from hierloss._core.wide import is_eager_cpu, row_blocks

Reduction = Literal["mean", "sum", "none"]
Scores = Tensor | Sequence[Tensor]


def cascade_hinge_loss(
    scores: Scores,
    target: Tensor,
    tree: Hierarchy,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    level_weights: Sequence[float] | Tensor | None = None,
) -> Tensor:
    """The functional form of `CascadeHingeLoss`, which describes the arguments."""
    check_reduction(reduction)
    check_scores(scores, tree)
    weights = checked_level_weights(level_weights, tree)
    tables = tables_of(tree, first_of(scores).device)
    return _cascade_hinge(scores, target, tables, weights, reduction, ignore_index, tree.internal_labels)


class CascadeHingeLoss(TreeModule):
    """ψ_cas(y, u) = Σ_j λ_j ψ_OvA(anc_j(y), u_j), with ψ_OvA(t, u) = (1 − u_t)₊ + Σ_{i≠t} (1 + u_i)₊.

    It takes scores `[..., tree.num_scores]`, or a list of h tensors `[..., n_j]`, and a target `[...]` of
    node ids from `tree.encode`. Half-precision scores are added up, and give a loss, in float32.

    Args:
        tree: The labels.
        reduction: `"mean"` over the rows that count, `"sum"` or `"none"`.
        ignore_index: A target that gives no loss and no gradient.
        level_weights: λ_1..λ_h; all 1 by default.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> CascadeHingeLoss(tree)(torch.tensor([[0.0, -1.0, 1.0, 0.5, -1.0]]), tree.encode(["c"]))
    tensor(0.5000)
    """

    _level_weights: Tensor

    def __init__(
        self,
        tree: Hierarchy,
        *,
        reduction: Reduction = "mean",
        ignore_index: int = -100,
        level_weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__(tree)
        check_reduction(reduction)
        self.reduction, self.ignore_index = reduction, ignore_index
        self.register_buffer("_level_weights", checked_level_weights(level_weights, tree), persistent=False)

    def forward(self, scores: Scores, target: Tensor) -> Tensor:
        check_scores(scores, self.tree)
        tables, options = self._tables(first_of(scores).device), (self.reduction, self.ignore_index)
        return _cascade_hinge(
            scores, target, tables, self._level_weights, *options, self.tree.internal_labels
        )


def _cascade_hinge(
    scores: Scores,
    target: Tensor,
    tables: Tables,
    level_weights: Tensor,
    reduction: Reduction,
    ignore_index: int,
    internal_labels: bool,
) -> Tensor:
    labels, counted = checked_labels(target, tables.label_columns, ignore_index)
    check_rows(first_of(scores), target)
    labels = labels.reshape(-1)
    weights = level_weights.to(labels.device, at_least_float32(first_of(scores).dtype), non_blocking=True)
    if isinstance(scores, Tensor):
        losses = _Hinge.apply(
            scores.reshape(-1, scores.shape[-1]),
            (tables.membership * weights).sum(1),
            tables.target_columns[labels],
            weights,
            not internal_labels,
        )
    else:
        ancestors = tables.ancestors[labels]
        levels = [ova_hinge(u.reshape(-1, u.shape[-1]), ancestors[:, j]) for j, u in enumerate(scores, 1)]
        losses = (torch.stack(levels, 1) * weights).sum(1)
    return reduce_rows(losses.view(target.shape), counted, reduction)


def ova_hinge(scores: Tensor, target: Tensor) -> Tensor:
    """ψ_OvA of each row of `scores` `[rows, classes]`, for class indices `[rows]`."""
    ones = scores.new_ones(scores.shape[1], dtype=at_least_float32(scores.dtype))
    return _Hinge.apply(scores, ones, target[:, None], ones.new_ones(1), False)


class _Hinge(torch.autograd.Function):
    """Σ w_i (1 + u_i)₊ over a row's negative columns, plus Σ λ_k (1 − u_k)₊ over its few positive ones.

    Autograd would spend several tensors of the scores' size on those few columns.
    """

    @staticmethod
    def forward(u: Tensor, w: Tensor, positives: Tensor, λ: Tensor, skip_root: bool) -> Tensor:
        losses = ((1 - u.gather(1, positives).to(w.dtype)).relu_() * λ).sum(1)
        for scores, own, loss in row_blocks(u, positives, losses):
            negative = (scores.to(w.dtype) + 1).relu_().scatter_(1, own, 0.0)
            if skip_root:
                negative[:, 0] = 0
            loss.addmv_(negative, w)
        return losses

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor | None, ...]:
        u, w, positives, λ = ctx.saved_tensors
        grad = (grad_rows[:, None] * w).to(u.dtype)
        if is_eager_cpu(u) and not torch.is_grad_enabled():  # in place, unless this is differentiated again
            torch.ops.aten.threshold_backward.grad_input(grad, u, -1, grad_input=grad)
        else:
            grad = torch.ops.aten.threshold_backward(grad, u, -1)
        pull = torch.where(u.gather(1, positives) < 1, -grad_rows[:, None] * λ, 0).to(u.dtype)
        return grad.scatter_(1, positives, 0.0).scatter_add_(1, positives, pull), None, None, None, None


def reduce_rows(losses: Tensor, counted: Tensor, reduction: Reduction) -> Tensor:
    """Reduce the losses of the rows that count. The mean of none is 0."""
    losses = torch.where(counted, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum().clamp_min(1)


def first_of(scores: Scores) -> Tensor:
    """The scores if they are one tensor, else the first level's: either tells the rows, type and device."""
    return scores if isinstance(scores, Tensor) else scores[0]


def check_scores(scores: Scores, tree: Hierarchy) -> None:
    """Refuse scores that have neither of the two forms."""
    if not isinstance(scores, list | tuple):
        check_width(scores, tree.num_scores, "tree.num_scores")  # type: ignore[arg-type]
        return
    if len(scores) != tree.height:
        raise ValueError(f"expected a tensor for each of the tree's {tree.height} levels, got {len(scores)}")
    for j, level in enumerate(scores, 1):
        check_width(level, tree.level_starts[j + 1], f"the nodes of level {j} or less, root included")
        if level.shape[:-1] != scores[0].shape[:-1]:
            raise ValueError(f"levels 1 and {j} differ in rows: {list(scores[0].shape)}, {list(level.shape)}")


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be one of {get_args(Reduction)}, got {reduction!r}")


def checked_level_weights(level_weights: Sequence[float] | Tensor | None, tree: Hierarchy) -> Tensor:
    """One weight per level, as a tensor."""
    if level_weights is None:
        return torch.ones(tree.height)
    values = level_weights.tolist() if isinstance(level_weights, Tensor) else level_weights
    if not isinstance(values, Sequence) or len(values) != tree.height:
        raise ValueError(f"level_weights needs one number for each of {tree.height} levels, got {values!r}")
    if not all(0 <= value < math.inf for value in values):
        raise ValueError(f"level_weights must be finite and not negative, got {values!r}")
    return torch.tensor(values, dtype=torch.float32)
