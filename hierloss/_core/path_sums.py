"""Weight vectors that are sums of one vector for each node on a path, so that relatives share them."""

from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tree_module import Constant, TreeModule
from hierloss._core.wide import empty_rows, is_eager_cpu


class PathSums(TreeModule):
    """Maps one vector per score column to, for each of `columns`, the sum of those on its path.

    A path runs from level 1 down to the column's node, and on to the column itself if that stands for
    exactly an internal node. Column 0 is its own path.
    """

    def __init__(self, tree: Hierarchy, columns: Tensor) -> None:
        super().__init__(tree)
        tables, self.upper = tables_of(tree), tree.level_starts[-2]  # the nodes that are above the last level
        homes = tables.homes[columns]
        self.columns, self.homes = Constant(columns), Constant(homes)
        self._is_last_level = columns.tolist() == list(range(self.upper, tree.num_scores))
        self._spans = list(pairwise(tree.level_starts[1:-1]))  # of the upper levels
        within = torch.arange(1, tree.height + 1, device="cpu") <= tables.levels[homes, None]
        on_path = F.pad(within, (0, 1), value=True)
        self._paths = torch.cat([tables.ancestors[homes, 1:], columns[:, None]], 1)[on_path]  # end to end
        self._path_starts = on_path.sum(1).cumsum(0) - on_path.sum(1)
        self._kept: tuple[tuple[int, int], Tensor, Tensor] | None = None

    def forward(self, weight: Tensor) -> Tensor:
        if is_eager_cpu(weight) and not torch.is_grad_enabled():
            return F.embedding_bag(self._paths, weight.detach(), self._path_starts, mode="sum")
        parents, levels = self._tables(weight.device).parents, [torch.zeros_like(weight[:1])]
        upper = weight[: self.upper].tensor_split([start for start, _ in self._spans])[1:]
        for (start, end), own in zip(self._spans, upper, strict=True):
            above = parents[start:end] - (start - levels[-1].shape[0])
            levels.append(own + levels[-1].index_select(0, above))
        columns = self.columns.on(weight.device)
        own = weight[self.upper :] if self._is_last_level else weight.index_select(0, columns)
        return torch.cat(levels).index_select(0, self.homes.on(weight.device)) + own

    def linear(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`F.linear(features, self(weight), bias)`, which the CPU does in less time and memory."""
        if not is_eager_cpu(weight) or torch.is_autocast_enabled("cpu"):
            return F.linear(features, self(weight), bias)
        if not (self.training or torch.is_grad_enabled() or weight.is_inference()):
            return F.linear(features, self._kept_sums(weight), bias)
        rows = _PathLinear.apply(features.reshape(-1, features.shape[-1]), weight, bias, self)
        return rows if features.ndim == 2 else rows.view(*features.shape[:-1], len(bias))

    def weight_gradient(self, grad_outputs: Tensor, features: Tensor) -> Tensor:
        """The gradient of `linear` for the weight, from that for its transposed outputs. For the CPU."""
        grad, parents = (empty_rows(features, self.tree.num_scores), tables_of(self.tree).parents)
        own = torch.mm(grad_outputs, features, out=grad[self.upper :] if self._is_last_level else None)
        add_rows_((grad[: self.upper] if self._is_last_level else grad).zero_(), self.homes.cpu, own)
        for start, end in reversed(self._spans):
            add_rows_(grad[:start], parents[start:end], grad[start:end])
        grad[0] = 0
        return grad if self._is_last_level else grad.index_add_(0, self.columns.cpu, own)

    def train(self, mode: bool = True) -> Self:
        self._kept = None if mode else self._kept
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None}

    def _kept_sums(self, weight: Tensor) -> Tensor:
        """The last call's sums, if `weight` is as it was.

        Its version misses changes made through `.data`, so a sample of its entries is compared as well.
        """
        identity = weight.data_ptr(), weight._version  # noqa: SLF001  (it has no public name)
        sample = weight.flatten()[:: weight.numel() // 256 | 1]
        kept = self._kept
        if kept is None or kept[0] != identity or not torch.equal(kept[1], sample):
            kept = self._kept = identity, sample.clone(), self(weight)
        return kept[2]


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
