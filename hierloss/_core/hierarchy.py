"""The tree of labels."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from hierloss._core.checks import check_width, checked_nodes
from hierloss._core.lookup import Lookup
from hierloss._core.nodes import Nodes, nodes_from_edges, nodes_from_paths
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
    def paths(self) -> tuple[Path, ...]:
        """Each node's names from the top down; the root's path is `()`."""
        return self._paths

    @property
    def codes(self) -> tuple[str, ...] | None:
        """Each node's code, if the taxonomy has codes."""
        return self._codes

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

    def encode(self, labels: Iterable[str | Sequence[str]]) -> Tensor:
        """The node id of each label: a path, else a code, else a name that only one node has."""
        if isinstance(labels, str):
            raise TypeError(f"expected a list of labels, got one string; write [{labels!r}]")
        return torch.tensor([self._lookup.find(label) for label in labels], dtype=torch.long)

    def decode(self, ids: Tensor | Sequence[int]) -> list[str]:
        r"""The path of each node, `""` for the root. A `>` within a name is written `\>`."""
        nodes = torch.as_tensor(ids).cpu()
        if nodes.ndim != 1:
            raise ValueError(f"expected one dimension of node ids, got shape {list(nodes.shape)}")
        rows = checked_nodes(nodes, len(self)).tolist() if len(nodes) else []
        written = {node: join_path(self._lookup.path(node)) for node in set(rows)}
        return [written[node] for node in rows]

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        """The length of the path between nodes `a` and `b`, element-wise with broadcasting."""
        a, b = checked_nodes(a, len(self)), checked_nodes(b, len(self))
        tables = self._tables_on(a.device)
        return path_length(tables.ancestors, tables.levels, tables.lengths, a, b)

    def multi_hot(self, ids: Tensor) -> Tensor:
        """Floats `[..., n - 1]` whose column i - 1 is 1 where node i is the given node or above it.

        >>> Hierarchy.from_paths(["a", "b > c"]).multi_hot(torch.tensor([3, 0]))
        tensor([[0., 1., 1.],
                [0., 0., 0.]])
        """
        ids = checked_nodes(ids, len(self))
        hot = torch.zeros(*ids.shape, len(self), device=ids.device)
        return hot.scatter_(-1, self._tables_on(ids.device).ancestors[ids], 1.0)[..., 1:].contiguous()

    def split_levels(self, scores: Tensor) -> list[Tensor]:
        """Scores in the shared layout as h tensors `[..., n_j]` over the nodes of level j or less.

        A node that cannot be level j's target scores −∞ there.
        """
        check_width(scores, self.num_scores, "tree.num_scores")
        tables = self._tables_on(scores.device)
        columns = tables.label_columns[: self._starts[-2]]
        exactly = scores[..., columns.clamp_min(0)].masked_fill(columns < 0, -torch.inf)
        return [
            torch.cat([exactly[..., :start], scores[..., start:end]], -1)
            for start, end in zip(self._starts[1:-1], self._starts[2:], strict=True)
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hierarchy) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __repr__(self) -> str:
        return f"Hierarchy(nodes={len(self)}, labels={len(self._tables.labels)}, height={self.height})"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_moved_tables": {}}

    def _tables_on(self, device: torch.device) -> Tables:
        """The tables on `device`, copied there once."""
        if device.type == "cpu":
            return self._tables
        if torch.compiler.is_compiling():
            return self._moved_tables.get(device) or Tables(*(table.to(device) for table in self._tables))
        if device not in self._moved_tables:
            with torch.inference_mode(False):
                moved = (table.to(device, non_blocking=True) for table in self._tables)
                self._moved_tables[device] = Tables(*moved)
        return self._moved_tables[device]

    def _with_internal_labels(self, internal_labels: bool) -> "Hierarchy":
        if internal_labels == self.internal_labels:
            return self
        return Hierarchy(self._nodes, internal_labels=internal_labels, _sep=self._lookup.sep)

    def _to_dict(self) -> dict[str, Any]:
        """Plain values for JSON and checkpoints; part of the saved format."""
        return self._nodes._asdict() | {"internal_labels": self.internal_labels}

    @classmethod
    def _from_dict(cls, saved: dict[str, Any]) -> Self:
        nodes = Nodes(*(saved[field] for field in Nodes._fields))
        return cls(nodes, internal_labels=saved["internal_labels"])

    @cached_property
    def _fingerprint(self) -> bytes:
        """A digest of all but the titles and the root's name; part of the saved format."""
        identity = [self._nodes.parents, self._nodes.keys[1:], self._nodes.lengths, self.internal_labels]
        return hashlib.sha256(json.dumps(identity).encode()).digest()

    @cached_property
    def _paths(self) -> tuple[Path, ...]:
        paths: list[Path] = [()]
        for parent, name in zip(self._nodes.parents[1:], self._lookup.names[1:], strict=True):
            paths.append((*paths[parent], name))
        return tuple(paths)

    @cached_property
    def _codes(self) -> tuple[str, ...] | None:
        return tuple(self._nodes.keys) if self._nodes.titles else None
