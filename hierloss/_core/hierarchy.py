"""The tree of labels, and how it is shown: as an outline, and as a picture."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hierloss._core.nodes import (
    Lookup,
    Nodes,
    Path,
    checked_order,
    join_path,
    nodes_from_edges,
    nodes_from_paths,
    places_in,
    renumbered,
)
from hierloss._core.tables import Tables, build_tables, filled, path_length, take_columns, with_ancestors
from hierloss._core.tensors import check_width, checked_nodes

Names = Iterable[str | Sequence[str]]  # of nodes, each a string or a tuple
_LISTED = (10, 3)  # the children in an outline, at the first and at the second level
_DRAWN = 20  # the most children of one node in a picture


class Origin(NamedTuple):
    """The list that a tree was built from, as ids in the canonical order: by level, with the root as 0."""

    classes: list[int] | None  # from `from_classes` or `with_classes`
    listed: list[int] | None  # from `from_paths`, if it names no node twice
    num_listed_labels: int  # the length of `listed` if it holds only labels, and so may be of classes; else 0
    is_shuffled: bool  # whether those are in another order than their ids


class Hierarchy:
    """An immutable rooted tree of labels. Build one with `from_classes`, `from_paths` or `from_edges`.

    With `from_classes`, class i is node i, and the root and the other broader nodes follow. In other trees
    the ids run level by level from the root, 0. Within a level they follow the parent's id, then the name
    (the code, where there are codes), so the order of the input does not matter.

    Examples:
        >>> tree = Hierarchy.from_classes(["Plant > Oak", "Animal > Dog", "Animal > Cat"])
        >>> tree.encode(["Animal > Dog", "Oak"])
        tensor([1, 0])
        >>> tree.decode([1, 4, tree.root])
        ['Animal > Dog', 'Animal', '']
        >>> print(tree)
        6 nodes with the root, 3 leaves, height 2
        (root)
          Animal
            Dog
            Cat
          Plant
            Oak
    """

    def __init__(
        self,
        _nodes: Nodes,
        *,
        internal_labels: bool = False,
        _sep: str = ">",
        _classes: list[int] | None = None,
        _listed: list[int] | None = None,
    ) -> None:
        if not isinstance(_nodes, Nodes):
            raise TypeError("build a Hierarchy with Hierarchy.from_classes, from_paths or from_edges")
        self._canonical, self._internal_labels = _nodes, bool(internal_labels)
        self._nodes = _nodes if _classes is None else _with_classes_first(_nodes, _classes)
        root = len(_classes or ())
        self._lookup = Lookup(self._nodes, root, _sep)
        inner_labels = range(len(_nodes.parents) if internal_labels else root)
        self._tables = build_tables(self._nodes.parents, self._nodes.lengths, root, inner_labels)
        self._moved_tables: dict[torch.device, Tables] = {}
        self._origin = _origin(_classes, _listed, self._tables.labels.tolist())

    @classmethod
    def from_classes(cls, classes: Names, *, sep: str = ">") -> Self:
        """The tree of a model's classes, in which class i is node i. A class may lie above another.

        Args:
            classes: Each class's path, in the order of their indices: `"A > B"`, or a tuple of names.
            sep: What separates the names in a string.
        """
        nodes, ends = nodes_from_paths(_in_order(classes), sep)
        return cls(nodes, _sep=sep, _classes=ends)

    @classmethod
    def from_paths(cls, paths: Names, *, sep: str = ">", internal_labels: bool = False) -> Self:
        """The tree that holds every path, with ids of its own. A node is its path, so names may repeat.

        Args:
            paths: Strings such as `"A > B"`, or tuples of names. The root is the empty path.
            sep: What separates the names in a string.
            internal_labels: Whether any node may be a label, or only the leaves.
        """
        nodes, ends = nodes_from_paths(paths, sep)
        may_be_classes = not isinstance(paths, set | frozenset) and len(set(ends)) == len(ends)
        return cls(nodes, internal_labels=internal_labels, _sep=sep, _listed=ends if may_be_classes else None)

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
        options = {"_sep": saved.get("sep", ">"), "_classes": copy(saved.get("classes"))}
        return cls(nodes, internal_labels=saved["internal_labels"], **options)

    def to_dict(self) -> dict[str, Any]:
        """The whole tree as plain values, for JSON or a checkpoint."""
        saved = {field: copy(values) for field, values in self._canonical._asdict().items()}
        if self._origin.classes is not None:
            saved["classes"] = copy(self._origin.classes)
        return saved | {"internal_labels": self.internal_labels, "sep": self._lookup.sep}

    def with_classes(self, classes: Names) -> "Hierarchy":
        """The part of this tree that holds these classes, in which class i is node i.

        Args:
            classes: Each class's path, code or name, in the order of their indices.

        Examples:
            >>> whole = Hierarchy.from_edges([("all", "Pet"), ("Pet", "Dog"), ("Pet", "Cat"), ("all", "Oak")])
            >>> whole.with_classes(["Oak", "Dog"]).decode(range(4))
            ['Oak', 'Pet > Dog', '', 'Pet']
        """
        if isinstance(classes, str):
            raise TypeError(f"expected a list of classes, got one string; write [{classes!r}]")
        canonical = Lookup(self._canonical, 0, self._lookup.sep)
        ends = [canonical.find(name) for name in _in_order(classes)]
        kept = [0, *with_ancestors(lambda node: [self._canonical.parents[node]], ends)]
        new_ids = places_in(kept)
        nodes = renumbered(self._canonical, kept)
        return Hierarchy(nodes, _sep=self._lookup.sep, _classes=[new_ids[node] for node in ends])

    def with_internal_labels(self, internal_labels: bool = True) -> "Hierarchy":
        """The same nodes and ids. Any node may be a label or, with `False`, only the leaves and classes."""
        if internal_labels == self.internal_labels:
            return self
        return Hierarchy(
            self._canonical,
            internal_labels=internal_labels,
            _sep=self._lookup.sep,
            _classes=self._origin.classes,
            _listed=self._origin.listed,
        )

    def __len__(self) -> int:
        return self._tables.starts[-1]

    @property
    def root(self) -> int:
        """The root's id, which as an answer means "no answer": the number of classes, or else 0."""
        return self._tables.root

    @property
    def height(self) -> int:
        """The level of the deepest node."""
        return len(self._tables.starts) - 2

    @property
    def internal_labels(self) -> bool:
        """Whether any node may be a label, or only the leaves and classes."""
        return self._internal_labels

    @property
    def num_scores(self) -> int:
        """The width of a tensor of scores in the shared layout."""
        return self._tables.column_nodes.shape[0]

    @property
    def level_starts(self) -> tuple[int, ...]:
        """The number of nodes above each level from 0 to h + 1; where the root is 0, the level's first id."""
        return self._tables.starts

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
        return (~self._tables.is_inner).nonzero()[:, 0]

    def children(self, node: int | str | Sequence[str]) -> Tensor:
        """The ids of the children of a node, which is given by its id or as for `encode`."""
        parent = self._id(node)
        nodes = (self._tables.parents == parent).nonzero()[:, 0]
        return nodes[nodes != parent]

    def encode(self, labels: Names) -> Tensor:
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
        """Floats `[..., n - 1]`: for each node but the root, 1 if it is the given node or above it.

        Examples:
            >>> Hierarchy.from_paths(["a", "b > c"]).multi_hot(torch.tensor([3, 0]))
            tensor([[0., 1., 1.],
                    [0., 0., 0.]])
        """
        ids = checked_nodes(ids, len(self))
        hot = torch.zeros(*ids.shape, len(self), device=ids.device)
        hot = hot.scatter(-1, tables_of(self, ids.device).ancestors[ids], 1.0)
        return torch.cat([hot[..., : self.root], hot[..., self.root + 1 :]], -1)

    def encode_sets(self, sets: Iterable[Names]) -> Tensor:
        """`multi_hot` for a set of labels in each row, as a `LabelGraph` gives it."""
        above = (self._tables.ancestors[self.encode(labels).cpu()].unique() for labels in sets)
        return filled([graph_ids(nodes[nodes != self.root], self).tolist() for nodes in above], len(self))

    def split_levels(self, scores: Tensor) -> list[Tensor]:
        """Scores in the shared layout as h tensors `[..., n_j]` over the nodes of level j or less, by id.

        A node that cannot be level j's target scores −∞ there.
        """
        check_width(scores, self.num_scores, "tree.num_scores")
        tables, levels = tables_of(self, scores.device), []
        for j in range(1, self.height + 1):
            nodes = tables.down_to(j)
            columns = torch.where(tables.levels[nodes] == j, nodes, tables.label_columns[nodes])
            levels.append(take_columns(scores, columns.clamp_min(0)).masked_fill(columns < 0, -torch.inf))
        return levels

    def plot(self, node: int | str | Sequence[str] = (), *, depth: int = 2, ax: Any = None) -> Any:
        """Draw a node, by default the root, and `depth` levels below it. Returns the figure and the axes."""
        if depth < 0:
            raise ValueError(f"depth must not be negative, got {depth}")
        return _plot(self, self._id(node), depth, ax)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hierarchy) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __repr__(self) -> str:
        return f"Hierarchy(nodes={len(self)}, labels={len(self._tables.labels)}, height={self.height})"

    def __str__(self) -> str:
        return f"{size_of(self)}\n{outline(self, whole=len(self) <= 40)}"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_moved_tables": {}}

    @cached_property
    def _fingerprint(self) -> bytes:
        nodes, classes = self._canonical, self._origin.classes
        identity: list[object] = [nodes.parents, nodes.keys[1:], nodes.lengths, self.internal_labels]
        if classes is not None:
            identity.append(classes)
        return hashlib.sha256(json.dumps(identity).encode()).digest()

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self._lookup.names)

    @cached_property
    def _paths(self) -> tuple[Path, ...]:
        paths: list[Path] = [()] * len(self)
        for node in self._tables.by_level[1:].tolist():
            paths[node] = (*paths[self._nodes.parents[node]], self._lookup.names[node])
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
        return moved.get(device) or tables.to(device)
    if device not in moved:
        with torch.inference_mode(False):
            moved[device] = tables.to(device)
    return moved[device]


def origin_of(tree: Hierarchy) -> Origin:
    return tree._origin  # noqa: SLF001


def full_labels(tree: Hierarchy) -> Tensor:
    """The leaves and the classes: the nodes that are labels in any case, and never partial ones."""
    return (~tables_of(tree).is_broader).nonzero()[:, 0]


def graph_ids(nodes: Tensor, tree: Hierarchy) -> Tensor:
    """The ids that nodes have in the tree as a `LabelGraph`, where the root comes first."""
    return torch.where(nodes == tree.root, 0, nodes + (nodes < tree.root))


def _in_order(classes: Names) -> Names:
    if hasattr(classes, "columns"):
        raise TypeError("a table is not a list of classes; give one of its columns, with each class once")
    if isinstance(classes, Mapping | set | frozenset):
        raise TypeError(
            f"a {type(classes).__name__} does not say which class has which index; "
            "give a list whose entry i is class i"
        )
    return classes


def _with_classes_first(nodes: Nodes, classes: list[int]) -> Nodes:
    """The canonical `nodes`, numbered so that class i is node i."""
    uses, path = Counter(classes), Lookup(nodes, 0, ">").path
    if not classes:
        raise ValueError("a tree needs at least one class")
    if 0 in uses:
        raise ValueError(
            f"class {classes.index(0)} is the root, which means no answer; give it a name below it"
        )
    if len(uses) < len(classes):
        node = uses.most_common(1)[0][0]
        first, second, *_ = (index for index, other in enumerate(classes) if other == node)
        raise ValueError(
            f"classes {first} and {second} are both {join_path(path(node))!r}; list each class once"
        )
    ids = set(range(len(nodes.parents)))
    if not ids - set(nodes.parents) <= uses.keys() <= ids:
        raise ValueError("these classes are not this tree's; build it again with Hierarchy.from_classes")
    return renumbered(nodes, [*classes, *sorted(ids - uses.keys())])


def _origin(classes: list[int] | None, listed: list[int] | None, labels: list[int]) -> Origin:
    if listed is None or not set(listed) <= set(labels):
        return Origin(classes, listed, 0, is_shuffled=False)
    return Origin(classes, listed, len(listed), is_shuffled=listed != sorted(listed))


def size_of(tree: Hierarchy) -> str:
    """The numbers of nodes, leaves and levels, in a line."""
    weighted = bool((tree.lengths[tree.levels > 0] != 1).any())
    extras = ", with codes" * bool(tree.codes) + ", with edge lengths" * weighted
    return f"{len(tree):,} nodes with the root, {len(tree.leaves):,} leaves, height {tree.height}{extras}"


def outline(tree: Hierarchy, *, whole: bool = False, listed: Sequence[int] = _LISTED) -> str:
    """The tree's first branches, or all of them, with each level indented."""
    limits = [len(tree)] * tree.height if whole else listed

    def branches(node: int, level: int) -> list[str]:
        below, indent = tree.children(node).tolist() if level < len(limits) else [], "  " * (level + 1)
        shown, lines = below and below[: limits[level]], []
        for child in shown:
            lines += [indent + _caption(tree, child, 100), *branches(child, level + 1)]
        return lines + [f"{indent}… and {len(below) - len(shown):,} more"] * (len(below) > len(shown))

    return "\n".join([f"{_caption(tree, tree.root, 100)} (root)".strip(), *branches(tree.root, 0)])


def _plot(tree: Hierarchy, top: int, depth: int, ax: Any) -> Any:
    """Draw `top` on the left, and each of `depth` levels below it in a column to the right."""
    from matplotlib import pyplot as plt

    captions: list[tuple[int, float, str]] = []  # column, row and text
    edges: list[tuple[int, float, float]] = []  # the parent's column and row, and the child's row
    rows = 0

    def place(text: str, children: list[int], column: int) -> float:
        """A childless node takes the next free row, and any other lies midway between its children."""
        nonlocal rows
        below = [place_node(child, column + 1) for child in children[:_DRAWN]]
        if len(children) > _DRAWN:
            below.append(place(f"… and {len(children) - _DRAWN:,} more", [], column + 1))
        row = (below[0] + below[-1]) / 2 if below else (rows := rows + 1)
        captions.append((column, row, text))
        edges.extend((column, row, child) for child in below)
        return row

    def place_node(node: int, column: int) -> float:
        children, text = tree.children(node).tolist(), _caption(tree, node, 36) or "(root)"
        if children and column == depth:
            return place(f"{text} (+{len(children):,})", [], column)
        return place(text, children, column)

    place_node(top, 0)
    columns = 1 + max(column for column, _, _ in captions)
    if ax is None:
        _, ax = plt.subplots(figsize=(3.4 * columns, 0.5 + 0.24 * rows), layout="constrained")
    for column, parent, child in edges:
        x = [column, column + 0.92, column + 0.92, column + 1]
        ax.plot(x, [parent, parent, child, child], color="#93a1b0", linewidth=0.8)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 2}
    for column, row, text in captions:
        ax.text(column, row, text, va="center", fontsize=8, bbox=box, parse_math=False)
    ax.set(xlim=(-0.02, columns), ylim=(rows + 0.7, 0.3))
    ax.axis("off")
    return ax.figure, ax


def _caption(tree: Hierarchy, node: int, width: int) -> str:
    name = tree.names[node]
    code = f" [{tree.codes[node]}]" if tree.codes and tree.codes[node] != name else ""
    name = " ".join(name.split())
    caption = (name if len(name) <= width else name[: width - 1] + "…") + code
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], caption)
