"""A graph of labels, in which a node may have several parents."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any, Self

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, graph_ids
from hierloss._core.nodes import clean_name
from hierloss._core.tables import Parents, filled, highest_children, with_ancestors
from hierloss._core.tensors import as_tensor, checked_nodes, require


class LabelGraph:
    """An immutable graph of labels without cycles. Build one with `from_edges`.

    The root is node 0. Ids run by level, the length of a node's longest way from the root, and then by
    name or code; so a parent's id is below its child's. A set of nodes is a row of `len(graph) - 1`
    columns, without the root, that holds every ancestor of its members.

    Examples:
        >>> graph = LabelGraph.from_edges([("all", "Pet"), ("all", "Bird"), ("Pet", "Hen"), ("Bird", "Hen")])
        >>> graph.encode(["Hen", "Pet"])
        tensor([3, 2])
        >>> graph.encode_sets([["Hen"], ["Pet"]])
        tensor([[1., 1., 1.],
                [0., 1., 0.]])
        >>> graph.decode_sets(torch.tensor([[1, 1, 0]]))
        [['Bird', 'Pet']]
    """

    root = 0

    def __init__(self, _parents: Parents, _keys: Sequence[str], _titles: Sequence[str] | None = None) -> None:
        if not _parents or not isinstance(_parents[0], list):
            raise TypeError("build a LabelGraph with LabelGraph.from_edges")
        self._parents, self._keys, self._titles = _parents, tuple(_keys), tuple(_titles) if _titles else None

    @classmethod
    def from_edges(cls, edges: Iterable[Sequence[str]], *, titles: Mapping[str, str] | None = None) -> Self:
        """The graph of these edges. One parentless node is the root; several get a root above them.

        Args:
            edges: `(parent, child)`, in any order.
            titles: The nodes' names, if the edges give their codes.
        """
        parents: dict[str, set[str]] = {}
        for edge in edges:
            if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 2:
                raise ValueError(f"{edge!r} is not an edge; write (parent, child)")
            parent, child = (clean_name(name, within=edge) for name in edge)
            parents.setdefault(parent, set())
            parents.setdefault(child, set()).add(parent)
        if not parents:
            raise ValueError("a graph needs at least one edge")
        if len(tops := [node for node, above in parents.items() if not above]) > 1:
            parents |= {top: {""} for top in tops} | {"": set()}
        return cls(*numbered(parents, titles))

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "LabelGraph":
        """The graph that `to_dict` described."""
        if "tree" in saved:
            return TreeGraph(Hierarchy.from_dict(saved["tree"]))
        if missing := [key for key in ("all_parents", "keys", "titles") if key not in saved]:
            raise ValueError(f"this is no result of LabelGraph.to_dict: it lacks {missing[0]!r}")
        parents = [list(above) for above in saved["all_parents"]]
        if not all(above and max(above) < node for node, above in enumerate(parents) if node):
            raise ValueError("these nodes are out of order; build a changed graph with LabelGraph.from_edges")
        return LabelGraph(parents, saved["keys"], saved["titles"])

    def to_dict(self) -> dict[str, Any]:
        """The whole graph as plain values, for JSON or a checkpoint."""
        titles = list(self._titles) if self._titles else None
        return {"all_parents": [list(x) for x in self._parents], "keys": list(self._keys), "titles": titles}

    def __len__(self) -> int:
        return len(self._parents)

    @property
    def names(self) -> tuple[str, ...]:
        """Each node's name; the root's is `""` unless it was given one."""
        return self._titles or self._keys

    @property
    def codes(self) -> tuple[str, ...] | None:
        """Each node's code, if the nodes have both codes and names."""
        return self._keys if self._titles else None

    @property
    def edges(self) -> Tensor:
        """`[edges, 2]`: a parent's id and a child's, in the order of the children."""
        return self._edges.clone()

    @property
    def levels(self) -> Tensor:
        """`[n]`: the number of edges on each node's longest way from the root."""
        return torch.tensor(self._levels, device="cpu")

    @property
    def height(self) -> int:
        """The level of the deepest node."""
        return max(self._levels)

    @property
    def lengths(self) -> Tensor:
        """`[n]`: what it costs to miss a node or to add it wrongly: 1, or in a tree the edge above it."""
        return torch.tensor([0.0] + [1.0] * (len(self) - 1), device="cpu")

    @cached_property
    def fingerprint(self) -> bytes:
        """A digest of all but the titles and the root's name. It is the same in every release."""
        return hashlib.sha256(json.dumps([self._parents, self._keys[1:]]).encode()).digest()

    def encode(self, labels: Iterable[str]) -> Tensor:
        """The node id of each label: a code, or a name that only one node has."""
        if isinstance(labels, str):
            raise TypeError(f"expected a list of labels, got one string; write [{labels!r}]")
        device = "cpu" if torch.get_default_device().type == "meta" else None
        return torch.tensor([self._find(label) for label in labels], dtype=torch.long, device=device)

    def decode(self, ids: Tensor | Sequence[int]) -> list[str]:
        """Each node's name, with its code if another node has that name; `""` for the root."""
        nodes = torch.as_tensor(ids, device="cpu")
        return [self._labels[node] for node in checked_nodes(nodes, len(self)).tolist()] if len(nodes) else []

    def encode_sets(self, sets: Iterable[Iterable[str]]) -> Tensor:
        """Floats `[rows, n - 1]` whose column i - 1 is 1 where node i is a row's label or above one."""
        return filled([self.with_ancestors(self.encode(labels).tolist()) for labels in sets], len(self))

    def with_ancestors(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """These ids and those of all nodes above them, ascending and without the root."""
        return with_ancestors(self._parents.__getitem__, nodes)

    def decode_sets(self, sets: Tensor) -> list[list[str]]:
        """The most specific labels of each row: those without a child in its set."""
        if as_tensor(sets).ndim != 2 or sets.shape[1] != len(self) - 1:
            raise ValueError(f"expected shape [rows, {len(self) - 1}], got {list(sets.shape)}")
        members = sets.float().cpu()
        require(
            (members == 0) | (members == 1), members, "is not 0 or 1; GraphDecoder turns scores into sets"
        )
        return [
            self.decode(row.nonzero()[:, 0] + 1) for row in members > highest_children(members, self._edges)
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelGraph) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"LabelGraph(nodes={len(self)}, edges={len(self._edges)}, height={self.height})"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def _find(self, label: str) -> int:
        if not isinstance(label, str):
            raise TypeError(f"a label is a string, got {label!r}; write a code as text")
        if (node := self._ids.get(label.strip())) is not None:
            return node
        if sharing := [x for x, name in zip(self._labels, self.names, strict=True) if name == label.strip()]:
            raise ValueError(f"{label!r} names {len(sharing)} nodes, {sharing[:10]}; give its code")
        near = get_close_matches(label, self._ids)
        raise ValueError(
            f"{label!r} is no code or name in this graph" + f"; the nearest are {near}" * bool(near)
        )

    @cached_property
    def _edges(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(
                [(p, v) for v, above in enumerate(self._parents) for p in above], device="cpu"
            )

    @cached_property
    def _levels(self) -> list[int]:
        levels = [0]
        for above in self._parents[1:]:
            levels.append(1 + max(levels[parent] for parent in above))
        return levels

    @cached_property
    def _labels(self) -> list[str]:
        uses = Counter(self.names[1:])
        pairs = zip(self.names[1:], self._keys[1:], strict=True)
        return ["", *(name if uses[name] == 1 else f"{name} ({key})" for name, key in pairs)]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {text: node for texts in (self._labels, self._keys) for node, text in enumerate(texts) if text}


class TreeGraph(LabelGraph):
    """A `Hierarchy` as a graph, with its own paths and lengths. Its ids are the tree's, with the root first.

    Attributes:
        ids: The id in the graph of each node of `tree`.
    """

    def __init__(self, tree: Hierarchy) -> None:
        self.tree = tree.with_internal_labels(False)
        self.ids = graph_ids(torch.arange(len(tree), device="cpu"), tree)
        self._nodes = self.ids.argsort()
        nodes, above = self._nodes.tolist(), self.ids[tree.parents[self._nodes]].tolist()
        keys, names = ([texts[node] for node in nodes] for texts in (tree.codes or tree.names, tree.names))
        super().__init__([[], *([parent] for parent in above[1:])], keys, names if tree.codes else None)

    @property
    def lengths(self) -> Tensor:
        return self.tree.lengths[self._nodes]

    @cached_property
    def fingerprint(self) -> bytes:
        return self.tree.fingerprint

    @cached_property
    def _levels(self) -> list[int]:
        return self.tree.levels[self._nodes].tolist()

    def encode(self, labels: Iterable[Any]) -> Tensor:
        return graph_ids(self.tree.encode(labels), self.tree)

    def decode(self, ids: Tensor | Sequence[int]) -> list[str]:
        nodes = torch.as_tensor(ids, device="cpu")
        return self.tree.decode(self._nodes[checked_nodes(nodes, len(self))]) if len(nodes) else []

    def to_dict(self) -> dict[str, Any]:
        return {"tree": self.tree.to_dict()}


def with_edges(tree: Hierarchy, edges: Sequence[tuple[str, str]]) -> LabelGraph:
    """The graph of a tree whose codes or names are unique, with more edges between those."""
    keys, above = tree.codes or tree.names, tree.parents.tolist()
    parents = {key: {keys[above[node]]} if node else set() for node, key in enumerate(keys)}
    for parent, child in edges:
        parents[child].add(parent)
    titles = {key: name.removesuffix(f" ({key})") for key, name in zip(keys, tree.names, strict=True)}
    return LabelGraph(*numbered(parents, titles if tree.codes else None))


def as_graph(graph: LabelGraph | Hierarchy) -> LabelGraph:
    if not isinstance(graph, LabelGraph | Hierarchy):
        raise TypeError(f"expected a LabelGraph or a Hierarchy, got a {type(graph).__name__}")
    return graph if isinstance(graph, LabelGraph) else TreeGraph(graph)


def coded_name(tree: Hierarchy | LabelGraph, node: int) -> str:
    """A node as `code – title`; by its path if the tree has no codes."""
    if not tree.codes:
        return tree.decode([node])[0]
    return " – ".join(dict.fromkeys([tree.codes[node], tree.names[node]]))


def numbered(
    parents: Mapping[str, set[str]], titles: Mapping[str, str] | None
) -> tuple[Parents, list[str], list[str] | None]:
    """The arguments of `LabelGraph`, from each node's parents. Just the root has none."""
    levels: dict[str, int] = {}
    try:
        for node in TopologicalSorter(
            {node: sorted(parents[node]) for node in sorted(parents)}
        ).static_order():
            levels[node] = 1 + max((levels[parent] for parent in parents[node]), default=-1)
    except CycleError as error:
        names = list(map(repr, error.args[1]))
        cycle = " → ".join(names if len(names) <= 12 else [*names[:10], "…", names[-1]])
        raise ValueError(f"these nodes form a cycle: {cycle}") from None
    keys = sorted(levels, key=lambda node: (levels[node], node))
    ids = {key: node for node, key in enumerate(keys)}
    named = None if titles is None else [titles.get(key, "").strip() or key for key in keys]
    return [sorted(ids[parent] for parent in parents[key]) for key in keys], keys, named
