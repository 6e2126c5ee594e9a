"""A linear head fused with the loss or the decoder, so that `[rows, num_scores]` is never stored."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.checks import at_least_float32, check_rows
from hierloss._core.classes import checked_target
from hierloss._core.decoder import Best, best_of_levels, better_of
from hierloss._core.fused.hinge import FusedHinge, Terms
from hierloss._core.fused.linear import Linear
from hierloss._core.fused.search import Impl, choose_search
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import Reduction, check_reduction, checked_level_weights, reduce_rows
from hierloss._core.thresholds import Proposals
from hierloss._core.transfers import to_device
from hierloss._core.wide import row_max


def fused_cascade_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    tree: Hierarchy,
    *,
    impl: Impl = "auto",
    sparse_grad: bool = False,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    level_weights: Sequence[float] | Tensor | None = None,
) -> Tensor:
    """`cascade_hinge_loss(F.linear(features, weight, bias), target, tree)`, without storing the scores.

    A negative score below −1 has no loss and no gradient. One matrix product finds the others, and the
    backward pass touches only those. Unlike the plain loss, this waits for the device.

    Args:
        features: `[..., in_features]`.
        weight: `[tree.num_scores, in_features]`.
        bias: `[tree.num_scores]`, or None.
        target: Node ids `[...]`.
        tree: The labels.
        impl: `"triton"`, `"blocked"` (PyTorch), or `"auto"` for Triton where it can run.
        sparse_grad: Whether the gradients of `weight` and `bias` are row-sparse, for `SparseAdam`, `SGD`
            or `Adagrad`. Leave it off under DDP.
        reduction: As for `CascadeHingeLoss`, and so are `ignore_index` and `level_weights`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> weight = torch.tensor([[0.0], [-1.0], [1.0], [0.5], [-1.0]])
    >>> fused_cascade_loss(torch.ones(1, 1), weight, None, tree.encode(["c"]), tree)
    tensor(0.5000)
    """
    check_reduction(reduction)
    rows, weight, bias = Linear.checked(features, weight, bias, tree)
    search, tables = choose_search(impl, rows), tables_of(tree, rows.device)
    labels, counted = checked_target(target, tree, ignore_index)
    check_rows(features, target)
    dtype = at_least_float32(rows.dtype)
    weights = to_device(checked_level_weights(level_weights, tree).to(dtype), rows.device)
    kept = counted.flatten().nonzero()[:, 0]  # nothing trains an ignored row's scores to be inactive
    positives = tables.target_columns[labels.flatten()[kept]]
    terms = Terms(positives, tables.membership, weights, skipped=None if tree.internal_labels else tree.root)
    with torch.autocast(rows.device.type, enabled=False):
        hinge = (
            torch.compiler.disable(FusedHinge.apply) if torch.compiler.is_compiling() else FusedHinge.apply
        )
        losses = hinge(rows.index_select(0, kept), weight, bias, terms, search, sparse_grad)
    losses = losses.new_zeros(len(rows)).index_copy(0, kept, losses)
    return reduce_rows(losses.view(target.shape), counted, reduction)


@torch.no_grad()
def blocked_proposals(features: Tensor, weight: Tensor, bias: Tensor | None, tree: Hierarchy) -> Proposals:
    """`F.linear(features, weight, bias)` cut down, block by block, to each level's best score and its node.

    A `CascadeDecoder` takes the result in place of the scores, both to decode and to tune.

    >>> from hierloss import CascadeDecoder
    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> weight = torch.tensor([[0.0], [-1.0], [1.0], [0.9], [-1.0]])
    >>> tree.decode(CascadeDecoder(tree)(blocked_proposals(torch.ones(1, 1), weight, None, tree)))
    ['b > c']
    """
    linear = Linear.checked(features, weight, bias, tree)

    def best_of_block(columns: Tensor | slice, offset: int) -> Best:
        score, index = row_max(F.linear(*linear.select(columns)))
        return score, index + offset

    def best_of(columns: Tensor | slice) -> Best:
        if isinstance(columns, slice):
            spans = linear.spans(columns.start, columns.stop)
            return reduce(better_of, (best_of_block(span, span.start - columns.start) for span in spans))
        spans = linear.spans(0, len(columns))
        return reduce(better_of, (best_of_block(columns[span], span.start) for span in spans))

    proposals = best_of_levels(best_of, tables_of(tree, features.device))
    return Proposals(*(part.view(*features.shape[:-1], tree.height) for part in proposals))
