"""How a taxonomy file is read, and what comes of reading it: a tree, built node by node within limits."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, NamedTuple

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import Nodes, in_level_order, join_path, nodes_from_parents
from hierloss._settings import TaxonomyOptions
from hierloss._tables.spelling import commonest, fold, nearest, quote, quote_all
from hierloss._taxonomies.words import is_number

INDENT = -1  # as `Spec.level`: the white space before a row's text
Tagged = tuple[str | None, str]  # a language tag, if there is one, and a text
MAX_NODES = 5_000_000
MAX_DEPTH = 100


class Level(NamedTuple):
    """The columns of one level; it has at least one of the two."""

    code: int | None
    name: int | None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """How to read one file: its format and, for a table, the part of each column. Columns count from 0.

    Where an option of `read_hierarchy` sets a field, the two have the same name.
    """

    format: str
    encoding: str | None = None
    language: str | None = None
    sheet: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    split: str | None = None  # how a row of one cell is cut up; see `lines.SPLITS`
    header: int | None = None  # its line, or 0 for none; None where the format has no lines
    skip: tuple[int, ...] = ()  # the lines of titles and footnotes
    names: tuple[str, ...] = ()  # the header's cells

    kind: str | None = None  # how the nodes nest, where the format does not say
    code: int | None = None
    title: int | None = None  # for `paths` the path, and for `edges` the child
    parent: int | None = None
    level: int | None = None
    levels: tuple[Level, ...] = ()  # from the top down
    sep: str | None = None  # between the names of a path; None for a flat list
    length: int | None = None
    referred: int | None = None  # the column whose values stand in `parent`; for `codes`, its titles
    children: tuple[int, ...] = ()  # for `edges`, the columns of further children
    texts: tuple[tuple[int, str], ...] = ()  # columns of definitions and the like, each with its kind
    doubt: str | None = None  # why this way of reading it may not be the one that is meant

    def __str__(self) -> str:
        """A line on the file and, for a table, one on its columns."""
        parts = [
            self.format,
            self.encoding and f"encoding {self.encoding}",
            self.language and f"language {self.language}",
            self.sheet and f"sheet {quote(self.sheet)}",
            self.delimiter and f"delimiter {self.delimiter!r}",
            self.quoting not in (None, "double") and f"quoting {self.quoting}",
            self.split and f"split {self.split}",
            self.header is not None and (f"header on line {self.header}" if self.header else "no header"),
            self.skip and f"skip {line_ranges(self.skip)}",
        ]
        first = ", ".join(part for part in parts if isinstance(part, str) and part)
        if self.kind is None:
            return f"{first}."
        roles = [
            f"{role} {self.column(at)}"
            for role, at in (("code", self.code), ("title", self.title), ("length", self.length))
            if at is not None and not (role == "title" and self.kind == "edges")
        ]
        return f"{first}.\n{', '.join([f'Kind {self.kind}: {self.nesting}', *roles])}."

    @property
    def nesting(self) -> str:
        """How the nodes nest, in words for a message."""
        if self.kind == "codes":
            below = "" if self.parent is None else f" below {self.column(self.parent)}"
            return f"nested by the codes' digits{below}"
        if self.kind == "paths":
            return f"paths with sep {self.sep!r}" if self.sep else "a flat list"
        if self.level is not None:
            by = "indentation" if self.level == INDENT else f"level {self.column(self.level)}"
            return f"nested by {by}"
        if self.levels:
            levels = (" with ".join(self.column(at) for at in pair if at is not None) for pair in self.levels)
            return f"nested by the columns {' > '.join(levels)}"
        child = f" above {self.column(self.title)}" if self.kind == "edges" else ""
        return f"nested by parent {self.column(self.parent)}{child}{' and the rest' * bool(self.children)}"

    @property
    def used(self) -> set[int | None]:
        """The columns that make the tree."""
        return {self.code, self.title, self.parent, self.referred, self.level, *chain(*self.levels)}

    @property
    def options(self) -> dict[str, Any]:
        """Those that choose this reading."""
        roles = {"code": self.code, "title": self.title, "parent": self.parent, "level": self.level}
        if self.kind == "edges":
            roles = {} if self.children else {"parent": self.parent}
        columns = [at for level in self.levels for at in level if at is not None]
        if self.level == INDENT:
            columns, roles = [at for at in (self.code, self.title) if at is not None], {}
        named = {role: self.option_for(at) for role, at in roles.items() if at is not None}
        named["columns"] = list(map(self.option_for, columns))
        given = {"kind": self.kind, "split": self.split, "sep": self.sep != ">" and self.sep, **named}
        return {name: value for name, value in given.items() if value}

    def option_for(self, at: int) -> Any:
        """A column as an option names it: by its header if that is plain and its own, or else by number."""
        name = self.names[at] if at < len(self.names) else ""
        is_own = list(map(fold, self.names)).count(fold(name)) == 1
        return name if is_own and re.fullmatch(r"[^\W\d][\w .-]{0,40}", name) else at + 1

    def column(self, at: int | None) -> str:
        """A column's name for a message: its header, or else its number."""
        name = self.names[at] if at is not None and at < len(self.names) else ""
        return quote(name if len(name) <= 40 else name[:39] + "…") if name else f"column {(at or 0) + 1}"


class Text(NamedTuple):
    """A definition, note or synonym that a taxonomy gives for a node."""

    kind: str  # "definition", "note" or "synonym"
    text: str


@dataclass
class Reading:
    """The nodes that a reader found, and what else. Its dicts go by code, or else by path or unique name."""

    nodes: Nodes
    texts: dict[str, list[Text]] = field(default_factory=dict)
    retired: dict[str, str] = field(default_factory=dict)  # the titles of nodes that are marked as obsolete
    unused: list[int] = field(default_factory=list)  # the lines that gave no node and no text
    remarks: list[str] = field(default_factory=list)
    rows: Sequence[Hashable] = ()  # of a table: something that stands for each row's node, if it has one
    above: Mapping[Any, Any] = field(default_factory=dict)  # and for each node's parent; false at the top
    others: list[dict[str, Any]] = field(default_factory=list)  # options to try, if labels do not match it


class Choice(NamedTuple):
    """A reading that a refusal offers."""

    options: dict[str, Any]
    nesting: str  # in words
    doubt: str | None = None
    by_look: bool = False  # whether it rests on the look of its codes


class Doubt(ValueError):
    """A refusal with the readings that could settle it. If it `is_final`, only the user may choose one."""

    def __init__(self, message: str, choices: Sequence[Choice], *, is_final: bool = False) -> None:
        super().__init__(message)
        self.choices, self.is_final = choices, is_final


def line_ranges(lines: Sequence[int]) -> str:
    """Ascending line numbers for a message, with each run as a range.

    >>> line_ranges([1, 2, 3, 7])
    '1-3, 7'
    """
    runs = [[line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    written = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(written[:8]) + ", …" * (len(written) > 8)


def option(name: str, *values: str) -> str:
    """An option as it is written in Python, on the command line and in a run.

    >>> option("keep_parent", "first", "last")
    'keep_parent to first or last (--keep-parent; in a run, data.taxonomy_options.keep_parent=)'
    """
    choices = f" to {' or '.join(values)}" if values else ""
    flag = "no-" * (values == ("false",)) + name.replace("_", "-")
    return f"{name}{choices} (--{flag}; in a run, data.taxonomy_options.{name}=)"


def choose_language(tags: Iterable[str | None], wanted: str | None) -> str | None:
    """The language to read, given a file's tags: the wanted one, or else English, or else the commonest."""
    uses = Counter(tag.lower() for tag in tags if tag)
    if wanted is None or not uses:
        commonest = max(sorted(uses), key=uses.__getitem__, default=None)
        has_english = any(_is_language(tag, "en") and 10 * uses[tag] > max(uses.values()) for tag in uses)
        return "en" if has_english else commonest
    if not any(_is_language(tag, wanted) for tag in uses):
        raise ValueError(
            f"its languages are {quote_all(sorted(uses), most=40)}; set {option('language')} to one"
        )
    return wanted


def in_language(texts: Iterable[Tagged], language: str | None, *, or_any: bool = False) -> list[str]:
    """The texts in that language, and then those in none. With `or_any`, the others follow."""

    def is_wanted(tag: str | None) -> bool:
        return bool(tag and language and _is_language(tag, language))

    ordered = sorted(texts, key=lambda pair: (not is_wanted(pair[0]), pair[0] or ""))
    return [text for tag, text in ordered if text and (or_any or not tag or is_wanted(tag))]


def _is_language(tag: str, language: str) -> bool:
    """Whether a tag is that language or a variant of it, as `en-GB` is of `en`."""
    return f"{tag}-".lower().startswith(f"{language}-".lower())


def too_deep(depth: int) -> str:
    return f"the tree is {depth:,} levels deep or more, and the limit is {MAX_DEPTH}; merge some levels"


def too_large() -> str:
    return f"the tree has more nodes than the limit of {MAX_NODES:,}; use a part of it"


def checked_hierarchy(nodes: Nodes, *, internal_labels: bool = False) -> Hierarchy:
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

    def add(
        self, line: int, parent: int, name: str, *, code: str = "", length: float = 1.0, again: bool = False
    ) -> int:
        """The child of `parent` with this name and code, which is new unless it was added before.

        If a row only names it `again`, on the way to another, its title may be spelt a little otherwise.
        """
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
        elif (
            code
            and name
            and name != self.names[node]
            and not (nearest(name, [self.names[node]]) if again else fold(name) == fold(self.names[node]))
        ):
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
        f"node a code of its own{', with any zero that a spreadsheet dropped' * is_number(code)}, or leave "
        f"out a line with {option('skip')}"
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
