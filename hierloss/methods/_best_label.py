"""The methods that score every label and answer with the best."""

from abc import abstractmethod

import torch
from torch import Tensor

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import ova_hinge, reduce_rows
from hierloss._core.sums import sum_downward_
from hierloss.methods._method import Method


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
