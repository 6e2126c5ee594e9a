"""Weight vectors that are sums of one vector for each node on a path, so that relatives share them."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.sums import take_columns
from hierloss._core.tree_module import Constant, TreeModule
from hierloss._core.wide import empty_rows, is_eager_cpu

_FEW_ROWS = 32  # up to which it is quicker to sum the columns' outputs than their weights


class PathSums(TreeModule):
    """Maps one vector per score column to, for each of `columns`, the sum of those on its path.

    A path runs from level 1 down to the column's node, and on to the column itself if that stands for
    exactly an internal node. The root's column is its own path.

    The inner nodes' sums are made first, and a column adds its own vector to that of its home.
    """

    def __init__(self, tree: Hierarchy, columns: Tensor) -> None:
        super().__init__(tree)
        tables = tables_of(tree)
        homes, places = tables.homes[columns], tables.inner_places()
        below, above = tables.lineage[:, tables.lineage[1] != tree.root]
        self._columns, self.homes = columns, Constant(places[homes])
        self._below, self._sources = Constant(places[below]), Constant(torch.cat([above, columns]))
        self._sizes = [len(above), len(columns)]

        # For the CPU: the inner nodes' parents and levels, as places among them, and all paths end to end.
        self.parents = places[tables.parents[tables.inner]]
        self.spans = list(pairwise(tables.levels[tables.inner].bincount().cumsum(0).tolist()))
        self._own, self._inner = _as_slice(columns), _as_slice(tables.inner)
        within = torch.arange(1, tree.height + 1, device="cpu") <= tables.levels[homes, None]
        on_path = F.pad(within, (0, 1), value=True)
        self._paths = torch.cat([tables.ancestors[homes, 1:], columns[:, None]], 1)[on_path]
        self._path_starts = on_path.sum(1).cumsum(0) - on_path.sum(1)

    def forward(self, weight: Tensor) -> Tensor:
        if is_eager_cpu(weight) and not torch.is_grad_enabled():
            return F.embedding_bag(self._paths, weight.detach(), self._path_starts, mode="sum")
        device = weight.device
        steps, own = weight.index_select(0, self._sources.on(device)).split(self._sizes)
        inner = weight.new_zeros(len(self.parents), weight.shape[1])
        inner = inner.scatter_add(0, self._below.on(device)[:, None].expand_as(steps), steps)
        return inner.index_select(0, self.homes.on(device)) + own

    def linear(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`F.linear(features, self(weight), bias)`, which the CPU does in less time and memory."""
        if not is_eager_cpu(weight) or torch.is_autocast_enabled("cpu"):
            return F.linear(features, self(weight), bias)
        rows = features.reshape(-1, features.shape[-1])
        if 0 < len(rows) <= _FEW_ROWS and not torch.is_grad_enabled():
            outputs = self._of_products(F.linear(rows, weight)) + bias
        else:
            outputs = _PathLinear.apply(rows, weight, bias, self)
        return outputs if features.ndim == 2 else outputs.view(*features.shape[:-1], len(bias))

    def _of_products(self, products: Tensor) -> Tensor:
        """The path sums of `[rows, score columns]`, which for few rows are cheaper than the weights'."""
        steps, own = take_columns(products, self._sources.cpu).split(self._sizes, 1)
        inner = products.new_zeros(len(products), len(self.parents))
        inner.scatter_add_(1, self._below.cpu.expand_as(steps), steps)
        return take_columns(inner, self.homes.cpu) + own

    def weight_gradient(self, grad_outputs: Tensor, features: Tensor) -> Tensor:
        """The gradient of `linear` for the weight, from that for its transposed outputs. For the CPU."""
        grad = empty_rows(features, self.tree.num_scores)
        if self._own and self._inner and len(self.parents) + len(grad_outputs) == len(grad):
            # The columns and the inner nodes are two blocks of the gradient, which are filled in place.
            own = torch.mm(grad_outputs, features, out=grad[self._own])
            self._sum_up_(grad[self._inner], own)
            return grad
        own = grad_outputs @ features
        inner = self._sum_up_(empty_rows(features, len(self.parents)), own)
        add_rows_(grad.zero_(), tables_of(self.tree).inner, inner)
        add_rows_(grad, self._columns, own)
        return grad

    def _sum_up_(self, inner: Tensor, own: Tensor) -> Tensor:
        """Fill in each inner node's sum of the rows `own` of the columns below it; 0 for the root."""
        add_rows_(inner.zero_(), self.homes.cpu, own)
        for start, end in reversed(self.spans):
            add_rows_(inner[:start], self.parents[start:end], inner[start:end])
        inner[0] = 0
        return inner


def _as_slice(index: Tensor) -> slice | None:
    """The same rows as a slice, which needs no copy; None unless they are consecutive."""
    return slice(int(index[0]), int(index[-1]) + 1) if (index.diff() == 1).all() else None


def add_rows_(sums: Tensor, index: Tensor, rows: Tensor) -> None:
    """As `sums.index_add_(0, index, rows)`, but quicker on the CPU."""
    sums.scatter_add_(0, index[:, None].expand_as(rows), rows)


class _PathLinear(torch.autograd.Function):
    """The sums are made again for the backward pass, which costs little, instead of being kept for it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, sums: PathSums) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.sums = sums
        return F.linear(features, sums(weight), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), sums, needed = ctx.saved_tensors, ctx.sums, ctx.needs_input_grad
        if torch.is_grad_enabled():  # this is to be differentiated again
            vectors = sums(weight)
            grad_weight = (
                torch.autograd.grad(vectors, weight, grad.T @ features, create_graph=True)[0]
                if needed[1]
                else None
            )
            return grad @ vectors, grad_weight, grad.sum(0), None
        grad_features = grad @ sums(weight) if needed[0] else None
        return grad_features, sums.weight_gradient(grad.T, features) if needed[1] else None, grad.sum(0), None
