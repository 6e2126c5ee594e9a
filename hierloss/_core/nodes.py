"""A tree's nodes in plain Python: paths as text, the checked list of nodes, and the lookup of a label.

In a path, a name that holds the separator is written with a backslash before it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

Path = tuple[str, ...]


def clean_name(name: object, *, within: object) -> str:
    """A node's name without its padding; `within` is the path or edge to quote if it is no name."""
    if isinstance(name, str):
        if stripped := name.strip():
            return stripped
        raise ValueError(f"{within!r} holds an empty name; every node needs one")
    if isinstance(name, Integral) and not isinstance(name, bool):
        return str(name)
    raise TypeError(f"{within!r} holds {name!r}, which is not a name; names are strings")


def split_path(text: str, sep: str = ">") -> Path:
    r"""The names in a written path, empty ones included.

    >>> split_path(r"Age > \> 65")
    ('Age', '> 65')
    """
    if "\\" not in text:
        return tuple(map(str.strip, text.split(sep)))
    names = re.split(rf"(?<!\\){re.escape(sep)}", text)
    return tuple(name.replace("\\" + sep, sep).strip() for name in names)


def join_path(names: Iterable[str]) -> str:
    """The inverse of `split_path`."""
    return " > ".join(name.replace(">", r"\>") for name in names)


def parse_path(path: str | Sequence[str], sep: str = ">") -> Path:
    """The checked names of a path given as a string or a tuple. A blank string is the root."""
    if isinstance(path, str):
        names: Sequence[str] = split_path(path, sep) if path.strip() else ()
    elif isinstance(path, tuple | list):
        names = path
    else:
        raise TypeError(f"{path!r} is not a path; write 'A > B' or ('A', 'B')")
    return tuple(clean_name(name, within=path) for name in names)


class Nodes(NamedTuple):
    """A tree as parallel lists. The root is its own parent, and its key is `""` unless it has a name."""

    parents: list[int]
    keys: list[str]  # what tells siblings apart: the code where there are codes, else the name
    lengths: list[float]
    titles: list[str] | None = None


def nodes_from_paths(paths: Iterable[str | Sequence[str]], sep: str) -> tuple[Nodes, list[int]]:
    """One node for each distinct prefix of a path, and the node at which each path ends."""
    if isinstance(paths, str):
        raise TypeError(f"expected a list of paths, got the one string {paths!r}")
    if not sep:
        raise ValueError("sep must not be empty")
    ids: dict[tuple[int, str], int] = {}
    ends = []
    for path in paths:
        node = 0
        for name in parse_path(path, sep):
            node = ids.setdefault((node, name), len(ids) + 1)
        ends.append(node)
    parents, keys = [0, *(parent for parent, _ in ids)], ["", *(name for _, name in ids)]
    nodes = Nodes(parents, keys, [0.0] + [1.0] * len(ids))
    order = _level_order(nodes)
    new_ids = places_in(order)
    return renumbered(nodes, order), [new_ids[node] for node in ends]


def nodes_from_edges(edges: Iterable[Sequence[Any]]) -> Nodes:
    """One node for each name. Several parentless nodes get a root above them."""
    parents: dict[str, str | None] = {}
    lengths: dict[str, float] = {}
    for edge in edges:
        if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) not in (2, 3):
            raise ValueError(f"{edge!r} is not an edge; write (parent, child) or (parent, child, length)")
        parent, child = clean_name(edge[0], within=edge), clean_name(edge[1], within=edge)
        length = _checked_length(edge[2], parent, child) if len(edge) == 3 else 1.0
        if parents.setdefault(child, parent) != parent:
            raise ValueError(f"{child!r} has two parents, {parents[child]!r} and {parent!r}; keep one")
        if lengths.setdefault(child, length) != length:
            raise ValueError(
                f"the edge {parent!r} → {child!r} has two lengths, {lengths[child]} and {length}"
            )
    tops = {parent for parent in parents.values() if parent is not None and parent not in parents}
    if len(tops) == 1:
        return nodes_from_parents(parents, root=tops.pop(), lengths=lengths)
    return nodes_from_parents(parents | dict.fromkeys(tops), lengths=lengths)


def nodes_from_parents(
    parents: Mapping[str, str | None],
    *,
    root: str = "",
    lengths: Mapping[str, float] | None = None,
    titles: Mapping[str, str] | None = None,
) -> Nodes:
    """One node for each key of `parents`, below `root`. A parent of `None` is the root too.

    With `titles` the keys are codes, and a node without a title is shown as its code.
    """
    keys = [root, *parents]
    ids: dict[str | None, int] = {None: 0} | {key: node for node, key in enumerate(keys)}
    for child, parent in parents.items():
        if parent not in ids:
            raise ValueError(f"the parent of {child!r}, {parent!r}, is not in the tree")
    given = lengths or {}
    nodes = Nodes(
        [0, *(ids[parent] for parent in parents.values())],
        keys,
        [0.0, *(_checked_length(given.get(key, 1.0), parent, key) for key, parent in parents.items())],
        None if titles is None else [titles.get(key, "").strip() or key for key in keys],
    )
    return in_level_order(nodes)


def in_level_order(nodes: Nodes) -> Nodes:
    """`nodes` in the canonical order, with titles that tell siblings apart."""
    nodes = renumbered(nodes, _level_order(nodes))
    return nodes._replace(titles=nodes.titles and _distinct(nodes.titles, nodes.keys, nodes.parents))


def renumbered(nodes: Nodes, order: Sequence[int]) -> Nodes:
    """The tree whose node i is `order[i]`. Nodes may be left out, but not the parent of one that stays."""
    new_ids = places_in(order)
    return Nodes(
        [new_ids[nodes.parents[node]] for node in order],
        [nodes.keys[node] for node in order],
        [nodes.lengths[node] for node in order],
        nodes.titles and [nodes.titles[node] for node in order],
    )


def places_in(order: Sequence[int]) -> dict[int, int]:
    return dict(zip(order, range(len(order)), strict=True))


def checked_order(nodes: Nodes) -> Nodes:
    """`nodes`, refused unless they are a tree in the canonical order."""
    size = len(nodes.parents)
    if size < 2 or any(values is not None and len(values) != size for values in nodes):
        raise ValueError("a tree needs a parent, a key and a length for each of two nodes or more")
    places = [(-1, ""), *zip(nodes.parents[1:], nodes.keys[1:], strict=True)]
    for node in range(1, size):
        if not (0 <= nodes.parents[node] < node and places[node - 1] < places[node]):
            raise ValueError(
                f"node {node}, {nodes.keys[node]!r}, is out of order; "
                "build a changed tree with Hierarchy.from_paths or Hierarchy.from_edges"
            )
    return nodes


def _checked_length(length: object, parent: str | None, child: str) -> float:
    if isinstance(length, float | Real) and not isinstance(length, bool) and 1e-30 < float(length) < 1e30:
        return float(length)
    raise ValueError(f"the edge {parent!r} → {child!r} has length {length!r}; it must be a positive number")


def _level_order(nodes: Nodes) -> list[int]:
    """The canonical order of nodes whose root is 0: level by level, then by parent, then by key."""
    if len(nodes.keys) == 1:
        raise ValueError("a hierarchy needs at least one node below the root")
    children: dict[int, list[int]] = {}
    for node in range(1, len(nodes.keys)):
        children.setdefault(nodes.parents[node], []).append(node)
    order = [0]
    for node in order:  # the list grows as it is walked
        if node in children:
            order += sorted(children[node], key=nodes.keys.__getitem__)
    if len(order) < len(nodes.keys):
        raise ValueError(f"these nodes form a cycle: {_cycle(nodes, set(order))}")
    return order


def _cycle(nodes: Nodes, reached: set[int]) -> str:
    node = next(node for node in range(len(nodes.keys)) if node not in reached)
    trail: dict[int, int] = {}
    while node not in trail:
        trail[node] = len(trail)
        node = nodes.parents[node]
    names = [repr(nodes.keys[step]) for step in [node, *reversed(list(trail)[trail[node] :])]]
    return " → ".join(names if len(names) <= 12 else [*names[:10], "…", names[-1]])


def _distinct(titles: list[str], codes: list[str], parents: list[int]) -> list[str]:
    """Add its code to each title that a sibling shares, so that a path names one node."""
    uses = Counter(zip(parents[1:], titles[1:], strict=True))
    return [
        f"{title} ({code})" if uses[parent, title] > 1 else title
        for title, code, parent in zip(titles, codes, parents, strict=True)
    ]


class Lookup:
    """Finds a node by its path, then by its code, then by a name that only it has."""

    def __init__(self, nodes: Nodes, root: int, sep: str) -> None:
        self.nodes, self.root, self.sep = nodes, root, sep
        self.names = nodes.titles or nodes.keys

    def path(self, node: int) -> Path:
        names = []
        while node != self.root:
            names.append(self.names[node])
            node = self.nodes.parents[node]
        return tuple(reversed(names))

    def find(self, label: str | Sequence[str]) -> int:
        if isinstance(label, tuple | list):
            if (node := self._walk([str(name).strip() for name in label])) is None:
                raise self._unknown(label, str(label[-1]))
            return node
        if not isinstance(label, str):
            raise TypeError(f"a label is a string or a tuple of names, got {label!r}; write a code as text")
        if not (text := label.strip()):
            raise ValueError(f"the label {label!r} is empty; the root is written ()")
        for node in (self._walk(split_path(text)), self._walk(split_path(text, self.sep))):
            if node is not None:
                return node
        if text in self._by_code:
            return self._by_code[text]
        match self._by_name.get(text):
            case None:
                raise self._unknown(label, split_path(text, self.sep)[-1])
            case [node]:
                return node
            case several:
                raise ValueError(
                    f"{label!r} names {len(several)} nodes, {self._quote(several)}; give its path"
                )

    def _walk(self, names: Sequence[str]) -> int | None:
        node = self.root
        for name in names:
            if (node, name) not in self._children:
                return None
            node = self._children[node, name]
        return node

    def _unknown(self, label: object, name: str) -> ValueError:
        nearest = [self._by_name[match][0] for match in get_close_matches(name, self._by_name)]
        hint = f"; the nearest are {self._quote(nearest)}" if nearest else ""
        return ValueError(f"{label!r} is no path, code or name in this tree{hint}")

    def _quote(self, nodes: Sequence[int]) -> str:
        return ", ".join(repr(join_path(self.path(node))) for node in nodes[:10])

    @cached_property
    def _children(self) -> dict[tuple[int, str], int]:
        places = enumerate(zip(self.nodes.parents, self.names, strict=True))
        return {place: node for node, place in places if node != self.root}

    @cached_property
    def _by_code(self) -> dict[str, int]:
        return {code: node for node, code in enumerate(self.nodes.keys)} if self.nodes.titles else {}

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        by_name: dict[str, list[int]] = {}
        for node, name in enumerate(self.names):
            by_name.setdefault(name, []).append(node)
        return by_name
