"""Two ways to build a tree node by node, within the limits on its size: by parents and by paths."""

import math
from collections import Counter

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import Nodes, in_level_order, join_path, nodes_from_parents
from hierloss._settings import TaxonomyOptions
from hierloss._tables.spelling import commonest, fold, quote, quote_all
from hierloss._taxonomies.spec import option
from hierloss._taxonomies.words import is_number

MAX_NODES = 5_000_000
MAX_DEPTH = 100


def too_deep(depth: int) -> str:
    return f"the tree is {depth:,} levels deep or more, and the limit is {MAX_DEPTH}; merge some levels"


def too_large() -> str:
    return f"the tree has more nodes than the limit of {MAX_NODES:,}; use a part of it"


def checked_hierarchy(nodes: Nodes, *, internal_labels: bool) -> Hierarchy:
    """The hierarchy of these nodes, refused before its tables are built if it is past a limit."""
    if len(nodes.keys) > MAX_NODES:
        raise ValueError(too_large())
    depth, node = 0, len(nodes.keys) - 1  # the last node is among the deepest
    while node:
        depth, node = depth + 1, nodes.parents[node]
    if depth > MAX_DEPTH:
        raise ValueError(too_deep(depth))
    return Hierarchy(nodes, internal_labels=internal_labels)


def _at(line: int) -> str:
    """The start of a message about a line; nested formats have no lines to give."""
    return f"line {line}: " if line else ""


class GraphNodes(Nodes):
    """A graph as the tree of each node's first parent, and its `other_edges` as pairs of keys."""

    other_edges: list[tuple[str, str]]


class Links:
    """Builds a tree from each node's parent, or `None` at the top. A name or a code identifies a node."""

    def __init__(self, options: TaxonomyOptions) -> None:
        self.options = options
        self.parents: dict[str, str | None] = {}
        self.titles: dict[str, str] = {}
        self.lengths: dict[str, float] = {}
        self._conflicts: dict[str, tuple[int, list[str | None]]] = {}

    def add(self, line: int, parent: str | None, child: str, *, title: str = "", length: float = 1.0) -> None:
        if len(self.parents) >= MAX_NODES:
            raise ValueError(too_large())
        if title and self.titles.setdefault(child, title) != title:
            raise _two_titles(line, child, self.titles[child], title)
        known = self.parents.get(child)
        if parent is None or parent == child:  # two ways to mark the top
            self.parents.setdefault(child, None)
            return
        if known == parent and self.lengths[child] != length:
            raise ValueError(
                f"{_at(line)}the edge {quote(parent)} → {quote(child)} has two lengths; keep one"
            )
        if known is not None and known != parent:
            self._conflicts.setdefault(child, (line, [known]))[1].append(parent)
            if self.options.keep_parent != "last":
                return
        self.parents[child], self.lengths[child] = parent, length

    def nodes(self, *, single_top_is_root: bool = True, root: str = "") -> Nodes:
        """The tree. A parent that is nobody's child is at the top."""
        if self._conflicts and not self.options.keep_parent:
            raise ValueError(self._several_parents())
        named = [*self.parents.values(), *(p for _, others in self._conflicts.values() for p in others)]
        parents = {name: None for name in named if name is not None} | self.parents
        tops = [name for name, parent in parents.items() if parent is None]
        if single_top_is_root and len(tops) == 1 and len(parents) > 1:
            root = tops[0]
            del parents[root]
        nodes = nodes_from_parents(parents, root=root, lengths=self.lengths, titles=self.titles or None)
        if not self._conflicts or self.options.keep_parent != "all":
            return nodes
        if set(self.lengths.values()) != {1}:
            raise ValueError(f"a graph's edges have no lengths; set {option('lengths', 'false')}")
        graph = GraphNodes(*nodes)
        graph.other_edges = [(x or root, v) for v, (_, others) in self._conflicts.items() for x in others[1:]]
        return graph

    def _several_parents(self) -> str:
        listed = [
            f"{quote(child)} (under {quote_all(dict.fromkeys(map(str, parents)), most=4)})"
            for child, (_, parents) in self._conflicts.items()
        ]
        count = "1 node has" if len(listed) == 1 else f"{len(listed):,} nodes have"
        return (
            f"{_at(next(iter(self._conflicts.values()))[0])}this is not a tree, as {count} several parents: "
            f"{', '.join(listed[:30])}{', …' if len(listed) > 30 else ''}. Set "
            f"{option('keep_parent', 'first', 'last')} to keep one parent of each, or kind to levels if each "
            "row is a path and these are different nodes of one name. To train on the whole graph, add "
            "data.graph=true, or data.label_sep for several labels a row"
        )


class Branches:
    """Builds a tree from the top down. A path identifies a node, so names may repeat; the root is 0."""

    def __init__(self, options: TaxonomyOptions, *, root: str = "") -> None:
        self.options = options
        self.parents, self.names, self.lengths, self.depths = [0], [root], [0.0], [0]
        self.uses: Counter[int] = Counter()
        self.codes: dict[int, tuple[str, int]] = {}  # with the line that gave it
        self._ids: dict[tuple[int, str, str], int] = {}

    def add(self, line: int, parent: int, name: str, *, code: str = "", length: float = 1.0) -> int:
        """The child of `parent` with this name and code, which is new unless it was added before."""
        if code and parent and self.codes.get(parent, ("",))[0] == code:
            return parent  # as where a short branch repeats its last code to fill the levels
        node = self._ids.setdefault((parent, "" if code else name, code), len(self.names))
        self.uses[node] += 1
        if node == len(self.names):
            if not (name or code):
                where = f"below {quote(self.path(parent))}" if parent else "at the top"
                raise ValueError(f"{_at(line)}a name {where} is empty; every node needs one")
            if self.depths[parent] >= MAX_DEPTH or node >= MAX_NODES:
                problem = too_large() if node >= MAX_NODES else too_deep(MAX_DEPTH + 1)
                raise ValueError(_at(line) + problem)
            self.parents.append(parent)
            self.names.append(name or code)
            self.lengths.append(length)
            self.depths.append(self.depths[parent] + 1)
            self.set_code(line, node, code)
        elif code and name and self.names[node] == code:
            self.names[node] = name
        elif code and name and fold(name).partition(" (")[0] != fold(self.names[node]).partition(" (")[0]:
            raise _two_titles(line, code, self.names[node], name)
        return node

    def key(self, node: int) -> str:
        """A node's code, or else its path."""
        return self.codes[node][0] if node in self.codes else self.path(node)

    def set_code(self, line: int, node: int, code: str) -> None:
        if code and (known := self.codes.setdefault(node, (code, line))[0]) != code:
            raise ValueError(
                f"{_at(line)}{quote(self.path(node))} has two codes, {quote(known)} and {quote(code)}"
            )

    def with_cases_merged(self) -> "Branches":
        """The tree in which parents whose names differ only in case are one, spelt as in most rows."""
        ids: dict[tuple[int, str], int] = {}
        alike = [0]  # for each node, the first whose path differs from its own only in case
        for node in range(1, len(self.names)):
            alike.append(ids.setdefault((alike[self.parents[node]], fold(self.names[node])), node))
        if len(ids) == len(self.names) - 1 or any(code for _, _, code in self._ids):
            return self
        spellings: dict[int, Counter[str]] = {alike[parent]: Counter() for parent in self.parents}
        for node, first in enumerate(alike):
            if first in spellings:
                spellings[first][self.names[node]] += self.uses[node]
        tree, moved = Branches(self.options), [0]
        for node in range(1, len(self.names)):
            name = commonest(spellings[alike[node]]) if alike[node] in spellings else self.names[node]
            moved.append(tree.add(0, moved[self.parents[node]], name))
            code, line = self.codes.get(node, ("", 0))
            tree.set_code(line, moved[node], code)
        return tree

    def path(self, node: int) -> str:
        names = []
        while node:
            names.append(self.names[node])
            node = self.parents[node]
        return join_path(reversed(names))

    def nodes(self) -> Nodes:
        """The tree. If any node has a code, one without has its path for a code."""
        if not self.codes:
            return in_level_order(Nodes(self.parents, self.names, self.lengths))
        links, keys = Links(self.options), [""]
        for node in range(1, len(self.names)):
            code, line = self.codes.get(node) or (self.path(node), 0)
            keys.append(code)
            links.add(line, keys[self.parents[node]] or None, code, title=self.names[node])
        root = "" if self.names[0] in links.parents else self.names[0]
        return links.nodes(single_top_is_root=False, root=root)


def _two_titles(line: int, code: str, first: str, second: str) -> ValueError:
    return ValueError(
        f"{_at(line)}the code {quote(code)} stands for both {quote(first)} and {quote(second)}; give each "
        f"node a code of its own, or leave out a line with {option('skip')}"
    )


def edge_length(text: str | None, child: str, *, line: int = 0) -> float:
    """The length of the edge above `child` from its text, or 1 if there is none."""
    if not text:
        return 1.0
    if is_number(text) and 0 < (length := float(text.replace(",", "."))) < math.inf:
        return length
    raise ValueError(
        f"{_at(line)}the edge above {quote(child)} has the length {quote(text)}; give a positive number, "
        f"or set {option('lengths', 'false')} to count every edge as 1"
    )
