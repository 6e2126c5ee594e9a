"""The workbook that takes flagged rows to the coders, with an audit sample among them."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from hierloss._calibration.promise import Refusal
from hierloss._classifier.cases import Answers, Cases, Reason
from hierloss._classifier.classifier import Classifier
from hierloss._core.graph import coded_name
from hierloss._core.nodes import join_path, split_path
from hierloss._data.columns import AUDIT, AUDIT_SIZE, FINAL, MEANINGS, SUGGESTIONS
from hierloss._data.inputs import Texts, take_inputs
from hierloss._data.labels import Labels, Matcher, path_of
from hierloss._data.rows import Rows, read_rows, read_unlabelled
from hierloss._data.splits import row_bytes
from hierloss._data.targets import LabelReader
from hierloss._office.workbook import EXAMPLES, LINES, REPEATS, WHY, check_review, write_workbook
from hierloss._settings import AUDIT_ROWS, AnswerOptions
from hierloss._tables.spelling import fold
from hierloss._tables.writers import check_output

_SHORT = 70  # characters of a suggestion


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
    audit: int = AUDIT_ROWS,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write a workbook of the rows that `predict` flags, as `hierloss review` does; and give its new columns.

    Once it is filled in, `hierloss.fit` trains on it and `Classifier.calibrate` uses its audit sample.

    Args:
        model: The model.
        table: The month's rows: a file or a DataFrame.
        file: The .xlsx file to write.
        precision: As for `Classifier.predict`, and so are the next five. If it cannot be promised, there
            is a warning, and all rows go to review.
        examples: Coded rows, of which the most similar are shown beside each row.
        audit: How many rows to draw at random from all of them, flagged or not.
        seed: Picks those.
        overwrite: Whether to replace a file that is there, with any coders' work in it.
    """
    check_output(file, [".xlsx"])
    rows, file = read_unlabelled(table, model.columns), Path(file).expanduser()
    check_review(rows.table, rows.names, file, audit, overwrite=overwrite)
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

    is_audited = np.random.default_rng(seed).permutation(len(rows.table)) < audit
    is_flagged = answers.flagged.numpy() | refused
    groups = [x for x in _repeats(rows, answers, nodes) if is_flagged[x[0]] or is_audited[x].any()]
    reasons, sureness = answers.reason.tolist(), answers.sureness.tolist()
    groups.sort(
        key=lambda x: (not is_flagged[x[0]], -len(x), reasons[x[0]] >= Reason.UNFAMILIAR, sureness[x[0]])
    )
    first = np.array([group[0] for group in groups], np.int64)
    otherwise = "no promise" if refused else "audit only"

    sheet = pd.DataFrame({FINAL: [""] * len(groups), **_suggestions(model.tree, answers.top_nodes[first])})
    if coded:
        sheet = sheet.assign(**_similar(model, take_inputs(rows.inputs, first), coded))
    sheet[WHY] = [str(Reason(reasons[row])) if reasons[row] >= Reason.UNSURE else otherwise for row in first]
    sheet[REPEATS], sheet[AUDIT] = list(map(len, groups)), [int(is_audited[x].sum()) for x in groups]
    sheet[LINES] = [", ".join(map(str, rows.table.lines[x[:1000]])) + ", …" * (len(x) > 1000) for x in groups]
    sheet[AUDIT_SIZE] = int(is_audited.sum())
    shown = [*(rows.names or ()), *model.columns.others] if model.columns.kind == "text" else []
    shown += [within] * isinstance(within, str)
    write_workbook(file, rows.table.take(first), shown, sheet, model.columns.label_sep)
    return sheet


def _repeats(rows: Rows, answers: Answers, within: torch.Tensor | None) -> list[list[int]]:
    """The rows that must get one code. A row without a usable text is coded from its other cells, alone."""
    groups: dict[Any, list[int]] = {}
    alone, flagged = (answers.reason >= Reason.NON_ANSWER).tolist(), answers.flagged.tolist()
    nodes = [0] * len(flagged) if within is None else within.tolist()
    is_text = isinstance(rows.inputs, Sequence) and all(isinstance(x, str) for x in rows.inputs)
    for row, cell in enumerate(rows.inputs if is_text else row_bytes(rows.inputs)):
        others = repr(rows.inputs.others(row)) if isinstance(rows.inputs, Texts) else ""
        key = fold(cell) if isinstance(cell, str) else cell, others, nodes[row], flagged[row]
        groups.setdefault(row if alone[row] else key, []).append(row)
    return list(groups.values())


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
    nearest = _nearest(mine, theirs, min(len(EXAMPLES), len(kept)))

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


def _nearest(mine: Cases, theirs: Cases, k: int) -> torch.Tensor:
    directions = F.normalize(theirs.features).T
    return torch.cat([(rows @ directions).topk(k).indices for rows in mine.features.split(256)])


def _cut(text: str) -> str:
    return text if len(text) <= _SHORT else f"{text[: _SHORT - 1]}…"
