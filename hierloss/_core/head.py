"""Features into scores, with weight vectors that relatives can share."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.log_odds import LogOdds
from hierloss._core.tables import sum_into_columns_, take_columns
from hierloss._core.targets import checked_target
from hierloss._core.tensors import as_long, check_rows, check_width, empty_rows, is_eager_cpu, row_blocks
from hierloss._core.tree_module import Constant, TreeModule

_FEW_ROWS = 32  # up to which it is quicker to sum the columns' outputs than their weights
_ENOUGH_ROWS = 9  # to a leaf, on average; with one or two, the labels' frequencies are mostly noise
_SHORT = 5.0  # the root-mean-square length of centred features below which `initialize` is cautious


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

    def weight_gradient(self, of_columns: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        """The gradient for the weight, on the CPU. `of_columns(out)` fills in that for the columns' sums."""
        grad = empty_rows(features, self.tree.num_scores)
        if self._own and self._inner and len(self.parents) + len(self._columns) == len(grad):
            # The columns and the inner nodes are two blocks of the gradient, which are filled in place.
            own = of_columns(grad[self._own])
            self._sum_up_(grad[self._inner], own)
            return grad
        own = of_columns(empty_rows(features, len(self._columns)))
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
        grad_weight = (
            sums.weight_gradient(lambda out: torch.mm(grad.T, features, out=out), features)
            if needed[1]
            else None
        )
        return grad_features, grad_weight, grad.sum(0), None


class CascadeHead(TreeModule):
    """Maps features `[..., in_features]` to scores `[..., tree.num_scores]`.

    An independent head has one affine score per column, and the loss is consistent with it. A coupled
    head has one logit per label, and scores a column by the log-odds of its labels under their softmax,
    divided by `margin`. It is more accurate in practice, but not consistent in general.

    Args:
        in_features: The width of the features.
        tree: The labels.
        kind: `"independent"` or `"coupled"`.
        path_sums: Whether a weight vector is the sum of one vector per node on its path, so that
            relatives share what they learn. By default only a coupled head does that.
        margin: The log-odds at which a coupled head's score is 1.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> CascadeHead(8, tree, kind="coupled")(torch.zeros(2, 8)).shape
        torch.Size([2, 5])
    """

    center: Tensor

    def __init__(
        self,
        in_features: int,
        tree: Hierarchy,
        *,
        kind: Literal["independent", "coupled"] = "independent",
        path_sums: bool | None = None,
        margin: float = 2.0,
    ) -> None:
        super().__init__(tree, fingerprint=True)
        if kind not in ("independent", "coupled"):
            raise ValueError(f"kind must be 'independent' or 'coupled', got {kind!r}")
        if not 0 < margin < math.inf:
            raise ValueError(f"margin must be a positive number, got {margin!r}")
        coupled, tables = kind == "coupled", tables_of(tree)
        self.in_features, self.kind = in_features, kind
        self.path_sums = coupled if path_sums is None else path_sums
        every_column = torch.arange(tree.num_scores, device="cpu")
        outputs = tables.label_columns[tables.labels] if coupled else every_column
        self._weight_columns = every_column if self.path_sums else outputs
        self._bias_columns = outputs
        self._sums = PathSums(tree, outputs) if self.path_sums else None
        self._log_odds = LogOdds(tree, margin) if coupled else None
        self.weight = nn.Parameter(torch.empty(len(self._weight_columns), in_features))
        self.bias = nn.Parameter(torch.empty(len(outputs)))
        self._add_buffer("center", torch.zeros(in_features, device="cpu"))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        bound = 0.1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.constant_(self.bias, 0.0 if self.kind == "coupled" else -1.0)

    def forward(self, features: Tensor) -> Tensor:
        outputs = self._affine(features)
        return outputs if self._log_odds is None else self._log_odds(outputs)

    def scores_of(self, logits: Tensor) -> Tensor:
        """A coupled head's scores, from its `label_logits`. It is not public."""
        assert self._log_odds is not None
        return self._log_odds(logits)

    def label_logits(self, features: Tensor) -> Tensor:
        """One logit for each of `tree.labels`; for an independent head, the label's own score."""
        outputs = self._affine(features)
        if self.kind == "coupled":
            return outputs
        tables = self._tables(features.device)
        return outputs.index_select(-1, tables.label_columns[tables.labels])

    def label_vectors(self, columns: Tensor | None = None) -> Tensor:
        """A coupled head's vectors of all labels, or of some with a sparse gradient. It is not public."""
        if columns is None:
            return self.weight if self._sums is None else self._sums(self.weight)
        tables = self._tables(columns.device)
        paths = tables.target_columns[tables.labels[columns]]
        used, places = paths.unique(return_inverse=True)
        is_new = F.pad(paths.diff() != 0, (1, 0), value=True).to(self.weight.dtype)
        steps = F.embedding(used, self.weight, sparse=True)
        return F.embedding_bag(places, steps, mode="sum", per_sample_weights=is_new)

    def centered(self, features: Tensor) -> Tensor:
        """What the weight vectors are multiplied with. It is not public."""
        return features - self.center

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor, *, ignore_index: int = -100) -> Self:
        """Centre the features, and point each weight vector at the mean of its rows.

        The biases start from the labels' frequencies, as far as there are rows enough to tell them.

        Short features of unequal lengths, as an untrained body gives, get short vectors: long ones would
        make that body's first steps unstable.
        """
        tables = self._tables(self.weight.device)
        rows, labels, length = center_rows_(self.center, features, target, self.tree, ignore_index)
        sums = rows.new_zeros(self.tree.num_scores, self.in_features + 1)  # the last feature counts the rows
        sums.index_add_(0, labels, F.pad(rows, (0, 1), value=1))
        sum_into_columns_(sums.T, tables)
        norms = (rows + self.center).norm(dim=1)
        if length < _SHORT and norms.max() > 1.01 * norms.min():
            length = _SHORT**2 / length
        means = F.normalize(sums[:, :-1], dim=1, out=sums[:, :-1])
        self._set_vectors(means.mul_((10 if self.kind == "coupled" else 4) / length))
        counts = sums[self._bias_columns.to(sums.device), -1]
        if self.kind == "coupled":
            trust = min(max(len(rows) / len(self.tree.leaves) - 1, 0) / (_ENOUGH_ROWS - 1), 1)
            self.bias.copy_(trust * (counts.log1p() - counts.log1p().mean()))
        else:
            self.bias.copy_(6 * (counts / len(rows)).square() - 3)
        return self

    @torch.no_grad()
    def randomize(self, start: int, length: float) -> None:
        """Give each column a random vector of this length in the features from `start` on."""
        vectors = torch.randn(self.tree.num_scores, self.in_features - start)
        vectors = vectors.mul_(length / vectors.norm(dim=1, keepdim=True)).to(self.weight.device)
        self._set_vectors(vectors, start)

    @torch.no_grad()
    def copy_nodes(self, old: Self, sources: Tensor) -> None:
        """Take over the weights of a head on another tree, such as an earlier edition of the taxonomy.

        `sources` gives each node's id in `old.tree`, or -1 for a new node, which keeps its weights.
        """
        tables, n = tables_of(self.tree), len(self.tree)
        exact = sources[tables.column_nodes[n:]]
        columns = torch.cat([sources, torch.where(exact < 0, -1, tables_of(old.tree).label_columns[exact])])
        old_vectors, vectors = old._vectors().cpu(), self._vectors().cpu()
        old_biases = torch.full((old.tree.num_scores,), torch.nan).index_copy_(
            0, old._bias_columns, old.bias.cpu()
        )
        kept = (columns >= 0) & torch.isin(columns, old._weight_columns)
        vectors[kept] = old_vectors[columns[kept]]
        self._set_vectors(vectors.to(self.weight.device))
        biases = (old_biases + old_vectors @ (self.center.cpu() - old.center.cpu()))[columns]
        biases = biases.masked_fill(~kept, torch.nan)[self._bias_columns].to(self.bias.device)
        self.bias.copy_(torch.where(biases.isnan(), self.bias, biases))

    @torch.no_grad()
    def sum_paths_once(self) -> None:
        """Replace the weights by their path sums, for export. The head can then no longer be saved."""
        if self._sums is not None:
            self.weight, self._sums = nn.Parameter(self._sums(self.weight)), None

    def _vectors(self) -> Tensor:
        """Each column's whole weight vector; zero for a column that has none."""
        if self.path_sums:
            return PathSums(self.tree, self._weight_columns)(self.weight)
        vectors = self.weight.new_zeros(self.tree.num_scores, self.in_features)
        return vectors.index_copy_(0, self._weight_columns.to(vectors.device), self.weight)

    def _set_vectors(self, vectors: Tensor, start: int = 0) -> None:
        """The inverse of `_vectors`, for the features from `start` on."""
        if not self.path_sums:
            self.weight[:, start:] = vectors[self._weight_columns]
            return
        for weight, own, above in row_blocks(
            self.weight[:, start:], vectors, self._tables(vectors.device).homes
        ):
            weight.copy_(own - vectors[above] * (above != self.tree.root)[:, None])

    def _affine(self, features: Tensor) -> Tensor:
        check_width(features, self.in_features, "in_features")
        self._tables(features.device)  # which refuses weights that were never filled in
        linear = F.linear if self._sums is None else self._sums.linear
        return linear(self.centered(features), self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.tree!r}, kind={self.kind!r}, path_sums={self.path_sums}"


def center_rows_(
    center: Tensor, features: Tensor, target: Tensor, tree: Hierarchy, ignore_index: int = -100
) -> tuple[Tensor, Tensor, Tensor]:
    """Set `center` to the mean of the rows that count.

    Returns those rows less their mean, their labels, and their root-mean-square length.
    """
    check_width(features, len(center), "in_features")
    labels, counted = checked_target(as_long(target, "target").to(center.device), tree, ignore_index)
    check_rows(features, target)
    rows = features.to(center.device)[counted].float()
    if not len(rows) or not rows.isfinite().all():
        raise ValueError("initialize needs at least one row, and features that are all finite")
    rows -= center.copy_(rows.mean(0))
    return rows, labels[counted], rows.square().sum(1).mean().sqrt().clamp_min(1e-12)
