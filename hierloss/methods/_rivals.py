"""The other systems of the paper and of the textbooks, to compare the cascade with."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.head import CascadeHead, center_rows_
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import ova_hinge, reduce_rows
from hierloss._core.tables import sum_downward_
from hierloss._core.template import CascadeTemplate
from hierloss._core.tensors import check_width
from hierloss._core.tree_module import Constant
from hierloss.methods._method import Batches, Method

MAX_LABELS = 256  # of `AllVsAll`
_START = 4.0  # the starting score of a typical row that lies along its weight vector
# A head starts with scores for a hinge. Log-odds, and a softmax's logits, are this much larger.
_TO_LOG_ODDS, _TO_LOGITS = 2.0, 2.5


class Affine(nn.Module):
    """Maps centred features to float32 scores. It starts at zero."""

    center: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.register_buffer("center", torch.zeros(in_features))

    def reset_parameters(self) -> None:
        for tensor in (self.weight, self.bias, self.center):
            nn.init.zeros_(tensor)

    def forward(self, features: Tensor) -> Tensor:
        check_width(features, len(self.center), "in_features")
        return F.linear(features - self.center, self.weight, self.bias).float()

    @torch.no_grad()
    def randomize(self, start: int, length: float) -> None:
        """Give each score a random vector of this length in the features from `start` on."""
        self.weight[:, start:] = length * F.normalize(torch.randn(self.weight[:, start:].shape)).to(
            self.weight
        )

    def center_on(self, features: Tensor, target: Tensor, tree: Hierarchy) -> tuple[Tensor, Tensor, Tensor]:
        """Centre on these rows; give their sum and count per label, and their root-mean-square length."""
        tables = tables_of(tree, self.center.device)
        rows, labels, length = center_rows_(self.center, features, target, tree)
        truth, size = torch.searchsorted(tables.labels, labels), len(tables.labels)
        sums = rows.new_zeros(size, rows.shape[1]).index_add_(0, truth, rows)
        return sums, truth.bincount(minlength=size), length


class CsCascade(Method):
    """Per level (1 + max_{i≠t} u_i − u_t)₊; a level answers if its best score leads by more than τ."""

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree)
        self.cascade = CascadeTemplate(tree, loss=_cs_hinge, predictor=_lead_of_best, thresholds=0.5)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.cascade.loss(self._scores(features), target)

    def predict(self, features: Tensor) -> Tensor:
        return self.cascade(self._scores(features))

    def label_logits(self, features: Tensor) -> Tensor:
        return self.head.label_logits(features).float()

    def tune(self, batches: Batches) -> None:
        self.cascade.tune_batches((self._scores(features), target) for features, target in batches)

    def _scores(self, features: Tensor) -> list[Tensor]:
        return self.tree.split_levels(self.head(features))


def _cs_hinge(u: Tensor, classes: Tensor) -> Tensor:
    rival = u.scatter(1, classes[:, None], -torch.inf).max(1).values
    return (1 + rival - u.gather(1, classes[:, None])[:, 0]).relu()


def _lead_of_best(u: Tensor) -> tuple[Tensor, Tensor]:
    best, classes = u.max(1)
    return best - u.scatter(1, classes[:, None], -torch.inf).amax(1), classes


class BepCascade(Method):
    """Per level (1 + max_k −B_k(t) · u_k)₊, where B(t) is the level's class t in binary, as ±1.

    A level answers with the node that the signs of its scores spell, if every |u_k| is above τ.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.cascade = CascadeTemplate(tree, loss=_bep_hinge, predictor=_spell, thresholds=0.5)
        self._widths = [(size - 1).bit_length() for size in self.cascade.level_sizes]
        self.bits = Affine(in_features, sum(self._widths))
        tables = tables_of(tree)
        codes = [_code(tables.classes_at(j, tables.labels), width) for j, width in enumerate(self._widths, 1)]
        self._codes = Constant(torch.cat(codes, 1).float())

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Point each bit's weight vector from the mean of its negative rows to that of its positive ones."""
        sums, counts, length = self.bits.center_on(features, target, self.tree)
        codes = self._codes.on(sums.device)
        balance = counts.float() @ codes / counts.sum()
        directions = F.normalize((codes - balance).T @ sums, dim=1)
        self.bits.weight.copy_(directions * _START / length)
        self.bits.bias.copy_(balance)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.cascade.loss(self._scores(features), target)

    def predict(self, features: Tensor) -> Tensor:
        return self.cascade(self._scores(features))

    def label_logits(self, features: Tensor) -> Tensor:
        return F.linear(self.bits(features), self._codes.on(features.device)).float()

    def tune(self, batches: Batches) -> None:
        self.cascade.tune_batches((self._scores(features), target) for features, target in batches)

    def _scores(self, features: Tensor) -> list[Tensor]:
        return list(self.bits(features).split(self._widths, 1))


def _code(classes: Tensor, width: int) -> Tensor:
    return (classes[:, None] >> torch.arange(width, device=classes.device) & 1) * 2 - 1


def _bep_hinge(u: Tensor, classes: Tensor) -> Tensor:
    return (1 - (_code(classes, u.shape[1]) * u).amin(1)).relu()


def _spell(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.abs().amin(1), ((u > 0).long() << torch.arange(u.shape[1], device=u.device)).sum(1)


class PlugIn(Method):
    """Answers with the deepest node whose subtree has an estimated probability above ½.

    The estimates need not agree with one another; of several on one level the likeliest wins. Internal
    labels get a regression for "exactly this node" as well, which only `label_logits` reads.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        labels, counted = self._labels(features, target)
        u, positives = self._log_odds(features), tables.target_columns[labels]
        inside = torch.zeros_like(u).scatter_(1, positives, 1.0)
        losses = F.binary_cross_entropy_with_logits(u, inside, reduction="none")
        return reduce_rows((losses * tables.membership.any(1)).sum(1), counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        u, levels = self._log_odds(features)[:, : len(self.tree)], self._tables(features.device).levels
        deepest = torch.where(u > 0, levels, 0).amax(1, keepdim=True)
        return u.masked_fill(levels != deepest, -torch.inf).argmax(1)

    def label_logits(self, features: Tensor) -> Tensor:
        tables = self._tables(features.device)
        return F.logsigmoid(self._log_odds(features).index_select(1, tables.label_columns[tables.labels]))

    def _log_odds(self, features: Tensor) -> Tensor:
        return self.head(features).float() * _TO_LOG_ODDS


class BestLabel(Method):
    """One affine score per label. It never answers with a node that is no label.

    The head's start suits a softmax; a subclass sets `_scale` and `_shift` to fit it to its own margins.
    """

    _path_sums = True
    _scale = 1.0
    _shift = 0.0

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree, kind="coupled", path_sums=self._path_sums)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        labels, counted = self._labels(features, target)
        losses = self._losses(self.label_logits(features), torch.searchsorted(tables.labels, labels))
        return reduce_rows(losses, counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        return self._tables(features.device).labels[self.label_logits(features).argmax(1)]

    def label_logits(self, features: Tensor) -> Tensor:
        return self.head.label_logits(features).float() * self._scale + self._shift

    @abstractmethod
    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        """Each row's loss, from scores `[rows, labels]` and the column of each row's own label."""

    def _distances(self, truth: Tensor) -> Tensor:
        """`[rows, labels]`: the tree distance from each row's label to every label, in O(n) a row."""
        tables = self._tables(truth.device)
        # Walking down from the root, an edge on the way to the truth leads nearer to it and any other away.
        path = tables.ancestors[tables.labels[truth]]
        steps = tables.lengths.float().repeat(len(truth), 1)
        steps = steps.scatter(1, path, -steps.gather(1, path))
        beyond_root = sum_downward_(steps, tables).index_select(1, tables.labels)
        return beyond_root - beyond_root.gather(1, truth[:, None])


def _leads(u: Tensor, truth: Tensor) -> Tensor:
    """u_y′ − u_y: by how much each label's score exceeds that of the row's own."""
    return u - u.gather(1, truth[:, None])


class FlatOva(BestLabel):
    """(1 − u_y)₊ + Σ_{y′≠y} (1 + u_y′)₊ over the labels, each with a weight vector of its own."""

    _path_sums = False
    _scale = 0.4
    _shift = -3.0

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return ova_hinge(u, truth)


class HsvmMargin(BestLabel):
    """The hierarchical SVM of Cai and Hofmann (2004): max_y′ ℓ(y, y′) + u_y′ − u_y.

    A farther label must be beaten by a wider margin. A label's score is a sum along its path.
    """

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return (self._distances(truth) + _leads(u, truth)).max(1).values


class HsvmSlack(BestLabel):
    """max_y′ ℓ(y, y′) · (1 + u_y′ − u_y): the margin is 1, and a farther label within it costs more."""

    _scale = 0.4

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return (self._distances(truth) * (1 + _leads(u, truth))).max(1).values


class Ranking(BestLabel):
    """Σ_y′ ℓ(y, y′) · (1 + u_y′ − u_y)₊: the truth should outrank every label, the far ones above all."""

    _scale = 0.4

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return (self._distances(truth) * (1 + _leads(u, truth)).relu()).sum(1)


class TopDown(Method):
    """A softmax over each node's children, and over stopping at the node if it is a label.

    The loss is the cross-entropy of the choices on the way to the label. A prediction starts at the root
    and takes the best choice at each node, so it always ends at a label and cannot undo an early mistake.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree)
        tables, n = tables_of(tree), len(tree)
        choosers = tables.homes
        if not tree.internal_labels:
            choosers[tree.root] = n  # stopping at the root is then no node's choice
        columns = tables.target_columns
        choices = columns.masked_fill(columns == F.pad(columns[:, :-1], (1, 0), value=-1), tree.num_scores)
        self._choosers = Constant(choosers)  # [columns]: the node at which a column is one of the choices
        self._choices = Constant(choices)  # [n, h]: the columns on the way to a label, then `num_scores`

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        labels, counted = self._labels(features, target)
        return reduce_rows(
            -self._log_p(features).gather(1, self._choices.on(labels.device)[labels]).sum(1), counted, "mean"
        )

    def predict(self, features: Tensor) -> Tensor:
        u, destinations = self.head(features), self._tables(features.device).column_nodes
        nodes = torch.full(u.shape[:1], self.tree.root, device=u.device)
        for _ in range(self.tree.height):
            best, column = u.masked_fill(self._choosers.on(u.device) != nodes[:, None], -torch.inf).max(1)
            nodes = torch.where(best > -torch.inf, destinations[column], nodes)
        return nodes

    def label_logits(self, features: Tensor) -> Tensor:
        log_p, labels = self._log_p(features), self._tables(features.device).labels
        choices = self._choices.on(features.device)[labels]
        total = log_p.index_select(1, choices[:, 0])
        for columns in choices.T[1:]:
            total = total + log_p.index_select(1, columns)
        return total

    def _log_p(self, features: Tensor) -> Tensor:
        """Each choice's log-probability at its node, and then a 0 for the padding."""
        u = self.head(features).float() * _TO_LOGITS
        choosers = self._choosers.on(u.device).expand_as(u)
        per_node = u.new_zeros(u.shape[0], len(self.tree) + 1)
        peaks = per_node.scatter_reduce(1, choosers, u.detach(), "amax", include_self=False)
        u = u - peaks.gather(1, choosers)
        return F.pad(u - per_node.scatter_add(1, choosers, u.exp()).gather(1, choosers).log(), (0, 1))


class AllVsAll(Method):
    """A hinge for each pair of labels on the rows of those two; the label with the most votes wins.

    A vote weighs its classifier's score, up to ±1: a classifier is often very sure about rows of
    a third label, on which it was never trained.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        size = len(tree.labels)
        if size > MAX_LABELS:
            raise ValueError(
                f"all_vs_all trains a classifier for each pair of labels and takes at most {MAX_LABELS} "
                f"labels, but this tree has {size:,}; use flat_ova or another method"
            )
        self._pairs = Constant(torch.triu_indices(size, size, 1, device="cpu"))
        self.duels = Affine(in_features, self._pairs.cpu.shape[1])

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Put each boundary midway between the two labels' means. A label without rows always loses."""
        sums, counts, length = self.duels.center_on(features, target, self.tree)
        first, second = self._pairs.on(sums.device)
        means, seen = sums / counts.clamp_min(1)[:, None], (counts > 0).float()
        weight = F.normalize(means[first] - means[second], dim=1) * _START / length
        weight *= (seen[first] * seen[second])[:, None]
        self.duels.weight.copy_(weight)
        self.duels.bias.copy_(
            seen[first] - seen[second] - (weight * (means[first] + means[second])).sum(1) / 2
        )

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        labels, counted = self._labels(features, target)
        size = len(tables.labels)
        truth = torch.searchsorted(tables.labels, labels)[:, None]
        others = torch.arange(size - 1, device=features.device)
        others = others + (others >= truth)
        first, second = torch.minimum(truth, others), torch.maximum(truth, others)
        pairs = first * (2 * size - first - 1) // 2 + second - first - 1  # the order of `triu_indices`
        margins = self.duels(features).gather(1, pairs) * (others - truth).sign()
        return reduce_rows((1 - margins).relu().sum(1), counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        return self._tables(features.device).labels[self.label_logits(features).argmax(1)]

    def label_logits(self, features: Tensor) -> Tensor:
        votes = self.duels(features).clamp(-1, 1)
        first, second = (labels.expand_as(votes) for labels in self._pairs.on(votes.device))
        totals = votes.new_zeros(votes.shape[0], len(self._tables(features.device).labels))
        return totals.scatter_add(1, first, votes).scatter_add(1, second, -votes)
