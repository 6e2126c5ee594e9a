"""Features into scores."""

import math
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.checks import as_long, check_rows, check_width
from hierloss._core.classes import checked_target
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.log_odds import LogOdds
from hierloss._core.path_sums import PathSums
from hierloss._core.sums import sum_into_columns_
from hierloss._core.tree_module import TreeModule

_ENOUGH_ROWS = 9  # to a leaf, on average; with one or two, the labels' frequencies are mostly noise
_SHORT = 5.0  # the root-mean-square length of centred features below which `initialize` is cautious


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

    def logits_and_scores(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A coupled head's `label_logits` and its scores, from one pass over the weights."""
        assert self._log_odds is not None
        logits = self._affine(features)
        return logits, self._log_odds(logits)

    def label_logits(self, features: Tensor) -> Tensor:
        """One logit for each of `tree.labels`; for an independent head, the label's own score."""
        outputs = self._affine(features)
        if self.kind == "coupled":
            return outputs
        tables = self._tables(features.device)
        return outputs.index_select(-1, tables.label_columns[tables.labels])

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
        self._set_vectors(F.normalize(sums[:, :-1], dim=1) * ((10 if self.kind == "coupled" else 4) / length))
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
        vectors = self._vectors().clone()
        vectors[:, start:] = length * F.normalize(torch.randn(vectors[:, start:].shape)).to(vectors.device)
        self._set_vectors(vectors)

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

    def _set_vectors(self, vectors: Tensor) -> None:
        """The inverse of `_vectors`."""
        if self.path_sums:
            above = self._tables(vectors.device).homes
            vectors = vectors - vectors[above] * (above != self.tree.root)[:, None]
        self.weight.copy_(vectors[self._weight_columns])

    def _affine(self, features: Tensor) -> Tensor:
        check_width(features, self.in_features, "in_features")
        self._tables(features.device)  # which refuses weights that were never filled in
        linear = F.linear if self._sums is None else self._sums.linear
        return linear(features - self.center, self.weight, self.bias)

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
