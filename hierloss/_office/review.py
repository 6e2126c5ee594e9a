"""The workbook that takes flagged rows to the coders, with an audit sample among them."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import torch
from torch.nn import functional as F

from hierloss._calibration.promise import Refusal
from hierloss._classifier.cases import Reason
from hierloss._classifier.classifier import Classifier
from hierloss._core.graph import coded_name
from hierloss._core.nodes import join_path, split_path
from hierloss._core.shortlist import Matches
from hierloss._data.columns import (
    AUDIT,
    AUDIT_SIZE,
    FINAL,
    MEANINGS,
    MONTH,
    OUTLOOK,
    PASSED,
    SUGGESTIONS,
    RowFile,
    as_names,
    open_rows,
)
from hierloss._data.inputs import take_inputs
from hierloss._data.labels import Labels, Matcher, path_of
from hierloss._data.rows import Rows, read_rows, read_unlabelled
from hierloss._data.splits import row_bytes
from hierloss._data.targets import LabelReader
from hierloss._office.workbook import (
    AUDIT_ONLY,
    EXAMPLES,
    KEY,
    LINES,
    MANY_ROWS,
    REPEATS,
    WHY,
    Ledger,
    check_review,
    fingerprint_of,
    keys_of,
    write_workbook,
)
from hierloss._settings import AUDIT_ROWS, AnswerOptions, TableOptions
from hierloss._tables.output import Origin, output_file
from hierloss._tables.spelling import fold
from hierloss._tables.table import Table

_SHORT = 70  # characters of a suggestion
# A text goes to the coders if the month has this many rows of it for each one in the archive, which has few.
_MANY_TIMES, _FEW_ROWS = 5, 10


def review(
    model: Classifier,
    table: Any,
    file: str | PathLike[str],
    *,
    precision: float | None = None,
    confidence_level: float = 0.9,
    min_level: int = 1,
    leaves_only: bool = False,
    within: Any = None,
    non_answers: Sequence[str] = (),
    examples: Any = None,
    columns: str | Sequence[str] | None = None,
    audit: int = AUDIT_ROWS,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write a workbook of the rows that `predict` flags, as `hierloss review` does; and give its new columns.

    Once it is filled in, `hierloss.merge` completes the month's file, `hierloss.fit` trains on it, and
    `Classifier.calibrate` uses its audit sample.

    Args:
        model: The model.
        table: The month's rows: a file or a DataFrame.
        file: The .xlsx file to write.
        precision: As for `Classifier.predict`, and so are the next five. If it cannot be promised, there
            is a warning, and all rows go to review.
        examples: Coded rows, of which the most similar are shown beside each row.
        columns: The table's columns that the coders see; by default all.
        audit: How many rows to draw at random from all of them, flagged or not.
        seed: Picks those.
        overwrite: Whether to replace a file that is there, with any coders' work in it.
    """
    sources = [x.table.source.file if isinstance(x, RowFile) else x for x in (table, examples)]
    output = output_file(file, Origin().including(*sources), [".xlsx"], overwrite=overwrite)
    if isinstance(table, str | PathLike) and not Path(table).expanduser().is_dir():
        table = open_rows(table, model.columns, TableOptions(), labelled=False, keep=True)
    rows = read_unlabelled(table, model.columns)
    check_review(rows.table, rows.names, audit)
    seen = None if columns is None else list(map(rows.table.column, as_names(columns)))
    coded = None if examples is None else read_rows(examples, model.columns, name="the examples")
    options = AnswerOptions(
        precision=precision,
        confidence_level=confidence_level,
        min_level=min_level,
        leaves_only=leaves_only,
        top_k=len(SUGGESTIONS),
        non_answers=non_answers,
        uses_within=within is not None,
    )
    refused = False
    try:
        model.decider.check(options)
    except Refusal as refusal:
        warnings.warn(f"all rows go to review, as {refusal}", stacklevel=2)
        options, refused = replace(options, precision=None), True
    nodes = model.within_nodes(rows.table, within)
    answers = model.answer(rows.inputs, options, nodes)

    reasons = list(map(Reason, answers.reason.tolist()))
    inputs = [*(rows.names or ()), *model.columns.others, *[within] * isinstance(within, str)]
    keys, named = keys_of(rows.table, inputs), _named(rows.table)
    of_rows, fingerprint = keys_of(rows.table, named), fingerprint_of(keys)
    # One key may be spelt in several ways, as 011 and 11.
    spelt = Counter(key for key, _ in set(zip(keys, _exact(rows.table, inputs), strict=True)))
    is_alone = [
        reason >= Reason.NON_ANSWER or spelt[key] > 1 or not isinstance(within, str | None)
        for reason, key in zip(reasons, keys, strict=True)
    ]
    line_keys = [whole if alone else key for key, whole, alone in zip(keys, of_rows, is_alone, strict=True)]
    groups = _groups(line_keys)

    can_pass = np.flatnonzero([x < Reason.NON_ANSWER and x != Reason.RULING for x in reasons])
    is_audited = np.isin(np.arange(len(keys)), np.random.default_rng(seed).permutation(can_pass)[:audit])
    entries = model.decider.entries(rows.inputs, model.columns)
    evidence = entries.rows.tolist() if entries else [0] * len(keys)

    def why(group: list[int]) -> str | None:
        if (reason := max(reasons[row] for row in group)) >= Reason.UNSURE:
            return str(reason)
        if reason == Reason.RULING or refused:
            return None if reason == Reason.RULING else "no promise"
        if evidence[group[0]] < _FEW_ROWS and len(group) >= _MANY_TIMES * max(evidence[group[0]], 1):
            return MANY_ROWS
        return AUDIT_ONLY if is_audited[group].any() else None

    # The order says nothing of why a line is there, or the coders could tell the audit's.
    lines = sorted(
        ((x, cause) for x in groups if (cause := why(x))), key=lambda x: (-len(x[0]), line_keys[x[0][0]])
    )
    groups, first = [group for group, _ in lines], np.array([group[0] for group, _ in lines], np.int64)
    is_text_file = isinstance(table, RowFile) and table.table.source.format == "text"
    numbers = _spreadsheet_rows(rows.table) if is_text_file else rows.table.lines

    sheet = pd.DataFrame({FINAL: [""] * len(groups), **_suggestions(model.tree, answers.top_nodes[first])})
    if coded:
        sheet = sheet.assign(**_similar(model, take_inputs(rows.inputs, first), coded))
    sheet[REPEATS] = list(map(len, groups))
    sheet[LINES] = [", ".join(map(str, numbers[x[:1000]])) + ", …" * (len(x) > 1000) for x in groups]
    sheet[WHY], sheet[AUDIT] = [cause for _, cause in lines], [int(is_audited[x].sum()) for x in groups]
    sheet[AUDIT_SIZE], sheet[KEY] = int(is_audited.sum()), [line_keys[row] for row in first]
    # By Good and Turing's rule, a new text that came twice stands for texts that will come again.
    learnt = sum(len(x) for x in groups if len(x) > 1 and not evidence[x[0]])
    known = [bool(rows) for rows, reason in zip(evidence, reasons, strict=True) if reason != Reason.RULING]
    sheet[MONTH] = f"k{fingerprint:x}"
    sheet[OUTLOOK] = round(100 * (sum(known) + learnt) / max(len(known), 1))
    if not model.columns.sets:
        sheet[PASSED] = [
            f"{'archive' if reasons[row] == Reason.ARCHIVE else 'model'}: {path}"
            * (cause in (AUDIT_ONLY, MANY_ROWS))
            for row, path, cause in zip(
                first, model.tree.decode(answers.nodes[first]), sheet[WHY], strict=True
            )
        ]
    recalled = {
        key: str(x) for key, x in zip(keys, reasons, strict=True) if x in (Reason.ARCHIVE, Reason.RULING)
    }
    labels = model.tree.to_dict(), model.columns.sets, model.columns.label_sep, model.columns.partial_labels
    ledger = Ledger(*labels, named, inputs, fingerprint, recalled)
    leading = inputs if model.columns.kind == "text" or seen else [within] * isinstance(within, str)
    write_workbook(output, rows.table.take(first), leading, sheet, ledger, seen)
    return sheet


def _named(table: Table) -> list[str]:
    """The columns that can be found again by their names."""
    uses = Counter(map(fold, table.header))
    return [name for name in table.header if name.strip() and uses[fold(name)] == 1]


def _exact(table: Table, columns: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(map(fold, table.texts([name])) for name in columns), strict=True)


def _groups(keys: list[str]) -> list[list[int]]:
    """The rows that must get one code. A row without a usable text is coded from all its cells."""
    groups: dict[str, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def _spreadsheet_rows(table: Table) -> np.ndarray:
    """The rows of a text file as a spreadsheet numbers them, where a cell of several lines takes up one."""
    breaks = sum(pc.count_substring_regex(cells, r"\r\n?|\n").to_numpy() for cells in table.cells.columns)
    within = np.minimum(np.asarray(breaks)[:-1], np.diff(table.lines) - 1)
    in_header = min(sum(name.count("\n") for name in table.header), max(table.lines[:1].sum() - 2, 0))
    return table.lines - in_header - np.concatenate([[0], within.cumsum()])[: len(table)]


def _suggestions(tree: Any, top: torch.Tensor) -> dict[str, list[str]]:
    """Each as it is shown, which tells it from all other nodes, and as it is read back."""
    short = [_cut(coded_name(tree, v) if tree.codes else name) for v, name in enumerate(tree.names)]
    paths = tree.decode(torch.arange(len(tree)))
    whole = list(tree.codes or paths)
    for longer in (lambda v: _cut(" > ".join(split_path(paths[v])[-2:])), lambda v: coded_name(tree, v)):
        uses = Counter(map(fold, short))
        short = [longer(v) if uses[fold(name)] > 1 else name for v, name in enumerate(short)]
    short[tree.root] = whole[tree.root] = ""
    columns = F.pad(top, (0, len(SUGGESTIONS) - top.shape[1]), value=tree.root).T.tolist()
    return {
        header: [names[node] for node in nodes]
        for headers, names in ((SUGGESTIONS, short), (MEANINGS, whole))
        for header, nodes in zip(headers, columns, strict=True)
    }


def _similar(model: Classifier, inputs: Any, coded: Rows) -> dict[str, list[str]]:
    """The coded rows whose features have the greatest cosine with each row's; of repeats, only the first."""
    assert coded.labels is not None
    labels, names = coded.labels, _names_of(coded.labels, LabelReader(model.tree, model.columns))
    pairs = list(zip(row_bytes(coded.inputs), labels.index.tolist(), strict=True))
    first = {pair: row for row, pair in reversed(list(enumerate(pairs))) if pair[0] and names[pair[1]]}
    kept = np.array(sorted(first.values()), np.int64)
    mine, theirs = (model.all_cases(x, recall=False) for x in (inputs, take_inputs(coded.inputs, kept)))
    nearest = _nearest(*(Matches.split(x.features, model.encoder.matches)[0] for x in (mine, theirs)))

    def shown(row: int) -> str:
        text = f"{coded.inputs[row][:200]} → " if model.columns.kind == "text" else ""
        return f"{text}{_cut(names[labels.index[row]])} (line {labels.lines[row]})"

    has_text = (mine.doubt != Reason.NO_TEXT).tolist()
    return {
        header: [shown(kept[at]) if there else "" for at, there in zip(column, has_text, strict=True)]
        for header, column in zip(EXAMPLES, nearest.T.tolist(), strict=False)
    }


def _names_of(labels: Labels, reader: LabelReader) -> list[str]:
    """Each distinct cell's labels, by their codes and names where those are known."""
    cells = replace(labels, lines=np.zeros(len(labels.distinct), int), index=np.arange(len(labels.distinct)))
    (members, rows), tree = reader.members(cells), reader.tree
    matcher, names = Matcher(tree), [list[str]() for _ in labels.distinct]
    for row, at in zip(rows.tolist(), members.index.tolist(), strict=True):
        if (label := members.distinct[at]) and len(found := matcher.find(label)) == 1:
            names[row].append(coded_name(tree, found[0]) if tree.codes else tree.names[found[0]])
        else:
            names[row].append(join_path(path_of(label)))
    return list(map("; ".join, names))


def _nearest(mine: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    directions, k = F.normalize(theirs).T, min(len(EXAMPLES), len(theirs))
    return torch.cat([(rows @ directions).topk(k).indices for rows in mine.split(256)])


def _cut(text: str) -> str:
    return text if len(text) <= _SHORT else f"{text[: _SHORT - 1]}…"
