"""Labels, checked, into a tree and into targets: node ids, or the numbers of sets of them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hierloss._core.graph import LabelGraph, TreeGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.lineage import lineage_of, padded
from hierloss._core.nodes import Nodes, join_path, nodes_from_parents, nodes_from_paths, split_path
from hierloss._data.columns import Columns
from hierloss._data.labels import Label, Labels, Matcher, NoValue, Number, listed_in, members_of, path_of
from hierloss._tables.spelling import commonest, fold, quote
from hierloss._taxonomies.spec import MAX_DEPTH, checked_hierarchy, too_deep
from hierloss._taxonomies.words import is_code

_BETWEEN_LABELS = re.compile(r"[;|,]")
_EXAMPLES = 3  # of each kind, in a refusal


class LabelCheck:
    """The problems of some files' labels.

    Args:
        files: The labels of each.
        tree: What they must be in; None if they are to make the tree.
        retired: The titles of the codes that the taxonomy marks as obsolete.
        label_sep: The mark at which the cells have been cut into these labels, if they hold sets.
    """

    def __init__(
        self,
        files: Sequence[Labels],
        tree: Hierarchy | Matcher | None,
        retired: Mapping[str, str] = {},
        label_sep: str | None = None,
    ) -> None:
        self._label_sep = label_sep
        self.files, self.retired, self.matcher = (
            files,
            retired,
            Matcher(tree) if isinstance(tree, Hierarchy) else tree,
        )
        labels = dict.fromkeys(label for labels in files for label in labels.distinct)
        self._paths = set() if tree else {tuple(map(fold, path_of(label))) for label in labels}
        self._tops = {path[0] for path in self._paths if path}
        self.nodes = {label: self.matcher.find(label) for label in labels if label and self.matcher}
        self.kinds = {label: kind for label in labels if (kind := self._kind(label))}

    def faulty(self, labels: Labels) -> np.ndarray:
        """Whether each row has a problem."""
        return np.array([label in self.kinds for label in labels.distinct], bool)[labels.index]

    def counts(self, *files: Labels) -> str:
        """The rows of each kind, as `3 unknown, 1 blank`."""
        rows: Counter[str] = Counter()
        for labels in files:
            for label, uses in zip(labels.distinct, np.bincount(labels.index).tolist(), strict=True):
                rows[self.kinds.get(label, "")] += uses
        return ", ".join(f"{uses:,} {kind}" for kind, uses in rows.most_common() if kind)

    def refuse(self, advice: str = "", *, can_list: bool = True) -> None:
        """If there are problems, raise an error that counts them all and gives a few of each kind.

        `can_list` says whether `hierloss check` can read these labels.
        """
        examples: dict[str, list[str]] = {}
        for labels in self.files:
            _, first_rows = np.unique(labels.index, return_index=True)
            for label, line in zip(labels.distinct, labels.lines[first_rows], strict=True):
                if (
                    label in self.kinds
                    and len(found := examples.setdefault(self.kinds[label], [])) < _EXAMPLES
                ):
                    found.append(f"{labels.file}, line {line}: {self.reason(label)}")
        if examples:
            lines = [line for found in examples.values() for line in found]
            lines.append(f"Rows with a bad label: {self.counts(*self.files)}.")
            if can_list and any(isinstance(labels.file, Path) for labels in self.files):
                lines.append("`hierloss check FILE --taxonomy FILE -o problems.xlsx` writes them all out.")
            raise ValueError(f"{chr(10).join(lines)} {advice}".strip())

    def reason(self, label: Label, *, with_hint: bool = True) -> str:
        """What is wrong with a label, and what to do. The hint of a similar name takes time to find."""
        written, path = quote(label if isinstance(label, str) else join_path(label)), path_of(label)
        match self.kinds[label]:
            case "blank" if isinstance(label, NoValue):
                return f"the label's cell {label} has no value; fill it in or remove the row"
            case "blank":
                return "the label is empty; fill it in or remove the row"
            case "retired":
                return f"the label {written} ({quote(self.retired[str(label)])}) is retired in the taxonomy"
            case "with several labels" if self._label_sep:
                return f"{written} is several labels, but the mark between labels is {self._label_sep!r}"
            case "with several labels":
                return (
                    f"{written} is several labels; keep one, give each a row, or train on sets of labels "
                    "with data.label_sep set to the mark between them"
                )
            case "malformed" if len(path) > MAX_DEPTH:
                return too_deep(len(path))
            case "malformed" if isinstance(label, str):
                return rf"the label {written} holds an empty name; write a > in a name as \>"
            case "malformed":
                return f"the label {list(label)} skips a level; fill it in"
        assert self.matcher is not None
        return self.matcher.explain(label, with_hint=with_hint)

    def _kind(self, label: Label) -> str | None:
        if not label or isinstance(label, NoValue):
            return "blank"
        path, nodes = path_of(label), self.nodes.get(label)
        if nodes and all(path):
            return "ambiguous" if len(nodes) > 1 else None
        if len(path) > MAX_DEPTH or not (all(path) or nodes):
            return "malformed"
        if self._is_several(label):
            return "with several labels"
        if self.matcher is None or (nodes and len(nodes) == 1):
            return None
        return "retired" if str(label) in self.retired else "unknown"

    def _is_several(self, label: Label) -> bool:
        """Whether a label that is no node falls into pieces that are labels."""
        if isinstance(label, str) and label.startswith("{") and listed_in(label):
            return True
        pieces = [x.strip() for x in (_BETWEEN_LABELS.split(label) if isinstance(label, str) else label)]
        if len(pieces := list(filter(None, pieces))) < 2:
            return False
        are_paths = all(">" in piece for piece in pieces)
        if not isinstance(label, str):
            return are_paths
        if self.matcher:
            return all(map(self.matcher.find, pieces))
        paths = [tuple(map(fold, split_path(piece))) for piece in pieces]
        if are_paths:  # but in `A > Horses; live > X`, nothing else starts with `live`
            is_name = any(x[:1].islower() for x in pieces[1:]) and not pieces[0][0].islower()
            is_name |= ";" not in label and "|" not in label
            known = paths[0] in self._paths or all(path[0] in self._tops for path in paths[1:])
            return known or not is_name
        return "," not in label and all(path in self._paths for path in paths)


class LabelReader:
    """Checks label cells, and turns them into targets. In a graph a row's target is the number of its set.

    Args:
        labels: What the cells must be in; None while they are yet to make the tree.
        columns: How they are written.

    Attributes:
        sets: The number of each set that has been read. A set holds its members' ancestors, but not the root.
    """

    def __init__(self, labels: Hierarchy | LabelGraph | None, columns: Columns) -> None:
        self.labels: Any = labels
        self.sets: dict[tuple[int, ...], int] = {}
        self._columns, self._labels = columns, padded([])
        self.tree: Any = None
        if labels is not None:
            self.tree, self._ids = spanning_tree(labels)

    @cached_property
    def _matcher(self) -> Any:
        return self.tree and Matcher(self.tree)

    def release(self) -> None:
        """Free the index of the labels, which is large, until it is needed again."""
        vars(self).pop("_matcher", None)

    def members(self, cells: Labels) -> tuple[Labels, np.ndarray]:
        """The cells' labels one by one, and the row that each is from."""
        members, rows = members_of(cells, self._columns.label_sep, self._columns.sep)
        if type(self.labels) is LabelGraph:  # a node has many paths, and its own name is enough
            known = set(self.tree.names)
            distinct = [
                x if x in known or not x or isinstance(x, NoValue | Number) else path_of(x)[-1]
                for x in members.distinct
            ]
            members = replace(members, distinct=distinct)
        return members, rows

    def check(self, files: Sequence[Labels], retired: Mapping[str, str] = {}) -> LabelCheck:
        return LabelCheck(
            [self.members(cells)[0] for cells in files], self._matcher, retired, self._columns.label_sep
        )

    def faulty(self, check: LabelCheck, cells: Labels) -> np.ndarray:
        """Whether each row has a label with a problem."""
        members, rows = self.members(cells)
        return np.isin(np.arange(len(cells)), rows[check.faulty(members)])

    def read(self, cells: Labels) -> Tensor:
        members, rows = self.members(cells)
        nodes = encode_labels(members, self._matcher, self._columns.label_sep)
        if not self._columns.sets:
            return nodes
        sets = [list[int]() for _ in range(len(cells))]
        for row, node in zip(rows.tolist(), nodes.tolist(), strict=True):
            sets[row].append(node)
        return self.numbered(sets)

    def numbered(self, sets: Iterable[Sequence[int]]) -> Tensor:
        """The number of each of these sets of nodes of `tree`."""
        ids, given = self._ids.tolist(), list(map(tuple, sets))
        closed = {x: self.labels.with_ancestors(ids[node] for node in x) for x in set(given)}
        return torch.tensor(
            [self.sets.setdefault(closed[x], len(self.sets)) for x in given], dtype=torch.long
        )

    def truth(self, target: Tensor) -> Tensor:
        """Targets as a method takes them: node ids, or each set's labels, padded with the root."""
        if not self._columns.sets:
            return target
        if len(self._labels) < len(self.sets):
            parents = lineage_of(self.labels).parents.cpu.numpy()
            self._labels = padded([sorted(set(x).difference(parents[list(x)].flat)) for x in self.sets])
        return self._labels[target]


def spanning_tree(labels: Hierarchy | LabelGraph) -> tuple[Hierarchy, Tensor]:
    """A tree with one parent of each node, in which labels are looked up, and each node's id in `labels`."""
    if isinstance(labels, Hierarchy):
        return labels, torch.arange(len(labels))
    if isinstance(labels, TreeGraph):
        return labels.tree, labels.ids
    keys = labels.codes or labels.names
    parents = {keys[child]: keys[parent] for parent, child in labels.edges.tolist()}
    titles = dict(zip(keys, labels.names, strict=True)) if labels.codes else None
    tree = Hierarchy(nodes_from_parents(parents, root=keys[0], titles=titles))
    places = {key: node for node, key in enumerate(keys)}
    return tree, torch.tensor([places[key] for key in tree.codes or tree.names])


def encode_labels(labels: Labels, tree: Hierarchy | Matcher, label_sep: str | None = None) -> Tensor:
    """The node id of each row, internal nodes included."""
    (check := LabelCheck([labels], tree, label_sep=label_sep)).refuse()
    nodes = [check.nodes[label][0] for label in labels.distinct]
    return torch.tensor(nodes, dtype=torch.long)[torch.from_numpy(labels.index)]


def tree_from_labels(files: Sequence[Labels]) -> Hierarchy:
    """The tree of every label's path, with internal labels if a row has one.

    Names that differ only in case or spacing are one node, spelt as in most of its rows.
    """
    LabelCheck(files, None).refuse()
    spellings: dict[tuple[str, ...], Counter[str]] = {}
    ends = set()
    for labels in files:
        for path, rows in zip(map(path_of, labels.distinct), np.bincount(labels.index).tolist(), strict=True):
            ends.add(key := tuple(map(fold, path)))
            for level, name in enumerate(path, 1):
                spellings.setdefault(key[:level], Counter())[name] += rows
    if not ends:
        raise ValueError(f"{_names(files)}: there are no rows to take labels from")
    names = {key: commonest(uses) for key, uses in spellings.items()}
    spelt = ([names[key[:level]] for level in range(1, len(key) + 1)] for key in ends)
    nodes, _ = nodes_from_paths(spelt, ">")
    return _checked(nodes, files, any(key[:-1] in ends for key in spellings))


def tree_from_codes(files: Sequence[Labels], lengths: Sequence[int] | None) -> Hierarchy:
    """The tree in which each label is a code under its first characters, marks such as `.` not counting.

    `lengths` are those of the upper levels; by default, every length at which the codes part.
    """
    labels = {label for labels in files for label in labels.distinct}
    if odd := sorted(str(label) for label in labels if not (isinstance(label, str) and is_code(label))):
        raise ValueError(
            f"{_names(files)}: data.nest_codes needs codes for labels, and {quote(odd[0])} is none"
        )
    starts = {str(x): [str(x)[: at + 1] for at, c in enumerate(x) if c.isalnum()] for x in labels}
    if lengths is None:
        sizes = [
            len({x[:size][-1] for x in starts.values()}) for size in range(1, max(map(len, starts.values())))
        ]
        lengths = [at + 1 for at, size in enumerate(sizes) if [1, *sizes][at] < size < len(starts)]
    parents: dict[str, str | None] = {}
    for code, prefixes in sorted(starts.items()):
        upper = [x for size, x in enumerate(prefixes[:-1], 1) if size in lengths or x in starts]
        parents |= dict(zip([*upper, code], [None, *upper], strict=True))
    return _checked(
        nodes_from_parents(parents, titles={}), files, not starts.keys().isdisjoint(parents.values())
    )


def _checked(nodes: Nodes, files: Sequence[Labels], internal_labels: bool) -> Hierarchy:
    try:
        return checked_hierarchy(nodes, internal_labels=internal_labels)
    except ValueError as error:
        raise ValueError(f"{_names(files)}: {error}") from None


def _names(files: Sequence[Labels]) -> str:
    return ", ".join(str(labels.file) for labels in files)
