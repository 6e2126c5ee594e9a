"""Rows whose label is a set of nodes, in a graph or a tree."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hierloss._core.graph import LabelGraph, TreeGraph, as_graph
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import nodes_from_parents, split_path
from hierloss._core.tables import filled
from hierloss._data import remarks
from hierloss._data.columns import Columns, Kind
from hierloss._data.corpus import Corpus, counts_of
from hierloss._data.descriptions import described_rows
from hierloss._data.gather import Gathered, columns_of, read_tables, texts_about, with_inputs
from hierloss._data.labels import Labels, NoValue, path_of
from hierloss._data.matching import Label
from hierloss._data.problems import LabelCheck
from hierloss._data.rows import Rows
from hierloss._data.splits import Split, joined, row_keys, split_rows
from hierloss._data.targets import encode_labels, tree_from_labels
from hierloss._settings import FileData
from hierloss._tables.spelling import tidy
from hierloss._tables.table import cell_text
from hierloss._taxonomies.taxonomy import Taxonomy, read_taxonomy
from hierloss._taxonomies.words import is_code


class SetReader:
    """Label cells into sets of node ids. A label is written as for a tree, and its ancestors are implied.

    Attributes:
        tree: The graph with one parent of each node, in which labels are looked up.
        ids: The id in the graph of each node of `tree`.
    """

    def __init__(self, graph: LabelGraph, columns: Columns) -> None:
        self._graph, self._columns = graph, columns
        if isinstance(graph, TreeGraph):
            self.tree, self.ids = graph.tree, graph.ids
            return
        keys = graph.codes or graph.names
        parents = {keys[child]: keys[parent] for parent, child in graph.edges.tolist()}
        titles = dict(zip(keys, graph.names, strict=True)) if graph.codes else None
        self.tree = Hierarchy(nodes_from_parents(parents, root=keys[0], titles=titles))
        places = {key: node for node, key in enumerate(keys)}
        self.ids = torch.tensor([places[key] for key in self.tree.codes or self.tree.names])

    def check(self, labels: Labels) -> tuple[LabelCheck, np.ndarray]:
        """The problems of the cells' labels, and the mask of the rows that have one."""
        members, rows = self._members(labels)
        check = LabelCheck([members], self.tree)
        return check, np.isin(np.arange(len(labels)), rows[check.faulty(members)])

    def read(self, labels: Labels) -> list[tuple[int, ...]]:
        """Each row's set, with all ancestors and without the root."""
        members, rows = self._members(labels)
        nodes, sets = (
            self.ids[encode_labels(members, self.tree)].tolist(),
            [list[int]() for _ in labels.index],
        )
        for row, node in zip(rows.tolist(), nodes, strict=True):
            sets[row].append(node)
        closed = {given: self._graph.with_ancestors(given) for given in set(map(tuple, sets))}
        return [closed[tuple(given)] for given in sets]

    def _members(self, labels: Labels) -> tuple[Labels, np.ndarray]:
        members, rows = members_of(labels, self._columns)
        if not isinstance(self._graph, TreeGraph):  # a node has many paths, and its own name is enough
            known = set(self.tree.names)
            members.distinct[:] = [
                x if x in known or not x or isinstance(x, NoValue) else path_of(x)[-1]
                for x in members.distinct
            ]
        return members, rows


def members_of(labels: Labels, columns: Columns) -> tuple[Labels, np.ndarray]:
    """Each cell's labels one by one, and the row that each is from."""
    distinct: dict[Label, int] = {}
    cells = [
        [distinct.setdefault(x, len(distinct)) for x in _split(cell, columns)] for cell in labels.distinct
    ]
    rows = np.arange(len(labels)).repeat(np.array(list(map(len, cells)), np.int64)[labels.index])
    index = np.fromiter(chain.from_iterable(cells[at] for at in labels.index.tolist()), np.int64, len(rows))
    return Labels(labels.file, labels.lines[rows], list(distinct), index), rows


def _split(cell: Label, columns: Columns) -> list[Label]:
    """With a `label_sep`, a JSON list is a set too, and `[]` the empty one."""
    if not columns.label_sep or isinstance(cell, NoValue):
        return [cell]
    pieces = cell.split(columns.label_sep) if isinstance(cell, str) else list(cell)
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):  # JSON, or as pandas writes a list
            if not (pieces := [cell_text(item) for item in ast.literal_eval(cell)]):
                return []
    sep, texts = columns.sep, list(filter(None, map(tidy, pieces))) or [""]
    return [split_path(text.strip(sep), sep) if sep and sep in text else text for text in texts]


@dataclass(frozen=True, eq=False, kw_only=True)
class SetCorpus(Corpus):
    """Its `tree` is a `LabelGraph`, and a row's target is the number of its set."""

    tree: Any
    sets: list[tuple[int, ...]]

    def filled(self, target: Tensor) -> Tensor:
        """The sets with these numbers, as `LabelGraph.encode_sets` gives them."""
        return filled([self.sets[number] for number in target.tolist()], len(self.tree))

    def training_classes(self) -> tuple[Tensor, Tensor]:
        """A set's deepest node stands for it."""
        levels = self.tree.levels.tolist()
        of_sets = [max(nodes, key=lambda node: (levels[node], node), default=0) for nodes in self.sets]
        deepest = torch.tensor(of_sets)[self.splits["train"].target]
        return deepest, deepest >= 0

    def describe_labels(self) -> str:
        several = int((self.tree.edges[:, 1].bincount() > 1).sum())
        sizes = np.mean([len(self.sets[number]) for number in self.splits["train"].target.tolist()])
        return (
            f"Graph: {len(self.tree):,} nodes, {several:,} with several parents, height {self.tree.height}. "
            f"A row has {sizes:.1f} nodes, with their ancestors."
        )

    @cached_property
    def label_digest(self) -> bytes:
        return repr(self.sets).encode()


def read_set_corpus(data: FileData, kind: Kind) -> SetCorpus:
    """Read, check and split the rows, as `read_corpus` does for one label in a tree."""
    columns, taxonomy, graph = columns_of(data, kind), None, data.taxonomy
    if columns.label_sep and len(columns.label) > 1:
        raise ValueError(f"data.label_sep takes a row's labels from one column, not from {columns.label}")
    if not isinstance(graph, LabelGraph | Hierarchy | None):
        options = replace(data.taxonomy_options, keep_parent=data.taxonomy_options.keep_parent or "all")
        graph = (taxonomy := read_taxonomy(graph, options)).graph
    columns, found, notes = read_tables(data, columns)
    files = [(split, rows) for split, each in found.items() for rows in each]
    if graph is None:
        graph = _tree_of_labels(
            [rows.labels for _, rows in files if rows.labels is not None], data, columns, notes
        )
    graph, numbers = as_graph(graph), _SetNumbers()
    reader = SetReader(graph, columns)

    parts: dict[str, list[Split]] = {}
    for file, (split, rows) in enumerate(files):
        rows = with_inputs(_with_good_labels(rows, reader, data, notes), columns, notes)
        assert rows.labels is not None
        target, keys = numbers.of(reader.read(rows.labels)), row_keys(rows.inputs, as_text=kind == "text")
        places = torch.stack([torch.full_like(target, file), torch.tensor(rows.table.lines)], 1)
        parts.setdefault(split, []).append(Split(rows.inputs, target, keys, places))
    given = {split: joined(each) for split, each in parts.items()}
    if len(given["train"].target.unique()) == 1:
        raise ValueError("every training row has the same labels; a model needs rows that differ")

    none = torch.zeros_like(given["train"].target, dtype=torch.bool)
    splits, moved = split_rows(given, data, none, by_label=False)
    counts, trained_on = counts_of(splits), splits["train"].keys.unique()
    notes += [*moved, *remarks.on_repeats(given, splits, trained_on)]
    if "val" not in given:
        splits["held_out"] = splits["held_out"].distinct()
    if kind == "text":
        texts = texts_about(data, reader.tree, columns, notes, _texts_of(taxonomy, reader.tree))
        has_names = getattr(data, "label_names", False) and 2 * sum(map(is_code, graph.names)) < len(graph)
        described = described_rows(reader.tree, reader.ids.nonzero()[:, 0].tolist(), texts, has_names)
        sets = (graph.with_ancestors([node]) for node in reader.ids[described.target].tolist())
        splits["train"] = joined([splits["train"], described._replace(target=numbers.of(sets))])
    names = [str(rows.table.file) for _, rows in files]
    return SetCorpus(
        tree=graph,
        splits=splits,
        source=Gathered(reader.tree, given, columns, notes, taxonomy, [], names, None, []),
        trained_on=trained_on,
        rows=counts,
        by_position=partial(read_set_corpus, data, kind),
        sets=list(numbers),
    )


class _SetNumbers(dict[tuple[int, ...], int]):
    """Numbers each distinct set as it is first seen."""

    def of(self, sets: Iterable[tuple[int, ...]]) -> Tensor:
        return torch.tensor([self.setdefault(nodes, len(self)) for nodes in sets], dtype=torch.long)


def _tree_of_labels(cells: list[Labels], data: FileData, columns: Columns, notes: list[str]) -> Hierarchy:
    """The tree that the labels' paths make, where there is no taxonomy."""
    members = [members_of(labels, columns)[0] for labels in cells]
    if columns.label_sep and sum(map(len, members)) <= sum(map(len, cells)):
        notes.append(f"No row has several labels. Is {columns.label_sep!r} really the mark between them?")
    if data.skip_invalid:
        members = [
            labels.take(np.flatnonzero(~LabelCheck([labels], None).faulty(labels))) for labels in members
        ]
    return tree_from_labels(members)


def _with_good_labels(rows: Rows, reader: SetReader, data: FileData, notes: list[str]) -> Rows:
    """A bad label is an error or, with `data.skip_invalid`, costs its row."""
    assert rows.labels is not None
    check, faulty = reader.check(rows.labels)
    if faulty.all() or not data.skip_invalid:
        check.refuse(
            "" if faulty.all() else "data.skip_invalid=true trains on the other rows.", can_list=False
        )
    elif faulty.any():
        notes.append(
            f"{rows.table.file}: rows left out for a label: {faulty.sum():,}, "
            f"first on line {rows.table.lines[faulty][0]}."
        )
    return rows.take(np.flatnonzero(~faulty))


def _texts_of(taxonomy: Taxonomy | None, tree: Hierarchy) -> dict[int, Any]:
    """What the taxonomy says about its nodes, by their ids in `tree`."""
    if taxonomy is None or not taxonomy.texts:
        return {}
    if taxonomy.tree == tree:
        return taxonomy.texts
    places = {key: node for node, key in enumerate(tree.codes or tree.names)}
    keys = taxonomy.tree.codes or taxonomy.tree.names
    return {places[keys[node]]: each for node, each in taxonomy.texts.items()}
