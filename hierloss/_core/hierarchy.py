"""The tree of labels."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from hierloss._core import display
from hierloss._core.checks import check_width, checked_nodes
from hierloss._core.graphs.sets import filled, with_ancestors
from hierloss._core.lookup import Lookup
from hierloss._core.nodes import Nodes, checked_order, nodes_from_edges, nodes_from_paths
from hierloss._core.paths import Path, join_path
from hierloss._core.tables import Tables, build_tables, level_starts, path_length


class Hierarchy:
    """An immutable rooted tree of labels. Build one with `from_paths` or `from_edges`.

    Node ids run level by level from the root, 0. Within a level they follow the parent's id, then the
    name (the code, where there are codes), so the order of the input never matters.

    >>> tree = Hierarchy.from_paths(["Animal > Dog", "Animal > Cat", "Plant > Oak"])
    >>> tree.encode(["Animal > Dog", "Oak"])
    tensor([4, 5])
    >>> tree.decode([4, 1, 0])
    ['Animal > Dog', 'Animal', '']
    >>> print(tree)
    6 nodes with the root, 3 leaves, height 2
    (root)
      Animal
        Cat
        Dog
      Plant
        Oak
    """

    def __init__(self, _nodes: Nodes, *, internal_labels: bool = False, _sep: str = ">") -> None:
        if not isinstance(_nodes, Nodes):
            raise TypeError("build a Hierarchy with Hierarchy.from_paths or Hierarchy.from_edges")
        self._nodes, self._internal_labels = _nodes, bool(internal_labels)
        self._lookup = Lookup(_nodes, _sep)
        self._starts = level_starts(_nodes.parents)
        self._tables = build_tables(
            _nodes.parents, _nodes.lengths, self._starts, internal_labels=self._internal_labels
        )
        self._moved_tables: dict[torch.device, Tables] = {}

    @classmethod
    def from_paths(
        cls, paths: Iterable[str | Sequence[str]], *, sep: str = ">", internal_labels: bool = False
    ) -> Self:
        """The tree that holds every path. A node is its path, so names may repeat.

        Args:
            paths: Strings such as `"A > B"`, or tuples of names. The root is the empty path.
            sep: What separates the names in a string.
            internal_labels: Whether any node may be a label, or only the leaves.
        """
        return cls(nodes_from_paths(paths, sep), internal_labels=internal_labels, _sep=sep)

    @classmethod
    def from_edges(cls, edges: Iterable[Sequence[Any]], *, internal_labels: bool = False) -> Self:
        """The tree of these edges. One parentless node is the root; several get a root above them.

        Args:
            edges: `(parent, child)` or `(parent, child, length)`, in any order.
            internal_labels: Whether any node may be a label, or only the leaves.
        """
        return cls(nodes_from_edges(edges), internal_labels=internal_labels)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The tree that `to_dict` described."""
        if missing := [key for key in (*Nodes._fields, "internal_labels") if key not in saved]:
            raise ValueError(f"this is no result of Hierarchy.to_dict: it lacks {missing[0]!r}")
        nodes = checked_order(Nodes(*(copy(saved[field]) for field in Nodes._fields)))
        return cls(nodes, internal_labels=saved["internal_labels"], _sep=saved.get("sep", ">"))

    def to_dict(self) -> dict[str, Any]:
        """The whole tree as plain values, for JSON or a checkpoint."""
        nodes = {field: copy(values) for field, values in self._nodes._asdict().items()}
        return nodes | {"internal_labels": self.internal_labels, "sep": self._lookup.sep}

    def with_internal_labels(self, internal_labels: bool = True) -> "Hierarchy":
        """The same nodes, of which any may be a label or, with `False`, only the leaves."""
        if internal_labels == self.internal_labels:
            return self
        return Hierarchy(self._nodes, internal_labels=internal_labels, _sep=self._lookup.sep)

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def height(self) -> int:
        """The level of the deepest node."""
        return len(self._starts) - 2

    @property
    def internal_labels(self) -> bool:
        """Whether any node may be a label, or only the leaves."""
        return self._internal_labels

    @property
    def num_scores(self) -> int:
        """The width of a tensor of scores in the shared layout."""
        return self._tables.column_nodes.shape[0]

    @property
    def level_starts(self) -> tuple[int, ...]:
        """The first node id of each level from 0 to h, and then the number of nodes."""
        return self._starts

    @property
    def fingerprint(self) -> bytes:
        """A digest of all but the titles and the root's name. It is the same in every release."""
        return self._fingerprint

    @property
    def names(self) -> tuple[str, ...]:
        """Each node's own name; the root's is `""` unless it was given one."""
        return self._names

    @property
    def paths(self) -> tuple[Path, ...]:
        """Each node's names from the top down; the root's path is `()`."""
        return self._paths

    @property
    def codes(self) -> tuple[str, ...] | None:
        """Each node's code, if the taxonomy has codes."""
        return self._codes

    @property
    def parents(self) -> Tensor:
        """`[n]`: each node's parent; the root is its own."""
        return self._tables.parents.clone()

    @property
    def lengths(self) -> Tensor:
        """`[n]`: the length of the edge above each node; 0 for the root."""
        return self._tables.lengths.clone()

    @property
    def ancestors(self) -> Tensor:
        """`[n, h + 1]`: a node's ancestor at each level, and the node itself from its own level on."""
        return self._tables.ancestors.clone()

    @property
    def levels(self) -> Tensor:
        """`[n]`: the number of edges between each node and the root."""
        return self._tables.levels.clone()

    @property
    def labels(self) -> Tensor:
        """The ids of the nodes that can be a target, ascending."""
        return self._tables.labels.clone()

    @property
    def leaves(self) -> Tensor:
        """The ids of the nodes without children, ascending."""
        return (self._tables.parents.bincount(minlength=len(self)) == 0).nonzero()[:, 0]

    def children(self, node: int | str | Sequence[str]) -> Tensor:
        """The ids of the children of a node, which is given by its id or as for `encode`."""
        parent, parents = self._id(node), self._nodes.parents
        return torch.arange(
            bisect_left(parents, parent, 1), bisect_left(parents, parent + 1, 1), device="cpu"
        )

    def encode(self, labels: Iterable[str | Sequence[str]]) -> Tensor:
        """The node id of each label: a path, else a code, else a name that only one node has."""
        if isinstance(labels, str):
            raise TypeError(f"expected a list of labels, got one string; write [{labels!r}]")
        device = "cpu" if torch.get_default_device().type == "meta" else None  # meta ids have no values
        return torch.tensor([self._lookup.find(label) for label in labels], dtype=torch.long, device=device)

    def decode(self, ids: Tensor | Sequence[int]) -> list[str]:
        r"""The path of each node, `""` for the root. A `>` within a name is written `\>`."""
        nodes = torch.as_tensor(ids, device="cpu")
        if nodes.ndim != 1:
            raise ValueError(f"expected one dimension of node ids, got shape {list(nodes.shape)}")
        rows = checked_nodes(nodes, len(self)).tolist() if len(nodes) else []
        written = {node: join_path(self._lookup.path(node)) for node in set(rows)}
        return [written[node] for node in rows]

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        """The length of the path between nodes `a` and `b`, element-wise with broadcasting."""
        a, b = checked_nodes(a, len(self)), checked_nodes(b, len(self))
        tables = tables_of(self, a.device)
        return path_length(tables.ancestors, tables.levels, tables.lengths, a, b)

    def multi_hot(self, ids: Tensor) -> Tensor:
        """Floats `[..., n - 1]` whose column i - 1 is 1 where node i is the given node or above it.

        >>> Hierarchy.from_paths(["a", "b > c"]).multi_hot(torch.tensor([3, 0]))
        tensor([[0., 1., 1.],
                [0., 0., 0.]])
        """
        ids = checked_nodes(ids, len(self))
        hot = torch.zeros(*ids.shape, len(self), device=ids.device)
        return hot.scatter(-1, tables_of(self, ids.device).ancestors[ids], 1.0)[..., 1:].contiguous()

    def encode_sets(self, sets: Iterable[Iterable[str | Sequence[str]]]) -> Tensor:
        """`multi_hot` for a set of labels in each row, as a `LabelGraph` gives it."""
        parents, rows = self._nodes.parents, (self.encode(labels).tolist() for labels in sets)
        return filled([with_ancestors(lambda node: [parents[node]], nodes) for nodes in rows], len(self))

    def split_levels(self, scores: Tensor) -> list[Tensor]:
        """Scores in the shared layout as h tensors `[..., n_j]` over the nodes of level j or less.

        A node that cannot be level j's target scores −∞ there.
        """
        check_width(scores, self.num_scores, "tree.num_scores")
        tables = tables_of(self, scores.device)
        columns = tables.label_columns[: self._starts[-2]]
        exactly = scores[..., columns.clamp_min(0)].masked_fill(columns < 0, -torch.inf)
        return [
            torch.cat([exactly[..., :start], scores[..., start:end]], -1)
            for start, end in zip(self._starts[1:-1], self._starts[2:], strict=True)
        ]

    def plot(self, node: int | str | Sequence[str] = 0, *, depth: int = 2, ax: Any = None) -> Any:
        """Draw a node and `depth` levels below it with matplotlib. Returns the figure and the axes."""
        if depth < 0:
            raise ValueError(f"depth must not be negative, got {depth}")
        return display.plot(self, self._id(node), depth, ax)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hierarchy) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __repr__(self) -> str:
        return f"Hierarchy(nodes={len(self)}, labels={len(self._tables.labels)}, height={self.height})"

    def __str__(self) -> str:
        return f"{display.size_of(self)}\n{display.outline(self, whole=len(self) <= 40)}"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_moved_tables": {}}

    @cached_property
    def _fingerprint(self) -> bytes:
        identity = [self._nodes.parents, self._nodes.keys[1:], self._nodes.lengths, self.internal_labels]
        return hashlib.sha256(json.dumps(identity).encode()).digest()

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self._lookup.names)

    @cached_property
    def _paths(self) -> tuple[Path, ...]:
        paths: list[Path] = [()]
        for parent, name in zip(self._nodes.parents[1:], self._lookup.names[1:], strict=True):
            paths.append((*paths[parent], name))
        return tuple(paths)

    @cached_property
    def _codes(self) -> tuple[str, ...] | None:
        return tuple(self._nodes.keys) if self._nodes.titles else None

    def _id(self, node: int | str | Sequence[str]) -> int:
        if isinstance(node, str | tuple | list):
            return self._lookup.find(node)
        return int(checked_nodes(torch.as_tensor(node, device="cpu"), len(self)))


def tables_of(tree: Hierarchy, device: torch.device | None = None) -> Tables:
    """The tree's own index tensors, which must not be changed; copied to `device` once.

    This is no method of `Hierarchy` because the tables' layout is not public.
    """
    tables, moved = tree._tables, tree._moved_tables  # noqa: SLF001
    if device is None or device.type == "cpu":
        return tables
    if torch.compiler.is_compiling():
        return moved.get(device) or Tables(*(table.to(device) for table in tables))
    if device not in moved:
        with torch.inference_mode(False):
            moved[device] = Tables(*(table.to(device, non_blocking=True) for table in tables))
    return moved[device]
