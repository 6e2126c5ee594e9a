"""The labels of a table's rows as people write them, and the nodes of a tree that they mean."""

import ast
import json
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import chain, product
from pathlib import Path

import numpy as np

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import join_path, split_path
from hierloss._tables.spelling import as_number, by_number, fold, lost_zero, nearest, quote, quote_all, tidy
from hierloss._tables.table import Table, cell_text
from hierloss._taxonomies.lines import OTHER_MARKS
from hierloss._taxonomies.words import is_code

Label = str | tuple[str, ...]
_CODE_AND_TITLE = re.compile(r"(\S+?)(?: ?[-–:.] | )(.+)")
_CODE = re.compile(r"^[A-Z]{0,2}\d[\d.-]*\s|\.\d+$")  # as in `11-1011 Chief Executives` and `dog.02084071`
_LOOSE = re.compile(r"(?<![^ ])[-']+|[-']+(?![^ ,])|--+")  # hyphens and apostrophes that join no letters


class Matcher:
    """Finds a label as it is spelt, and failing that whatever its case and spacing."""

    def __init__(self, tree: Hierarchy) -> None:
        self.tree = tree
        self._exact = _Index(tree, tidy)

    def find(self, label: Label) -> list[int]:
        """Every node that the label could mean."""
        steps = [label] if isinstance(label, str) else label
        if not any(isinstance(step, Number) for step in steps):
            return self._exact.find(label) or self._loose.find(label) or self._rewritten(label)
        ways = [(isinstance(x, Number) and self._numbers.get(as_number(x))) or [str(x)] for x in steps]
        found = (self.find(way[0] if isinstance(label, str) else way) for way in product(*ways))
        return list(dict.fromkeys(chain(*found)))

    def explain(self, label: Label, *, with_hint: bool = True) -> str:
        """Why a label does not mean one node, and what to do."""
        written = quote(label if isinstance(label, str) else join_path(label))
        if isinstance(label, Number) and (codes := self._numbers.get(as_number(label), []))[1:]:
            return (
                f"the label {written} is stored as a number, so it could be any of the codes "
                f"{quote_all(codes)}; store the labels as text, or in a format that shows their zeros"
            )
        if nodes := self.find(label):
            paths = quote_all(self.tree.decode(nodes))
            return f"the label {written} names {len(nodes)} nodes, {paths}; give its whole path"
        steps = split_path(label) if isinstance(label, str) else label
        for step in steps:
            if step not in self._known and (codes := self._numbers.get(as_number(step), [])):
                code = codes[0]
                return f"the label {written} is not in the taxonomy, but {code!r} is; {lost_zero(step, code)}"
        hint = ""
        if is_code(steps[-1]) and self._codes:
            near = [self._described(code) for code in self._with_longest_start(steps[-1])]
            hint = f"; the nearest {'is' if len(near) == 1 else 'are'} {', '.join(near)}" if near else ""
        elif with_hint and (name := nearest(steps[-1], self._exact.names)):
            hint = f"; the nearest is {quote(self.tree.decode(self._exact.names[name][:1])[0])}"
        return f"the label {written} is no path, code or name in the taxonomy{hint}"

    def _rewritten(self, label: Label) -> list[int]:
        """The node of `311811.0`, of `<iri>`, or of `44` where there is a `44-45`."""
        if not isinstance(label, str):
            steps = tuple(map(self._plain, label))
            return self._exact.find(steps) if steps != label else []
        return self._exact.find(plain) if (plain := self._plain(label)) != label else []

    def _plain(self, text: str) -> str:
        if text in self._known:
            return text
        if iri := re.fullmatch(r"<(\S+)>", text):
            return iri[1]
        if not (number := re.fullmatch(r"([0-9]+)(\.0+)?", text)) or (number[2] and self._is_dotted):
            return text
        code = number[1]
        around = (name for name, low, high in self._ranges if len(low) == len(code) and low <= code <= high)
        return code if code in self._known else next(around, text)

    def _with_longest_start(self, code: str) -> list[str]:
        """Up to three codes with the longest start in common with this one, the nearest in length first."""
        for size in range(len(code), 0, -1):
            start = bisect_left(self._codes, code[:size])
            if near := self._codes[start : bisect_left(self._codes, code[:size] + "\uffff", start)]:
                return sorted(near, key=lambda other: abs(len(other) - len(code)))[:3]
        return []

    def _described(self, code: str) -> str:
        name = self.tree.names[self._known[code][0]]
        return repr(code) if name == code else f"{code!r} ({quote(name)})"

    @cached_property
    def _known(self) -> dict[str, list[int]]:
        return self._exact.names | self._exact.codes

    @cached_property
    def _codes(self) -> list[str]:
        return sorted(self._exact.codes or filter(is_code, self._known))

    @cached_property
    def _is_dotted(self) -> bool:
        """Whether `10.0` could be a code that is missing, rather than 10."""
        return any(re.fullmatch(r"[0-9]+\.0", code) for code in self._codes)

    @cached_property
    def _numbers(self) -> dict[Decimal | None, list[str]]:
        return by_number(self._codes)

    @cached_property
    def _ranges(self) -> list[tuple[str, str, str]]:
        matches = (re.fullmatch(r"([0-9]+)[-–]([0-9]+)", code) for code in self._codes)
        ranges = [(x[0], x[1], x[2]) for x in matches if x and len(x[1]) == len(x[2])]
        return ranges if all(low < high and low not in self._known for _, low, high in ranges) else []

    @cached_property
    def _loose(self) -> "_Index":
        return _Index(self.tree, fold)


class _Index:
    """The nodes by path, code and name, with every text passed through `key` first."""

    def __init__(self, tree: Hierarchy, key: Callable[[str], str]) -> None:
        self.key, self.parents, self.root = key, tree.parents.tolist(), tree.root
        self.titles = list(map(key, tree.names))
        codes = list(map(key, tree.codes)) if tree.codes else self.titles
        self.root_names = {self.titles[tree.root], codes[tree.root]} - {""}
        self.names: dict[str, list[int]] = {}
        self.codes: dict[str, list[int]] = {}
        self.children: dict[tuple[int, str], list[int]] = {}
        below_root = [node for node in range(len(tree)) if node != tree.root]
        self.child_counts = Counter(self.parents[node] for node in below_root)
        for node in below_root:
            title, code = self.titles[node], codes[node]
            plain = title.removesuffix(f" ({code})") if tree.codes else title  # as siblings share it
            for name in {title, plain}:
                self.names.setdefault(name, []).append(node)
                self.children.setdefault((self.parents[node], name), []).append(node)
            if tree.codes:
                self.codes.setdefault(code, []).append(node)

    def find(self, label: Label) -> list[int]:
        steps = [self.key(step) for step in (split_path(label) if isinstance(label, str) else label)]
        if nodes := self._walk(steps) or (steps[0] in self.root_names and self._walk(steps[1:])):
            return nodes
        if not isinstance(label, str):
            return []
        text = self.key(label)
        found = self.codes.get(text) or self._by_name(text) or self._by_code_and_title(text)
        paths = (
            [self.key(step) for step in split_path(label.strip(m), m)] for m in OTHER_MARKS if m in label
        )
        return found or next(filter(None, map(self._walk, paths)), [])

    def _by_name(self, text: str) -> list[int]:
        """The nodes of this name. An only child that repeats its parent's name stands for both."""
        nodes = self.names.get(text, [])
        repeated = {self.parents[node] for node in nodes if self.child_counts[self.parents[node]] == 1}
        return [node for node in nodes if node not in repeated]

    def _walk(self, steps: Sequence[str]) -> list[int]:
        nodes = [self.root]
        for step in steps:
            named = [child for node in nodes for child in self.children.get((node, step), ())]
            coded = self.codes.get(step) or self._by_code_and_title(step)
            nodes = named or [child for child in coded if self.parents[child] in nodes]
        return nodes

    def _by_code_and_title(self, text: str) -> list[int]:
        both = _CODE_AND_TITLE.fullmatch(text)
        return [node for node in self.codes.get(both[1], ()) if self.titles[node] == both[2]] if both else []


@dataclass(frozen=True, eq=False)
class Labels:
    """Row i has the label `distinct[index[i]]`: one cell's text, or a name for each level."""

    file: Path | str
    lines: np.ndarray
    distinct: list[Label]  # each is used
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: np.ndarray) -> "Labels":
        used, index = np.unique(self.index[rows], return_inverse=True)
        return Labels(self.file, self.lines[rows], [self.distinct[at] for at in used], index)


class NoValue(str):
    """In place of a label, a cell of a workbook that holds an error: `B7 (#N/A)`."""


class Number(str):
    """A label that is stored as a number. It differs from the same text, as it may have lost zeros."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def read_labels(table: Table, columns: Sequence[str], sep: str | None = None) -> Labels:
    """One column holds a path, a code or a name; several hold one level each. A text with `sep` is a path."""
    names = [table.column(name) for name in columns]
    cells = [table.cells[name].combine_chunks().dictionary_encode() for name in names]
    texts = [list(map(tidy, column.dictionary.to_pylist())) for column in cells]
    values = [[*column, *map(Number, column)] for column in texts]
    places = [
        column.indices.to_numpy()
        + len(column.dictionary) * table.are_numbers(table.header.index(name), bare=True)
        for column, name in zip(cells, names, strict=True)
    ]
    seen: dict[tuple[int, ...], int] = {}
    rows = zip(*(column.tolist() for column in places), strict=True)
    index = np.fromiter((seen.setdefault(row, len(seen)) for row in rows), np.int64, len(table))
    distinct = [_label([column[at] for column, at in zip(values, row, strict=True)], sep) for row in seen]
    broken = {line: what for (line, name), what in table.broken.items() if name in names}
    for row in np.flatnonzero(np.isin(table.lines, list(broken))):
        index[row] = len(distinct)
        distinct.append(NoValue(broken[table.lines[row]]))
    return Labels(table.file, table.lines, distinct, index).take(np.arange(len(table)))


def members_of(labels: Labels, label_sep: str | None, sep: str | None) -> tuple[Labels, np.ndarray]:
    """The cells' labels one by one, and the row that each is from. Without `label_sep` a cell is one."""
    if not label_sep:
        return labels, np.arange(len(labels))
    distinct: dict[Label, int] = {}
    cells = [
        [distinct.setdefault(x, len(distinct)) for x in _members(cell, label_sep, sep)]
        for cell in labels.distinct
    ]
    rows = np.arange(len(labels)).repeat(np.array(list(map(len, cells)), np.int64)[labels.index])
    index = np.fromiter(chain.from_iterable(cells[at] for at in labels.index.tolist()), np.int64, len(rows))
    return Labels(labels.file, labels.lines[rows], list(distinct), index), rows


def listed_in(cell: Label) -> list[str] | None:
    """The items of a list, a tuple or a set as JSON or Python writes it; None for any other cell."""
    if not isinstance(cell, str):
        return list(cell)
    if cell.startswith(("[", "{", "(", "set()")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            items = ast.literal_eval(cell)
            if isinstance(items, list | tuple | set) or items == {}:
                return (
                    sorted(map(cell_text, items)) if isinstance(items, set) else list(map(cell_text, items))
                )
    return None


def _members(cell: Label, label_sep: str, sep: str | None) -> list[Label]:
    if isinstance(cell, NoValue) or (isinstance(cell, Number) and label_sep not in cell):
        return [cell]
    pieces = listed_in(cell)
    if pieces == []:
        return []
    texts = list(filter(None, map(tidy, pieces or str(cell).split(label_sep)))) or [""]
    return [split_path(text.strip(sep), sep) if sep and sep in text else text for text in texts]


def read_sets(table: Table, columns: Sequence[str]) -> Labels:
    """One column holds each row's set. Several are each a label's, with 1 in the rows that have it."""
    labels = read_labels(table, columns)
    if len(columns) == 1:
        check_not_flags(labels)
        return labels
    names, sets = [tidy(table.column(name)) for name in columns], list[Label]()
    for at, cells in enumerate(labels.distinct):
        flags = [_flag(cell) for cell in ([cells] if isinstance(cells, str) else cells)]
        if None in flags:
            raise ValueError(
                f"{table.file}, line {labels.lines[labels.index == at][0]}: with data.label_sep, several "
                f"label columns are each a label's, and must hold 0 or 1; here they hold {cells}"
            )
        sets.append(tuple(name for name, flag in zip(names, flags, strict=False) if flag))
    return Labels(labels.file, labels.lines, sets, labels.index)


def check_not_flags(labels: Labels) -> None:
    """Refuse rows that all have the same number of 0s and 1s, which would be learnt as two labels."""
    rows = [listed_in(cell) or [] for cell in labels.distinct]
    is_table = len(sizes := set(map(len, rows))) == 1 and min(sizes) > 1
    if is_table and all(_flag(cell) is not None for row in rows for cell in row):
        raise ValueError(
            f"{labels.file} has a 0 or a 1 for each label, as in {rows[0][:8]}. List each row's labels by "
            "name; or give each label a column under its name, list those as data.label, and set "
            "data.label_sep to a mark such as |. If they are the levels of a tree, give data.taxonomy"
        )


def _flag(cell: str) -> bool | None:
    """Whether a cell says 1 or 0, as an empty one does; None if it says neither."""
    number = {"true": 1, "false": 0, "": 0}.get(cell.lower(), as_number(cell))
    return bool(number) if number in (0, 1) else None


def path_of(label: Label) -> tuple[str, ...]:
    return split_path(str(label)) if isinstance(label, str) else tuple(map(str, label))


def name_as_text(tree: Hierarchy, node: int) -> str:
    """A node's name without its code and punctuation; empty if it holds no word."""
    name = tree.names[node]
    if tree.codes and name == tree.codes[node]:
        return ""
    kept = (c if c in "-'," or unicodedata.category(c)[0] in "LMN" else " " for c in _CODE.sub("", name))
    text = " ".join(_LOOSE.sub(" ", "".join(kept)).split()).replace(" ,", "")
    return text if re.search(r"[^\W\d]\D*[^\W\d]|[^\x00-\u2e7f]", text) else ""


def _label(cells: list[str], sep: str | None) -> Label:
    if len(cells) == 1:
        text = cells[0]
        if not text.startswith('["'):
            return split_path(text.strip(sep), sep) if sep and sep in text else text
        try:  # a list of names, from JSON or Parquet
            cells = [tidy(cell_text(name)) for name in json.loads(text)]
        except ValueError:
            return text
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)
