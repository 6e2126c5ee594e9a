"""Other libraries' classifiers of features, behind one interface for the quality benchmark.

The grids suit features as hierloss's own methods get them, with a root-mean-square length of 6.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from hiclass import LocalClassifierPerParentNode
from hierarchicalsoftmax import HierarchicalSoftmaxLinear, HierarchicalSoftmaxLoss, SoftmaxNode
from hierarchicalsoftmax.inference import greedy_lineage_probabilities
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import get_linear_schedule_with_warmup

from hierloss import Hierarchy


class Rows(NamedTuple):
    features: Tensor | None  # None for a rival that reads the texts itself
    texts: list[str] | None
    target: Tensor


Predictor = Callable[[Rows], Tensor]  # a node for each row, or a logit for each of `tree.labels`


class Rival(NamedTuple):
    fit: Callable[[Hierarchy, Rows, Rows, Any, int], Predictor]  # (tree, train, val, setting, seed)
    grid: tuple[float, ...]  # its most important hyperparameter, the best guess first
    needs_text: bool = False
    seeded: bool = False


def _routes(tree: Hierarchy, target: Tensor) -> dict[int, tuple[int, ...]]:
    """The nodes on the way to each label in `target`.

    Neither HiClass nor hierarchicalsoftmax can learn to stop at an internal node, so such a label ends in
    an extra leaf that has the node's own id.
    """
    ancestors, levels = tree.ancestors.tolist(), tree.levels.tolist()
    internal = {node for row, level in zip(ancestors, levels, strict=True) for node in row[:level]}
    return {y: (*ancestors[y][1 : levels[y] + 1], *[y] * (y in internal)) for y in target.unique().tolist()}


class _QuickHiClass(LocalClassifierPerParentNode):
    """The same classifiers on the same rows, found without searching a gigabyte of path strings per node."""

    def _disambiguate(self, y: np.ndarray) -> np.ndarray:
        self.separator_ = "/"
        return np.char.add([self.separator_ * level for level in range(y.shape[1])], y)

    def _get_successors(self, node: str, calibration: bool = False) -> tuple[np.ndarray, np.ndarray, None]:
        children = self.y_[:, 0 if node == self.root_ else node.count(self.separator_) + 1]
        rows = np.isin(children, list(self.hierarchy_.successors(node)))
        return self.X_[rows], children[rows], None


def _hiclass(tree: Hierarchy, train: Rows, val: Rows, c: float, seed: int) -> Predictor:
    return hiclass_along(_routes(tree, train.target), train, c)


def hiclass_along(routes: dict[int, tuple[int, ...]], train: Rows, c: float) -> Predictor:
    """HiClass, where `routes` has the nodes on the way to each label."""
    depth = max(map(len, routes.values()))
    names = {y: [*map(str, route), *[""] * (depth - len(route))] for y, route in routes.items()}
    model = _QuickHiClass(LogisticRegression(C=c, max_iter=1000))
    model.fit(train.features.numpy(), np.array([names[y] for y in train.target.tolist()]))

    def predict(rows: Rows) -> Tensor:
        paths = model.predict(rows.features.numpy()).reshape(-1, depth)
        return torch.tensor([max(int(node) for node in path if node) for path in paths])

    return predict


def _hierarchical_softmax(tree: Hierarchy, train: Rows, val: Rows, lr: float, seed: int) -> Predictor:
    torch.manual_seed(seed)
    routes, root = _routes(tree, train.target), SoftmaxNode(0)
    nodes: dict[tuple[int, ...], SoftmaxNode] = {(): root}
    for way in sorted({route[:j] for route in routes.values() for j in range(1, len(route) + 1)}):
        nodes[way] = SoftmaxNode(way[-1], parent=nodes[way[:-1]])
    root.set_indexes()
    target = root.get_node_ids_tensor([nodes[routes[y]] for y in train.target.tolist()])
    layer = HierarchicalSoftmaxLinear(in_features=train.features.shape[1], root=root)
    center, loss = train.features.mean(0), _vectorised_loss(root)

    def logits(features: Tensor) -> Tensor:
        return layer(features - center).result

    epochs = max(10, math.ceil(100_000 / len(target)))
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(target)).split(256)]
    optimizer = torch.optim.AdamW(layer.parameters(), lr=lr, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        loss(logits(train.features[batch]), target[batch]).backward()
        optimizer.step()
        schedule.step()
    layer.requires_grad_(False)
    sample = logits(train.features[batches[0]]), target[batches[0]]
    torch.testing.assert_close(loss(*sample), HierarchicalSoftmaxLoss(root)(*sample), rtol=1e-4, atol=1e-5)

    def answers(lineages: list[list[tuple[SoftmaxNode, float]]], threshold: float) -> Tensor:
        return torch.tensor([max((v.name for v, p in way if p >= threshold), default=0) for way in lineages])

    seen = greedy_lineage_probabilities(logits(val.features), root)
    threshold = min(
        np.arange(20) / 20, key=lambda t: tree.distance(answers(seen, t), val.target).sum().item()
    )
    return lambda rows: answers(greedy_lineage_probabilities(logits(rows.features), root), threshold)


def _vectorised_loss(root: SoftmaxNode) -> Callable[[Tensor, Tensor], Tensor]:
    """`HierarchicalSoftmaxLoss(root)` without its Python loop over the rows."""
    groups = torch.tensor([node.parent.softmax_start_index for node in root.node_list_softmax])
    columns = [[v.index_in_softmax_layer for v in node.path] for node in root.node_list]
    chosen = [torch.tensor([i for i in path if i is not None], dtype=torch.long) for path in columns]
    paths = pad_sequence(chosen, batch_first=True, padding_value=-1)

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        zeros, group, path = torch.zeros_like(logits), groups.expand_as(logits), paths[target]
        peaks = zeros.scatter_reduce(1, group, logits.detach(), "amax", include_self=False)
        shifted = logits - peaks.gather(1, group)
        totals = zeros.scatter_add(1, group, shifted.exp()).gather(1, groups[path])
        return ((totals.log() - shifted.gather(1, path.clamp_min(0))) * (path >= 0)).sum(1).mean()

    return loss


def _fitted(model: Any, train: Rows) -> Predictor:
    model.fit(train.features.numpy(), train.target.numpy())
    return lambda rows: torch.from_numpy(model.predict(rows.features.numpy()))


def _nearest_neighbours(tree: Hierarchy, train: Rows, val: Rows, k: int, seed: int) -> Predictor:
    return _fitted(KNeighborsClassifier(k, weights="distance"), train)


def _decision_tree(tree: Hierarchy, train: Rows, val: Rows, min_rows_in_leaf: int, seed: int) -> Predictor:
    # A split costs rows × features × labels, so it looks at 32 principal components, and on large
    # problems at a random share of those.
    share = min(1.0, 1e7 / (len(train.target) * len(train.target.unique())))
    model = DecisionTreeClassifier(
        criterion="entropy", max_features=share, min_samples_leaf=min_rows_in_leaf, random_state=seed
    )
    components = PCA(min(32, *train.features.shape), random_state=seed)
    return _fitted(make_pipeline(components, model), train)


RIVALS: dict[str, Rival] = {
    "hiclass": Rival(_hiclass, (0.3, 0.1, 1.0)),
    "hierarchicalsoftmax": Rival(_hierarchical_softmax, (1e-2, 3e-3, 3e-2), seeded=True),
    "nearest_neighbours": Rival(_nearest_neighbours, (10, 4, 25)),
    "decision_tree": Rival(_decision_tree, (1, 3, 10), seeded=True),
}
