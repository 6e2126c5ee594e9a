"""The cascade hinge loss, ψ_cas."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.targets import Beliefs, Classes, Labels, Shares, Targets, is_soft
from hierloss._core.tensors import (
    as_tensor,
    at_least_float32,
    check_width,
    is_eager_cpu,
    is_transformed,
    row_blocks,
    to_device,
)
from hierloss._core.tree_module import Constant, TreeModule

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
    weight: Sequence[float] | Tensor | None = None,
    label_smoothing: float = 0.0,
    partial_labels: bool = False,
    classes: Classes | None = None,
    dim: int = -1,
) -> Tensor:
    """The functional form of `CascadeHingeLoss`, which describes the arguments."""
    check_reduction(reduction)
    targets = Targets(
        tree,
        weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        partial_labels=partial_labels,
        classes=classes,
    )
    scores = columns_last(scores, dim, tree)
    λ = to_device(checked_level_weights(level_weights, tree), first_of(scores).device)
    return _cascade_hinge(scores, target, targets, λ, reduction, dim)


class CascadeHingeLoss(TreeModule):
    """ψ_cas(y, u) = Σ_j λ_j ψ_OvA(anc_j(y), u_j), with ψ_OvA(t, u) = (1 − u_t)₊ + Σ_{i≠t} (1 + u_i)₊.

    It takes scores `[..., tree.num_scores]`, or a list of h tensors `[..., n_j]`. The target is node ids
    `[...]`, which in a tree from `Hierarchy.from_classes` are the class indices; or a distribution
    `[..., labels]` or `[..., nodes]`, which gives the expected loss. Half-precision scores are added up, and
    give a loss, in float32.

    Args:
        tree: The labels.
        reduction: `"mean"` over the rows that count, `"sum"` or `"none"`.
        ignore_index: A target that gives no loss and no gradient.
        level_weights: λ_1..λ_h; all 1 by default.
        weight: A factor for each of `tree.labels`, or for each node. As in `CrossEntropyLoss`, a mean
            over node ids is divided by the sum of their weights.
        label_smoothing: The share of the target that is spread evenly over all labels.
        partial_labels: Whether an inner node as a target means "somewhere below this node". The columns
            below it then have no loss and no gradient.
        classes: The node id of each entry of `weight` and of a soft target, if they are not in the order of
            `tree.labels`. A tree from `Hierarchy.from_classes` needs none.
        dim: The dimension of the columns; 1 for scores `[batch, columns, height, width]`.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> CascadeHingeLoss(tree)(torch.tensor([[0.0, -1.0, 1.0, 0.5, -1.0]]), tree.encode(["c"]))
        tensor(0.5000)
    """

    def __init__(
        self,
        tree: Hierarchy,
        *,
        reduction: Reduction = "mean",
        ignore_index: int = -100,
        level_weights: Sequence[float] | Tensor | None = None,
        weight: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        partial_labels: bool = False,
        classes: Classes | None = None,
        dim: int = -1,
    ) -> None:
        super().__init__(tree)
        check_reduction(reduction)
        self.reduction, self.dim = reduction, dim
        self.targets = Targets(
            tree,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            partial_labels=partial_labels,
            classes=classes,
        )
        self._level_weights = Constant(checked_level_weights(level_weights, tree))
        # As attributes of the module, the targets' constants move with it.
        self._weight, self._order = self.targets.weight, self.targets.order

    @property
    def ignore_index(self) -> int:
        return self.targets.ignore_index

    @ignore_index.setter
    def ignore_index(self, value: int) -> None:
        self.targets.ignore_index = value

    @property
    def label_smoothing(self) -> float:
        return self.targets.smoothing

    @label_smoothing.setter
    def label_smoothing(self, value: float) -> None:
        self.targets.smoothing = value

    def forward(self, scores: Scores, target: Tensor) -> Tensor:
        scores = columns_last(scores, self.dim, self.tree)
        λ = self._level_weights.on(first_of(scores).device)
        return _cascade_hinge(scores, target, self.targets, λ, self.reduction, self.dim)


def _cascade_hinge(
    scores: Scores, target: Tensor, targets: Targets, λ: Tensor, reduction: Reduction, dim: int
) -> Tensor:
    first = first_of(scores)
    dtype = at_least_float32(first.dtype)
    truth = targets.read(target.movedim(dim, -1) if is_soft(target, first) else target, first, dtype)
    rows = (
        scores.reshape(-1, first.shape[-1])
        if isinstance(scores, Tensor)
        else [u.reshape(-1, u.shape[-1]) for u in scores]
    )
    losses = row_losses(rows, truth, targets.tree, λ.to(dtype))
    if reduction == "none":
        return losses.view(first.shape[:-1])
    return losses.sum() if reduction == "sum" else weighted_mean(losses.sum(), truth.weights)


def row_losses(scores: Scores, truth: Labels | Shares, tree: Hierarchy, λ: Tensor) -> Tensor:
    """The weighted ψ_cas of each row of either form of scores, which have two dimensions."""
    tables = tables_of(tree, λ.device)
    if isinstance(truth, Shares):
        return _expected_losses(scores, truth, tree, λ)
    if isinstance(scores, Tensor):
        weights, positives = (tables.membership * λ).sum(1), tables.target_columns[truth.nodes]
        losses = _hinge(scores, weights, positives, λ, None if tree.internal_labels else tree.root)
    else:
        levels = [ova_hinge(u, tables.classes_at(j, truth.nodes)) for j, u in enumerate(scores, 1)]
        losses = (torch.stack(levels, 1) * λ).sum(1)
    return weighted_rows(losses, truth.weights)


def _expected_losses(scores: Scores, truth: Shares, tree: Hierarchy, λ: Tensor) -> Tensor:
    tables = tables_of(tree, λ.device)
    beliefs = Beliefs(truth, tables)

    def finite(u: Tensor, counted: Tensor) -> Tensor:
        return torch.where(counted, u.to(λ.dtype), 0).clamp(-1e30, 1e30)  # 0 × ∞ is to be 0

    if isinstance(scores, Tensor):
        weights = (tables.membership * λ).sum(1)
        return (beliefs.hinges(finite(scores, (beliefs.total > 0) & (weights > 0))) * weights).sum(1)
    levels = [beliefs.hinges(finite(u, beliefs.total > 0), j).sum(1) for j, u in enumerate(scores, 1)]
    return (torch.stack(levels, 1) * λ).sum(1)


def ova_hinge(scores: Tensor, target: Tensor) -> Tensor:
    """ψ_OvA of each row of `scores` `[rows, classes]`, for class indices `[rows]`."""
    ones = scores.new_ones(scores.shape[1], dtype=at_least_float32(scores.dtype))
    return _hinge(scores, ones, target[:, None], ones.new_ones(1), None)


def plain_hinge(u: Tensor, w: Tensor, positives: Tensor) -> Tensor:
    """Each row's Σ w_i (1 ± u_i)₊, with a minus at the columns `positives`, in few and plain operations."""
    signs = torch.ones_like(u).scatter(1, positives, -1.0)
    return ((1 + signs * u).relu() * w).sum(1)


def _hinge(u: Tensor, w: Tensor, positives: Tensor, λ: Tensor, skipped: int | None) -> Tensor:
    """`_Hinge`, unless this is within `torch.func`. The column `skipped` may hold anything."""
    if not is_transformed():
        return _Hinge.apply(u, w, positives, λ, skipped)
    return plain_hinge(torch.where(w > 0, u.to(w.dtype), 0), w, positives)


class _Hinge(torch.autograd.Function):
    """Σ w_i (1 + u_i)₊ over a row's negative columns, plus Σ λ_k (1 − u_k)₊ over its few positive ones.

    Autograd would spend several tensors of the scores' size on those few columns.
    """

    @staticmethod
    def forward(u: Tensor, w: Tensor, positives: Tensor, λ: Tensor, skipped: int | None) -> Tensor:
        losses = ((1 - u.gather(1, positives).to(w.dtype)).relu_() * λ).sum(1)
        for scores, own, loss in row_blocks(u, positives, losses):
            negative = (scores.to(w.dtype) + 1).relu_().scatter_(1, own, 0.0)
            if skipped is not None:
                negative[:, skipped].zero_()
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


def weighted_rows(losses: Tensor, weights: Tensor) -> Tensor:
    """Each row's loss times its weight; 0 for a row without weight, whatever its loss."""
    return losses.masked_fill(weights == 0, 0) * weights


def weighted_mean(summed: Tensor, weights: Tensor) -> Tensor:
    """A sum of losses that are weighted already, over that of their weights. The mean of none is 0."""
    total = weights.sum()
    return summed / (total + (total == 0))


def first_of(scores: Scores) -> Tensor:
    """The scores if they are one tensor, else the first level's: either tells the rows, type and device."""
    return scores if isinstance(scores, Tensor) else scores[0]


def columns_last(scores: Scores, dim: int, tree: Hierarchy) -> Scores:
    """Either form of scores, checked, with the columns moved from `dim` to the end."""
    if dim != -1:
        scores = (
            [u.movedim(dim, -1) for u in scores]
            if isinstance(scores, list | tuple)
            else as_tensor(scores).movedim(dim, -1)
        )
    _check_scores(scores, tree)
    return scores


def _check_scores(scores: Scores, tree: Hierarchy) -> None:
    if not isinstance(scores, list | tuple):
        hint = (
            "tree.num_scores; for columns in dimension 1, pass dim=1"
            if getattr(scores, "ndim", 0) > 2
            else "tree.num_scores"
        )
        check_width(scores, tree.num_scores, hint)  # type: ignore[arg-type]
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
    """One weight per level, on the CPU."""
    if level_weights is None:
        return torch.ones(tree.height, device="cpu")
    values = level_weights.tolist() if isinstance(level_weights, Tensor) else level_weights
    if not isinstance(values, Sequence) or len(values) != tree.height:
        raise ValueError(f"level_weights needs one number for each of {tree.height} levels, got {values!r}")
    if not all(0 <= value < math.inf for value in values):
        raise ValueError(f"level_weights must be finite and not negative, got {values!r}")
    return torch.tensor(values, dtype=torch.float32, device="cpu")
