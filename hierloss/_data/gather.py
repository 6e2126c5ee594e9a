"""The user's files and taxonomy into one tree and one set of rows for each split that was given."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from hierloss._core.graph import LabelGraph, as_graph
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import Columns, Kind, as_names
from hierloss._data.concordance import Concordance, OneOf
from hierloss._data.descriptions import read_descriptions, read_rulings
from hierloss._data.inputs import Texts
from hierloss._data.labels import Label, Labels, Matcher, check_not_flags, members_of, path_of
from hierloss._data.rows import Rows, read_rows
from hierloss._data.splits import Split, joined, row_keys
from hierloss._data.targets import LabelReader, tree_from_codes, tree_from_labels
from hierloss._settings import FileData, TableOptions, TaxonomyOptions, TextData, as_list, shards
from hierloss._tables.output import Origin
from hierloss._tables.spelling import fold
from hierloss._taxonomies.taxonomy import Taxonomy, read_taxonomy

_SAMPLE = 500  # of the commonest labels, which a taxonomy's readings are matched with
# With this many labels, and under this share of their rows in the taxonomy, it is the taxonomy that is wrong.
_FEW_LABELS, _HARDLY_ANY = 3, 0.1


class Gathered(NamedTuple):
    """The user's rows, read and checked, but not yet split."""

    reader: LabelReader  # which has the tree or the graph
    splits: dict[str, Split]  # those that the user gave, and `picked`: rows that coders got for being hard
    columns: Columns
    notes: list[str]
    taxonomy: Taxonomy | None  # if the labels are from a file
    texts: list[tuple[int, str]]  # what it and `data.descriptions` say about the nodes of `reader.tree`
    files: list[str]  # by the numbers in `Split.places`
    concordance: Concordance | None
    choices: list[tuple[int, ...]]  # a target of len(tree) + i means one of the nodes `choices[i]`
    training_files: torch.Tensor  # the numbers of those `files` that are of `data.train`
    workbooks: torch.Tensor  # and of those of them that are review workbooks
    months: torch.Tensor  # the keys of those workbooks' months
    outlook: float | None  # that of the last of them
    rulings: tuple[list[str], torch.Tensor] | None  # main texts and their nodes
    origin: Origin


def gather(data: FileData, kind: Kind, earlier: Columns | None = None) -> Gathered:
    """`kind` is what the encoder takes, and `earlier` are the columns of the model to start from."""
    columns = columns_of(data, kind, earlier)
    if data.train is None and (data.taxonomy is None or kind != "text" or columns.others or columns.sets):
        raise ValueError("there is no training file; name one, as in data.train=train.csv")
    columns, found, notes = read_tables(data, columns)
    # With a concordance the labels may all be of another edition.
    cells = [rows.labels for rows in chain(*found.values()) if rows.labels and data.concordance is None]
    labels, taxonomy = open_taxonomy(data.taxonomy, data.taxonomy_options, columns, cells)
    reader, concordance, choices = LabelReader(labels, columns), None, dict[tuple[int, ...], int]()
    if data.concordance is not None:
        concordance = Concordance(data.concordance, reader.tree)
        found = _carried(found, concordance, data.edition)
        notes += concordance.notes
    found = _checked(found, reader, data, taxonomy, notes)
    if labels is None:
        tree = _tree_of(found, reader, data, notes)
        reader = LabelReader(as_graph(tree) if columns.sets else tree, columns)
        found = _checked(found, reader, data, None, notes)  # a coder may have typed a name that it lacks

    parts: dict[str, list[Split]] = {}
    files = [(split, rows) for split, each in found.items() for rows in each]
    for number, (split, rows) in enumerate(files):
        rows = _with_inputs(rows, columns, notes)
        whole = _as_split(rows, number, reader, kind, choices)
        if rows.audits is not None:
            is_picked = torch.from_numpy(rows.audits == 0) | bool(rows.gap)
            parts.setdefault("picked", []).append(whole.where(is_picked))
            whole = whole.where(~is_picked)
        parts.setdefault(split, []).append(whole)
    given = {split: joined(each) for split, each in parts.items()}
    if kind == "text" and "train" in given and (main := _main_column(given["train"].inputs, columns)):
        columns = columns._replace(main=main)
        notes.append(f"The main text is taken to be {main!r}: a row without it is always flagged.")
    texts = _texts_about(data, reader.tree, columns, notes, taxonomy) if kind == "text" else []
    read = [str(rows.table.file) for _, rows in files]
    training = torch.arange(len(found.get("train", ())))
    workbooks = training[[rows.audits is not None for rows in found.get("train", ())]]
    months = row_keys([key for rows in found.get("train", ()) for key in rows.months()], as_text=True)
    outlook = found["train"][workbooks[-1]].outlook() if len(workbooks) else None
    rulings = None
    if (index := getattr(data, "rulings", None)) is not None:
        rulings = read_rulings(index, reader, columns, notes)
    reader.release()
    return Gathered(
        reader,
        given,
        columns,
        notes,
        taxonomy,
        texts,
        read,
        concordance,
        list(choices),
        training,
        workbooks,
        months,
        outlook,
        rulings,
        Origin().including(*data.files),
    )


def open_taxonomy(
    given: Any, options: TaxonomyOptions, columns: Columns, cells: Sequence[Labels]
) -> tuple[Any, Taxonomy | None]:
    """The tree or, for sets, the graph, if one is `given`; and how its file was read, if it is a file.

    The rows' label `cells` choose between the readings of a file, and must match the one that is chosen.
    """
    if isinstance(given, LabelGraph) and not columns.sets:
        raise ValueError(
            "a LabelGraph as the taxonomy needs graph=True, or label_sep for several labels a row"
        )
    if isinstance(given, LabelGraph | Hierarchy | None):
        return as_graph(given) if columns.sets and given is not None else given, None
    uses = Counter[Label]()
    for members, _ in (members_of(each, columns.label_sep, columns.sep) for each in cells):
        uses.update(dict(zip(members.distinct, np.bincount(members.index).tolist(), strict=True)))
    sample = {label: rows for label, rows in uses.most_common(_SAMPLE) if label}

    def fit(tree: Hierarchy) -> tuple[float, float]:
        matcher, leaves = Matcher(tree), set(tree.leaves.tolist())
        found = [matcher.find(x) or (columns.sets and matcher.find(path_of(x)[-1])) or [] for x in sample]
        on_leaves = [not leaves.isdisjoint(nodes) for nodes in found]
        return fmean(map(bool, found), list(sample.values())), fmean(on_leaves)

    options = replace(options, keep_parent=options.keep_parent or ("all" if columns.sets else None))
    taxonomy = read_taxonomy(given, options, fit=fit if sample else None)
    if len(sample) >= _FEW_LABELS and (share := fit(taxonomy.tree)[0]) < _HARDLY_ANY:
        matcher = Matcher(taxonomy.tree)
        example = matcher.explain(next(label for label in sample if not matcher.find(label)))
        raise ValueError(
            f"{taxonomy.file} has {'hardly any' if share else 'none'} of the labels in {cells[0].file}: "
            f"{example}. It may be another taxonomy, or need options (see `hierloss taxonomy --help`). It "
            f"was read as:\n{taxonomy.summary()}"
        )
    return taxonomy.graph if columns.sets else taxonomy.tree, taxonomy


def columns_of(data: FileData, kind: Kind, earlier: Columns | None = None) -> Columns:
    """Those that the settings name; for the others, those of an `earlier` model."""
    is_text = isinstance(data, TextData)
    usual = earlier or Columns(["text"] if is_text else None, ["label"], kind)

    def named(key: str, otherwise: Any) -> Any:
        names = getattr(data, key, None)
        if names is None:
            return otherwise
        return [] if names == [] and key in ("categories", "numbers") else as_names(names)

    non_answers = [*usual.non_answers, *map(str, as_list(getattr(data, "non_answers", None)))]
    columns = Columns(
        named("text" if is_text else "columns", usual.inputs),
        named("label", usual.label),
        kind,
        data.taxonomy_options.sep,
        data.partial_labels,
        named("categories", list(usual.categories)),
        named("numbers", list(usual.numbers)),
        list(dict.fromkeys(non_answers)),
        sets=data.has_sets,
        label_sep=data.label_sep,
        decimal=usual.decimal,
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
            name = f"the {split} table"
            rows = read_rows(source, columns, labels_file=labels_file, name=name, options=options)
            rows = rows if split == "train" else rows.sample(whole=split == "val")
            # Later files need the same columns, and may leave their decimal mark open.
            columns = columns._replace(
                inputs=columns.inputs or rows.names, decimal=columns.decimal or rows.decimal
            )
            found.setdefault(split, []).append(rows)
            _check_alike(rows, next(iter(found.values()))[0])
    return columns, found, [note for rows in chain(*found.values()) for note in rows.notes]


def _main_column(rows: Texts, columns: Columns) -> str | None:
    """The first of several text columns that most rows have filled in."""
    names = columns.inputs if rows.cells else None
    return next((x for x in names or () if 2 * sum(map(bool, rows.column(x))) > len(rows)), None)


def _texts_about(
    data: FileData, tree: Hierarchy, columns: Columns, notes: list[str], taxonomy: Taxonomy | None
) -> list[tuple[int, str]]:
    """What the taxonomy says about the nodes, if it is to be trained on, and `data.descriptions`."""
    texts = []
    if taxonomy and getattr(data, "label_names", False):
        nodes: Any = range(len(tree))
        if taxonomy.tree != tree:  # a graph's nodes have other ids than those of the file's tree
            places = {key: node for node, key in enumerate(tree.codes or tree.names)}
            nodes = [places.get(key) for key in taxonomy.tree.codes or taxonomy.tree.names]
        texts = [(nodes[node], text) for node, each in taxonomy.texts.items() for _, text in each]
    for source in as_list(getattr(data, "descriptions", None)):
        pairs, reading = read_descriptions(source, tree, columns, data.skip_invalid)
        texts += pairs
        notes.append(reading)
    return texts


def _carried(found: dict[str, list[Rows]], concordance: Concordance, edition: Any) -> dict[str, list[Rows]]:
    """`edition` is that of the files which do not show theirs, or a list with that of each file."""
    count, is_listed = sum(map(len, found.values())), len(as_list(edition)) > 1
    if is_listed and len(edition) != count:
        raise ValueError(f"data.edition lists {len(edition)} editions for {count} files of rows")
    editions = iter(edition if is_listed else (as_list(edition) or [None]) * count)

    def carried(rows: Rows) -> Rows:
        assert rows.labels is not None
        return rows._replace(labels=concordance.carry(rows.labels, next(editions)))

    return {split: list(map(carried, files)) for split, files in found.items()}


def _checked(
    found: dict[str, list[Rows]],
    reader: LabelReader,
    data: FileData,
    taxonomy: Taxonomy | None,
    notes: list[str],
) -> dict[str, list[Rows]]:
    """Refuse rows with a bad label, or leave them out with a note."""
    retired = taxonomy.retired if taxonomy else {}
    check = reader.check([rows.labels for rows in chain(*found.values()) if rows.labels], retired)
    if not data.skip_invalid:
        check.refuse("data.skip_invalid=true trains on the other rows.")

    def valid(rows: Rows) -> Rows:
        assert rows.labels is not None
        if not (faulty := reader.faulty(check, rows.labels)).any():
            return rows
        if faulty.all():
            reader.check([rows.labels], retired).refuse("That is all of them.")
        counts, line = check.counts(reader.members(rows.labels)[0]), rows.labels.lines[faulty][0]
        notes.append(f"{rows.labels.file}: rows left out for their label: {counts}; first on line {line}.")
        return rows.take(np.flatnonzero(~faulty))

    return {split: list(map(valid, files)) for split, files in found.items()}


def _tree_of(
    found: dict[str, list[Rows]], reader: LabelReader, data: FileData, notes: list[str]
) -> Hierarchy:
    """The tree of the labels. A bare name in a review workbook means one of its nodes, and adds none."""
    tables = [rows for rows in chain(*found.values()) if rows.labels]
    members = [reader.members(rows.labels) for rows in tables if rows.labels]
    files = [labels for labels, _ in members]
    is_levels = isinstance(data.label, list) and len(data.label) > 1
    if data.nest_codes:
        return tree_from_codes(files, None if data.nest_codes is True else data.nest_codes)
    if not data.label_sep:
        check_not_flags(files[0])
        paths = [label for label in files[0].distinct if isinstance(label, tuple)]
        if not is_levels and (
            twice := {x[0] for x in paths if x} & {name for x in paths for name in x[1:] if name != x[0]}
        ):
            notes.append(
                f"A list of labels is read as a path, and {min(twice)!r} is on several levels. If the "
                "lists are sets of labels, set data.label_sep to a mark such as |."
            )
    elif all(len(np.unique(rows)) == len(rows) for _, rows in members):
        notes.append(f"No row has several labels. Is {data.label_sep!r} really the mark between them?")
    if any(len(path_of(label)) > 1 for labels in files for label in labels.distinct):
        for at, rows in enumerate(tables):
            if rows.audits is not None:
                is_path = np.array([len(path_of(label)) > 1 for label in files[at].distinct])
                files[at] = files[at].take(np.flatnonzero(is_path[files[at].index]))
    return tree_from_labels(files)


def _sources(data: FileData, split: str) -> list[tuple[Any, Any]]:
    """Each of a split's sources, with its file of labels if it has one."""
    sources, labels = as_list(getattr(data, split)), as_list(getattr(data, f"{split}_labels", None))
    if sources and isinstance(sources[0], tuple) and all(isinstance(x, str | PathLike) for x in sources[0]):
        sources = list(sources[0])  # a tuple of files, not a pair
    if getattr(data, split) is not None and not sources:
        raise ValueError(f"data.{split} is an empty list; name at least one file")
    sources, labels = ([file for x in each for file in shards(x)] for each in (sources, labels))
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


def _with_inputs(rows: Rows, columns: Columns, notes: list[str]) -> Rows:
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
    rows: Rows, file: int, reader: LabelReader, kind: Kind, choices: dict[tuple[int, ...], int]
) -> Split:
    """`choices` numbers the labels that mean one of several nodes, and gains those of these rows."""
    assert rows.labels is not None
    target = reader.read(rows.labels)
    for row, at in enumerate(rows.labels.index.tolist()):
        if isinstance(label := rows.labels.distinct[at], OneOf):
            target[row] = len(reader.tree) + choices.setdefault(label.nodes, len(choices))
    places = torch.stack([torch.full_like(target, file), torch.tensor(rows.table.lines)], 1)
    return Split(rows.inputs, target, row_keys(rows.inputs, as_text=kind == "text"), places)
