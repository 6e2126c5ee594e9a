"""The definitions read literally, with loops and no tensors, and random trees to try them on."""

import math
import random

import torch
from hypothesis import strategies as st

from hierloss import Hierarchy


class Reference:
    """A tree known only by its paths and the length of the edge above each; `classes` are numbered first."""

    def __init__(self, lengths, internal_labels, classes=()):
        self.lengths, self.internal_labels, self.classes = lengths, internal_labels, classes
        by_level = sorted([(), *lengths], key=lambda path: (len(path), path))
        self.paths = [*classes, *(path for path in by_level if path not in classes)]
        self.n, self.height, self.root = len(self.paths), len(by_level[-1]), self.paths.index(())
        self.below_root = [v for v in range(self.n) if v != self.root]
        parents = {path[:-1] for path in lengths}
        self.leaves = [v for v in self.below_root if self.paths[v] not in parents]
        self.labels = list(range(self.n if internal_labels else len(classes))) or self.leaves
        self.internal = [v for v in self.below_root if v in self.labels and v not in self.leaves]
        tree = Hierarchy.from_edges(
            [(path[-2] if len(path) > 1 else "root", path[-1], length) for path, length in lengths.items()]
        )
        self.tree = (tree.with_classes(classes) if classes else tree).with_internal_labels(internal_labels)

    def __repr__(self):
        return f"Reference({self.lengths}, {self.internal_labels}, {self.classes})"

    def level(self, y):
        return len(self.paths[y])

    def ancestor(self, y, j):
        return self.paths.index(self.paths[y][:j])

    def up_to(self, j):
        return [v for v in range(self.n) if self.level(v) <= j]

    def closure(self, y):
        """The nodes on the way to y, without the root."""
        return {self.ancestor(y, j) for j in range(1, self.level(y) + 1)}

    def is_under(self, y, v):
        return v == self.root or v in self.closure(y)

    def distance(self, a, b):
        return sum(self.lengths[self.paths[v]] for v in self.closure(a) ^ self.closure(b))

    def column_sets(self):
        """The labels that each score column stands for."""
        sets = [[y for y in self.labels if self.is_under(y, v)] for v in range(self.n)]
        sets[self.root] = [self.root] if self.internal_labels else []
        return [*sets, *([v] for v in self.internal)]

    def expand(self, row):
        """One row of scores in the shared layout as a list per level."""

        def score(v, j):
            if self.level(v) == j or v in self.leaves:
                return row[v]
            if v not in self.labels:
                return -math.inf
            return row[v] if v == self.root else row[self.n + self.internal.index(v)]

        return [[score(v, j) for v in self.up_to(j)] for j in range(1, self.height + 1)]

    def loss(self, levels, y, weights=None):
        total = 0
        for j, scores in enumerate(levels, 1):
            for v, u in zip(self.up_to(j), scores, strict=True):
                hinge = 1 - u if v == self.ancestor(y, j) else 1 + u
                total = total + (weights[j - 1] if weights else 1) * (hinge if hinge > 0 else 0)
        return total

    def decode(self, levels, thresholds):
        for j, (scores, threshold) in reversed(list(enumerate(zip(levels, thresholds, strict=True), 1))):
            if max(scores) > threshold:
                return self.up_to(j)[scores.index(max(scores))]
        return self.root

    def thresholds(self):
        found = []
        for j in range(1, self.height + 1):
            alpha = max(self.distance(a, b) for a in self.up_to(j) for b in self.up_to(j))
            beta = max(length for path, length in self.lengths.items() if len(path) == j)
            found.append((alpha - beta) / (alpha + beta))
        return found

    def best_answer(self, p):
        """The node of least expected distance, for one probability per label."""
        return min(
            range(self.n),
            key=lambda v: sum(q * self.distance(v, y) for y, q in zip(self.labels, p, strict=True)),
        )

    def targets(self, rows, seed=0):
        return torch.tensor(random.Random(seed).choices(self.labels, k=rows), dtype=torch.long)


def reference_tree(parents, lengths, internal_labels, class_seed=None):
    """With a `class_seed`, the leaves and some inner nodes are classes, in a random order."""
    paths = [()]
    for node, parent in enumerate(parents):
        paths.append((*paths[parent], f"n{node * 7 % 23}"))
    classes = []
    if class_seed is not None:
        rng = random.Random(class_seed)
        classes = [path for v, path in enumerate(paths) if v and (v not in parents or rng.random() < 0.25)]
        rng.shuffle(classes)
    return Reference(dict(zip(paths[1:], lengths, strict=True)), internal_labels, classes)


def random_tree(seed, size=8, internal_labels=False):
    rng = random.Random(seed)
    parents = [rng.randint(0, node) for node in range(size)]
    return reference_tree(parents, rng.choices([0.5, 1.0, 3.0], k=size), internal_labels)


@st.composite
def trees(draw, max_nodes=9):
    """A `Reference`: uneven, with edge lengths, with or without internal labels and classes."""
    size = draw(st.integers(1, max_nodes))
    parents = [draw(st.integers(0, node)) for node in range(size)]
    lengths = [draw(st.sampled_from([1.0, 0.5, 2.0, 3.0])) for _ in range(size)]
    return reference_tree(parents, lengths, draw(st.booleans()), draw(st.none() | st.integers(0, 99)))


seeds = st.integers(0, 2**16)


def grid_scores(seed, *shape):
    """Scores in steps of ¼, so that ties and the hinges' corners come up often."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)) / 4
