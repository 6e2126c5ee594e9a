"""A linear head fused with the loss or the decoder, so that `[rows, num_scores]` is never stored.

A column is positive at all of its levels or at none, so ψ_cas = Σ_i w_i (1 + s_i u_i)₊, where w_i adds up
the weights of column i's levels and s_i is −1 on the label's path and 1 elsewhere. A score is *active*
where its term is not 0. The forward pass lists the active scores. Where a block has too many to list, it
notes only their columns, as *crowded*, and the backward pass computes those again.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from importlib.util import find_spec
from itertools import chain
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hierloss._core.decoder import Best, Proposals, best_of_levels, better_of
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import Reduction, check_reduction, checked_level_weights, reduce_rows
from hierloss._core.targets import checked_target
from hierloss._core.tensors import at_least_float32, check_rows, check_width, empty_rows, row_max, to_device

# Scores in a block: few enough for a CPU's cache, and enough to keep an accelerator busy.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**20, 2**26
Impl = Literal["auto", "blocked", "triton"]
_MOST_LISTED = 2**20  # active scores in all; this bounds the memory
_CROWDED = 1 / 32  # the active share of a block above which matrix products beat a list


class Linear(NamedTuple):
    """The operands of `F.linear`. Scores are computed in the type of `features`."""

    features: Tensor  # [rows, d]
    weight: Tensor  # [c, d]
    bias: Tensor  # [c]

    @classmethod
    def checked(cls, features: Tensor, weight: Tensor, bias: Tensor | None, tree: Hierarchy) -> Self:
        """Refuse what `F.linear` would, flatten the rows, and cast them as autocast would."""
        if weight.ndim != 2 or len(weight) != tree.num_scores:
            raise ValueError(
                f"weight needs the shape [{tree.num_scores}, in_features], a row for each of "
                f"tree.num_scores, got {list(weight.shape)}"
            )
        check_width(features, weight.shape[1], "the width of weight")
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias needs the shape [{len(weight)}], or to be None, got {list(bias.shape)}")
        kinds = [(_product_type(tensor), tensor.device) for tensor in (features, weight, bias)]
        if len(set(kinds)) > 1:
            found = ", ".join(f"{dtype} on {device}" for dtype, device in kinds)
            raise ValueError(f"features, weight and bias need one type and one device, got {found}")
        return cls(features.reshape(-1, weight.shape[1]).to(_product_type(features)), weight, bias)

    @property
    def block_width(self) -> int:
        """How many columns to take at once."""
        return max(
            (_CPU_BLOCK if self.features.is_cpu else _ACCELERATOR_BLOCK) // max(self.features.shape), 1
        )

    def spans(self, start: int, end: int) -> list[slice]:
        """The columns `start` to `end` in blocks."""
        return [slice(at, min(at + self.block_width, end)) for at in range(start, end, self.block_width)]

    def select(self, columns: Tensor | slice) -> "Linear":
        """The same features with only these columns, all in the type of the product."""
        dtype = self.features.dtype
        return Linear(self.features, self.weight[columns].to(dtype), self.bias[columns].to(dtype))

    def by_column(self) -> Tensor:
        """The scores transposed, `[c, rows]`, so that a column is contiguous."""
        return torch.addmm(self.bias[:, None], self.weight, self.features.T)


def _product_type(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


# From a column to skip and a mask of columns wanted anyway, blocks of ascending columns
# and their scores `[columns, rows]`. A column that is left out holds only scores of −1 or less.
Search = Callable[[Linear, int | None, Tensor], Iterator[tuple[Tensor, Tensor]]]


def choose_search(impl: Impl, features: Tensor) -> Search:
    """The search that `impl` names for these features."""
    if impl not in get_args(Impl):
        raise ValueError(f"impl must be one of {get_args(Impl)}, got {impl!r}")
    if impl == "auto":
        suits = features.is_cuda and features.dtype != torch.float64
        suits = suits and torch.cuda.get_device_capability(features.device) >= (8, 0)
        impl = "triton" if suits and _triton_starts() else "blocked"
    if impl == "blocked":
        return _blocked_search
    if find_spec("triton") is None:
        raise ValueError("impl='triton' needs Triton: pip install triton, or use impl='auto'")
    from hierloss._core.kernel import check_supported

    check_supported(features)
    return _triton_search


@cache
def _triton_starts() -> bool:
    """Triton builds its driver on first use, for which it needs a C compiler and Python's headers."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # each thing that can be missing has an error of its own
        return False
    return True


def _blocked_search(linear: Linear, skipped: int | None, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    spans, width = linear.spans(0, len(linear.weight)), linear.block_width
    buffer = linear.features.new_empty(min(width, len(linear.weight)), len(linear.features))
    columns, scores = [], []
    for span in spans:
        features, weight, bias = linear.select(span)
        products = buffer[: len(weight)]
        if features.dtype.itemsize < 4:  # in half precision, adding the bias later would round twice
            torch.addmm(bias[:, None], weight, features.T, out=products)
            bias = torch.zeros_like(bias)
        else:
            torch.mm(weight, features.T, out=products)
        is_active = ~(products.amax(1) + bias <= -1) | wanted[span]
        if skipped is not None and span.start <= skipped < span.stop:
            is_active[skipped - span.start].zero_()
        found = is_active.nonzero()[:, 0]
        columns.append(found + span.start)
        scores.append(products.index_select(0, found).add_(bias[found, None]))
        held = sum(map(len, columns))
        if held > width // 4 or (held and span == spans[-1]):  # the caller's work has a cost per block
            block = torch.cat(columns), torch.cat(scores)
            columns, scores = [], []
            yield block


def _triton_search(linear: Linear, skipped: int | None, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    from hierloss._core.kernel import active_columns

    found = active_columns(*linear).logical_or_(wanted)
    if skipped is not None:
        found[skipped].zero_()
    for columns in found.nonzero()[:, 0].split(linear.block_width):
        yield columns, linear.select(columns).by_column()


class Terms(NamedTuple):
    """For a batch, each score's sign s (−1 on the label's path, else +1) and its weight w in the loss."""

    positives: Tensor  # [rows, h]: the columns on each label's path
    membership: Tensor  # [c, h]
    level_weights: Tensor  # [h], in the type in which to add up
    skipped: int | None  # the root's column, unless the root is a label

    def weights(self, columns: Tensor) -> Tensor:
        return (self.membership.index_select(0, columns) * self.level_weights).sum(1)

    def signed_(self, columns: Tensor, block: Tensor) -> Tensor:
        """Multiply `block` `[columns, rows]` by s, in place. The columns ascend."""
        places = torch.searchsorted(columns, self.positives).clamp_max_(len(columns) - 1)
        rows, levels = (columns[places] == self.positives).nonzero(as_tuple=True)
        at = places[rows, levels], rows
        return block.index_put_(at, -block[at])


class FusedHinge(torch.autograd.Function):
    """Each row's ψ_cas."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, terms: Terms, search: Search, sparse: bool
    ) -> Tensor:
        wanted = torch.zeros_like(bias, dtype=torch.bool).index_fill_(0, terms.positives.flatten(), True)
        losses = terms.level_weights.new_zeros(len(features))
        none = terms.positives.new_empty(0)
        listed, crowded, room = [(none, none, features.new_empty(0))], [none], _MOST_LISTED
        blocks = search(Linear(features, weight, bias), terms.skipped, wanted) if len(features) else ()
        for columns, scores in blocks:
            active = (terms.signed_(columns, scores) <= -1).logical_not_().flatten().nonzero()[:, 0]  # or NaN
            if len(active) <= min(room, _CROWDED * scores.numel()):
                places, rows = active // len(features), active % len(features)
                listed.append((columns[places], rows, scores[places, rows]))
                room -= len(active)
            else:
                losses += scores.to(losses.dtype).add_(1).relu_().mul_(terms.weights(columns)[:, None]).sum(0)
                crowded.append(columns)
        columns, rows, scores = map(torch.cat, zip(*listed, strict=True))
        weights = terms.weights(columns)
        slopes = torch.where((terms.positives[rows] == columns[:, None]).any(1), -weights, weights)
        ctx.save_for_backward(features, weight, bias, columns, rows, slopes, torch.cat(crowded))
        ctx.terms, ctx.sparse = terms, sparse
        return losses.index_add_(0, rows, weights * (1 + scores.to(losses.dtype)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, columns, rows, slopes, crowded = ctx.saved_tensors
        linear = Linear(features, weight, bias)
        with torch.autocast(grad.device.type, enabled=False):
            touched, total = _listed_gradients(linear, columns, rows, slopes * grad[rows])
            if len(crowded) or not ctx.sparse:
                listed, touched = touched, torch.cat([touched, crowded]).sort().values
                blocks = _crowded_gradients(linear, crowded, ctx.terms, grad)
                total = _collect(listed, total, blocks, touched if ctx.sparse else None, len(weight))
        by_column = [_row_sparse(touched, part, len(weight)) if ctx.sparse else part for part in total[1:]]
        return total.features, *by_column, None, None, None


def _listed_gradients(linear: Linear, columns: Tensor, rows: Tensor, grad: Tensor) -> tuple[Tensor, Linear]:
    """The distinct `columns`, which ascend, and the gradients for the scores' own, `grad`."""
    features, weight, _ = linear
    touched, places, counts = columns.unique_consecutive(return_inverse=True, return_counts=True)
    sorted_rows, order = rows.sort(stable=True)
    row_starts = torch.searchsorted(sorted_rows, torch.arange(len(features), device=rows.device))
    return touched, Linear(
        _weighted_sums(weight, columns[order], grad[order], row_starts).to(grad.dtype),
        _weighted_sums(features.to(weight.dtype), rows, grad, counts.cumsum(0) - counts),
        grad.new_zeros(len(touched)).index_add_(0, places, grad),
    )


def _weighted_sums(vectors: Tensor, index: Tensor, factors: Tensor, starts: Tensor) -> Tensor:
    factors = factors.to(vectors.dtype)
    return F.embedding_bag(index, vectors.detach(), starts, mode="sum", per_sample_weights=factors)


def _crowded_gradients(
    linear: Linear, crowded: Tensor, terms: Terms, grad: Tensor
) -> Iterator[tuple[Tensor, Linear]]:
    """Blocks of the `crowded` columns and their gradients, for the rows' own, `grad`."""
    for span in linear.spans(0, len(crowded)):
        columns = crowded[span]
        block = linear.select(columns)
        scores = terms.signed_(columns, block.by_column())
        slopes = (terms.weights(columns)[:, None] * grad).to(scores.dtype)
        slopes = terms.signed_(columns, torch.ops.aten.threshold_backward(slopes, scores, -1))
        yield columns, Linear(slopes.T @ block.weight, slopes @ block.features, slopes.sum(1))


def _collect(
    listed: Tensor, first: Linear, blocks: Iterator[tuple[Tensor, Linear]], kept: Tensor | None, width: int
) -> Linear:
    """The sum of gradients over disjoint columns, for the `kept` columns or else all `width` of them."""
    size = width if kept is None else len(kept)
    weight, bias = empty_rows(first.weight, size).zero_(), first.bias.new_zeros(size)
    features = torch.zeros_like(first.features)
    for columns, part in chain([(listed, first)], blocks):
        places = columns if kept is None else torch.searchsorted(kept, columns)
        features += part.features
        weight.index_copy_(0, places, part.weight.to(weight.dtype))
        bias.index_copy_(0, places, part.bias.to(bias.dtype))
    return Linear(features, weight, bias)


def _row_sparse(rows: Tensor, values: Tensor, size: int) -> Tensor:
    shape = (size, *values.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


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

    Examples:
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

    Examples:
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
