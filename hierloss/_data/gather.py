"""The user's files and taxonomy into one tree and one set of rows for each split that was given."""

from itertools import chain
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import Columns, Kind, as_names
from hierloss._data.concordance import Concordance, OneOf
from hierloss._data.descriptions import read_descriptions
from hierloss._data.labels import Labels, path_of
from hierloss._data.problems import LabelCheck
from hierloss._data.records import main_column
from hierloss._data.rows import Rows, read_rows
from hierloss._data.splits import Split, joined, row_keys
from hierloss._data.targets import encode_labels, tree_from_codes, tree_from_labels
from hierloss._settings import FileData, TableOptions, TextData, as_list
from hierloss._tables.spelling import fold
from hierloss._taxonomies.spec import Text
from hierloss._taxonomies.taxonomy import Taxonomy, read_taxonomy


class Gathered(NamedTuple):
    tree: Hierarchy
    splits: dict[str, Split]  # those that the user gave, and `picked`: rows that coders got for being hard
    columns: Columns
    notes: list[str]
    taxonomy: Taxonomy | None  # if the tree is from a file
    texts: list[tuple[int, str]]  # what it and `data.descriptions` say about the nodes
    files: list[str]  # by the numbers in `Split.places`
    concordance: Concordance | None
    choices: list[tuple[int, ...]]  # a target of len(tree) + i means one of the nodes `choices[i]`


def gather(data: FileData, kind: Kind) -> Gathered:
    columns = columns_of(data, kind)
    if data.train is None and (data.taxonomy is None or kind != "text" or columns.others):
        raise ValueError("there is no training file; name one, as in data.train=train.csv")
    taxonomy, tree = None, data.taxonomy
    if isinstance(tree, LabelGraph):
        raise ValueError(
            "a LabelGraph as the taxonomy needs graph=True, or label_sep for several labels a row"
        )
    if not isinstance(tree, Hierarchy | None):
        tree = (taxonomy := read_taxonomy(tree, data.taxonomy_options)).tree
    columns, found, notes = read_tables(data, columns)
    concordance, choices = None, dict[tuple[int, ...], int]()
    if data.concordance is not None:
        concordance = Concordance(data.concordance, tree)
        found = {split: [_carried(rows, concordance) for rows in files] for split, files in found.items()}
        notes += concordance.notes
    found = _checked(found, tree, data, taxonomy, notes)
    if tree is None:
        tree = _tree_of(found, data)
        found = _checked(found, tree, data, None, notes)  # a coder may have typed a name that it lacks
    parts: dict[str, list[Split]] = {}
    files = [(split, rows) for split, each in found.items() for rows in each]
    for number, (split, rows) in enumerate(files):
        rows = with_inputs(rows, columns, notes)
        whole = _as_split(rows, number, tree, kind, choices)
        if rows.audits is not None:
            is_picked = torch.from_numpy(rows.audits == 0)
            parts.setdefault("picked", []).append(whole.where(is_picked))
            whole = whole.where(~is_picked)
        parts.setdefault(split, []).append(whole)
    given = {split: joined(each) for split, each in parts.items()}
    texts_read = given["train"].inputs if kind == "text" and "train" in given else []
    if main := main_column(texts_read, columns.inputs or []):
        columns = columns._replace(main=main)
        notes.append(f"The main text is taken to be {main!r}: a row without it is always flagged.")
    texts = texts_about(data, tree, columns, notes, taxonomy.texts if taxonomy else {})
    read = [str(rows.table.file) for _, rows in files]
    return Gathered(tree, given, columns, notes, taxonomy, texts, read, concordance, list(choices))


def columns_of(data: FileData, kind: Kind) -> Columns:
    inputs = data.text if isinstance(data, TextData) else getattr(data, "columns", None)
    columns = Columns(
        None if inputs is None else as_names(inputs),
        as_names(data.label),
        kind,
        data.taxonomy_options.sep,
        data.partial_labels,
        _other_columns(data, "categories"),
        _other_columns(data, "numbers"),
        [str(text) for text in as_list(getattr(data, "non_answers", None))],
        sets=data.has_sets,
        label_sep=data.label_sep,
    )
    if taken := {*map(fold, columns.label)} & {*map(fold, columns.others)}:
        raise ValueError(f"{min(taken)!r} holds the labels, so it cannot be one of the columns to learn from")
    return columns


def read_tables(data: FileData, columns: Columns) -> tuple[Columns, dict[str, list[Rows]], list[str]]:
    """The columns that were read, each split's tables, and notes on what was guessed about them."""
    options = TableOptions(data.encoding, data.quoting)
    found: dict[str, list[Rows]] = {}
    for split in ("train", "val", "test"):
        for source, labels_file in _sources(data, split):
            rows = read_rows(
                source, columns, labels_file=labels_file, name=f"the {split} table", options=options
            )
            rows = rows if split == "train" else rows.sample()
            columns = columns._replace(inputs=columns.inputs or rows.names)  # later files need the same ones
            found.setdefault(split, []).append(rows)
            _check_alike(rows, next(iter(found.values()))[0])
    return columns, found, [note for rows in chain(*found.values()) for note in rows.notes]


def texts_about(
    data: FileData, tree: Hierarchy, columns: Columns, notes: list[str], said: dict[int, list[Text]]
) -> list[tuple[int, str]]:
    """What the taxonomy has `said` about the nodes, if it is to be trained on, and `data.descriptions`."""
    is_wanted = columns.kind == "text" and getattr(data, "label_names", False)
    texts = [(node, text) for node, each in said.items() for _, text in each if is_wanted]
    for source in as_list(getattr(data, "descriptions", None)):
        pairs, reading = read_descriptions(source, tree, columns, data.skip_invalid)
        texts += pairs
        notes.append(reading)
    return texts


def _other_columns(data: FileData, key: str) -> list[str]:
    return as_names(names) if (names := getattr(data, key, None)) else []


def _carried(rows: Rows, concordance: Concordance) -> Rows:
    assert rows.labels is not None
    return rows._replace(labels=concordance.carry(rows.labels))


def _checked(
    found: dict[str, list[Rows]],
    tree: Hierarchy | None,
    data: FileData,
    taxonomy: Taxonomy | None,
    notes: list[str],
) -> dict[str, list[Rows]]:
    """Refuse rows with a bad label, or leave them out."""
    labels = [rows.labels for rows in chain(*found.values()) if rows.labels]
    check = LabelCheck(labels, tree, taxonomy.retired if taxonomy else {})
    if not data.skip_invalid:
        check.refuse("data.skip_invalid=true trains on the other rows.")
    return {split: [_valid(rows, check, notes) for rows in files] for split, files in found.items()}


def _tree_of(found: dict[str, list[Rows]], data: FileData) -> Hierarchy:
    """The tree of the labels. A bare name in a review workbook means one of its nodes, and adds none."""
    files = [(rows.labels, rows.audits is not None) for rows in chain(*found.values()) if rows.labels]
    if data.nest_codes:
        return tree_from_codes([x for x, _ in files], None if data.nest_codes is True else data.nest_codes)
    is_deep = any(len(path_of(label)) > 1 for labels, _ in files for label in labels.distinct)

    def paths(labels: Labels) -> Labels:
        return labels.take(
            np.flatnonzero(np.array([len(path_of(x)) > 1 for x in labels.distinct])[labels.index])
        )

    return tree_from_labels([paths(labels) if typed and is_deep else labels for labels, typed in files])


def _valid(rows: Rows, check: LabelCheck, notes: list[str]) -> Rows:
    """Rows with a bad label are left out, with a note."""
    assert rows.labels is not None
    if not (faulty := check.faulty(rows.labels)).any():
        return rows
    if faulty.all():
        tree = check.matcher.tree if check.matcher else None
        LabelCheck([rows.labels], tree, check.retired).refuse("That is all of them.")
    notes.append(
        f"{rows.labels.file}: rows left out for their label: {check.counts(rows.labels)}; first on line "
        f"{rows.labels.lines[faulty][0]}."
    )
    return rows.take(np.flatnonzero(~faulty))


def _sources(data: FileData, split: str) -> list[tuple[Any, Any]]:
    """Each of a split's sources, with its file of labels if it has one."""
    sources, labels = as_list(getattr(data, split)), as_list(getattr(data, f"{split}_labels", None))
    if sources and isinstance(sources[0], tuple) and all(isinstance(x, str | PathLike) for x in sources[0]):
        sources = list(sources[0])  # a tuple of files, not a pair
    if getattr(data, split) is not None and not sources:
        raise ValueError(f"data.{split} is an empty list; name at least one file")
    if labels and len(labels) != len(sources):
        raise ValueError(f"data.{split}_labels needs one file for each of the {len(sources)} in data.{split}")
    return list(zip(sources, labels or [None] * len(sources), strict=True))


def _check_alike(rows: Rows, first: Rows) -> None:
    def form(inputs: Any) -> str:
        if isinstance(inputs, np.ndarray):
            return f"{' × '.join(map(str, inputs.shape[1:])) or 1} features"
        return "sparse features" if sparse.issparse(inputs) else "one cell a row"

    if form(rows.inputs) != form(first.inputs):
        raise ValueError(
            f"{rows.table.file} has {form(rows.inputs)}, and {first.table.file} has {form(first.inputs)}"
        )


def with_inputs(rows: Rows, columns: Columns, notes: list[str]) -> Rows:
    """Rows without a text are left out, with a note."""
    if columns.kind != "text":
        return rows
    has_text = np.array([bool(text) for text in rows.inputs])
    if not has_text.any():
        raise ValueError(f"{rows.table.file} has no rows with a text")
    if has_text.all():
        return rows
    lines = rows.table.lines[~has_text]
    notes.append(
        f"{rows.table.file}: rows left out for having no text: {len(lines):,}, first on line {lines[0]}."
    )
    return rows.take(np.flatnonzero(has_text))


def _as_split(
    rows: Rows, file: int, tree: Hierarchy, kind: Kind, choices: dict[tuple[int, ...], int]
) -> Split:
    """`choices` numbers the labels that mean one of several nodes, and gains those of these rows."""
    assert rows.labels is not None
    target = encode_labels(rows.labels, tree)
    for row, at in enumerate(rows.labels.index.tolist()):
        if isinstance(label := rows.labels.distinct[at], OneOf):
            target[row] = len(tree) + choices.setdefault(label.nodes, len(choices))
    places = torch.stack([torch.full_like(target, file), torch.tensor(rows.table.lines)], 1)
    return Split(rows.inputs, target, row_keys(rows.inputs, as_text=kind == "text"), places)
