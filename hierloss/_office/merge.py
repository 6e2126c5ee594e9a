"""The coders' work put back into the month's file."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from hierloss._classifier.audit import measure_workbook, precisions
from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import FINAL, UNCODABLE, Columns, is_review
from hierloss._data.rows import Rows, read_review
from hierloss._data.targets import LabelReader
from hierloss._office.workbook import AUDIT_ONLY, KEY, MANY_ROWS, WHY, Ledger, fingerprint_of, keys_of
from hierloss._tables.output import Origin, output_file
from hierloss._tables.reading import as_table, read_table
from hierloss._tables.spelling import fold, quote
from hierloss._tables.table import Table
from hierloss._tables.writers import TABLE_SUFFIXES, write_table

ADDED = ("final_code", "coded_by")


class Merged(NamedTuple):
    """A month after its review."""

    table: Table  # as `predict` wrote it
    added: pd.DataFrame
    measured: dict[str, dict[str, float]]  # the audit's `precisions`
    notes: list[str]


def merge(
    coded: Any,
    workbook: str | PathLike[str],
    file: str | PathLike[str] | None = None,
    *,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Each row's `final_code`, and whom it was `coded_by`, as `hierloss merge` adds them.

    `coded_by` is `model`, `archive`, `ruling` or `coder`; or `open`, for a flagged row that has no code yet.

    Args:
        coded: The file that `hierloss predict` wrote, or the month's DataFrame joined with `predict`'s. Its
            rows may be in any order. A pandas index is kept.
        workbook: What `review` wrote for the same rows, filled in.
        file: Where to write the rows with the two new columns, in the form of `coded`.
        overwrite: Whether to replace a file that is there.
    """
    origin = Origin().including(coded, workbook)
    output = None if file is None else output_file(file, origin, TABLE_SUFFIXES, overwrite=overwrite)
    table, added, *_ = merged(coded, Path(workbook).expanduser())
    for note in write_table(output, [table], lambda _: added) if output else ():
        print(note)
    return added.set_axis(coded.index) if isinstance(coded, pd.DataFrame) else added


def merged(coded: Any, workbook: Path) -> Merged:
    if not is_review(lines := read_table(workbook, expect=[FINAL])):
        raise ValueError(
            f"{workbook} is no review workbook; give the coded file first, and then the workbook"
        )
    ledger = Ledger.read(workbook)
    tree = (LabelGraph if ledger.sets else Hierarchy).from_dict(ledger.labels)
    table = as_table(coded, "the coded table", expect=ledger.inputs)
    answers, is_flagged = _answers(table, ledger, tree)
    keys = keys_of(table, ledger.inputs)
    if fingerprint_of(keys) != ledger.fingerprint:
        raise ValueError(
            f"{workbook} is not for the rows of {table.file}: it is from another month, or rows were added, "
            "deleted or changed since"
        )
    of_rows = keys_of(table, ledger.header) if all(map(table.find, ledger.header)) else keys
    codes, measured, notes = _decisions(lines, ledger, tree)
    decided, doubted, known = dict[str, str](), set[str](), {*keys, *of_rows}
    for line, key, code, why in zip(lines.lines, lines.texts([KEY]), codes, lines.texts([WHY]), strict=True):
        if code and key not in known:
            raise ValueError(
                f"{workbook}, line {line}: no row of {table.file} fits it. Its row's cells were changed, or "
                "the workbook's hidden columns were"
            )
        if code and decided.setdefault(key, code) != code:
            raise ValueError(
                f"{workbook}, line {line}: another line gives the same rows {quote(decided[key])}"
            )
        if why not in (AUDIT_ONLY, MANY_ROWS):
            doubted.add(key)

    was_flagged = [key in doubted or whole in doubted for key, whole in zip(keys, of_rows, strict=True)]
    if differing := sum(a != b for a, b in zip(is_flagged, was_flagged, strict=True)):
        measured = {}
        notes.append(
            f"Rows that only one of the two files flags: {differing:,}. Lines were deleted, or `predict` and "
            "`review` had different options, so the audit does not measure this file's precision."
        )

    def final(answer: str, flagged: bool, key: str, whole: str) -> tuple[str, str]:
        code = decided.get(whole) or decided.get(key)
        if code and code != UNCODABLE:
            return code, "coder"
        if code or flagged:
            return "", "open"
        return answer, ledger.recalled.get(key, "model")

    either = map(max, is_flagged, was_flagged)
    added = pd.DataFrame(map(final, answers, either, keys, of_rows), columns=list(ADDED), dtype=str)
    return Merged(table, added, measured, notes)


def _answers(table: Table, ledger: Ledger, tree: Any) -> tuple[list[str], list[bool]]:
    """Each row's code or path, and its flag. `predict` may have put a prefix before its columns' names."""
    if clash := next(filter(None, map(table.find, ADDED)), None):
        raise ValueError(f"{table.file} already has a column {clash!r}; give the file that `predict` wrote")
    own = set(map(fold, ledger.header))
    found = [name for name in table.header if fold(name).endswith("prediction") and fold(name) not in own]
    if len(found) != 1:
        raise ValueError(f"{table.file} needs one column 'prediction'; give the file that `predict` wrote")
    prefix = fold(found[0]).removesuffix("prediction")
    answers = table.texts([f"{prefix}code" if tree.codes else found[0]])
    paths, flags = table.texts(found), list(map(fold, table.texts([f"{prefix}review"])))
    for line, flag in zip(table.lines, flags, strict=True):
        if flag not in ("true", "false", "1", "0"):
            raise ValueError(f"{table.file}, line {line}: 'review' holds {quote(flag)}, not true or false")
    if tree.codes and not ledger.sets:  # a spreadsheet drops a code's zeros, but leaves its path alone
        codes = dict(zip(tree.decode(torch.arange(len(tree))), tree.codes, strict=True))
        answers = [codes.get(path, answer) for path, answer in zip(paths, answers, strict=True)]
    return answers, [flag in ("true", "1") for flag in flags]


def _decisions(
    lines: Table, ledger: Ledger, tree: Any
) -> tuple[list[str], dict[str, dict[str, float]], list[str]]:
    """Each line's final code as the taxonomy writes it, what the audit measured, and notes."""
    codes = [cell if cell == UNCODABLE else "" for cell in lines.texts([FINAL])]
    if codes == lines.texts([FINAL]):
        return codes, {}, [f"{lines.file} has no final code yet."] * bool(codes)
    filled, labels, audits, gap, notes = read_review(lines, ledger.label_sep)
    reader = LabelReader(tree, Columns(None, [FINAL], "text", sets=ledger.sets, label_sep=ledger.label_sep))
    reader.check([labels]).refuse()
    target, paths = reader.truth(reader.read(labels)), tree.decode(torch.arange(len(tree)))
    written, measured = dict(zip(paths, tree.codes or paths, strict=True)), None
    if ledger.sets:
        cells = [
            (ledger.label_sep or "|").join(written[paths[node]] for node in labels if node) or "[]"
            for labels in target.tolist()
        ]
    elif not ledger.partial_labels and (inner := ~torch.isin(target, tree.labels)).any():
        line, code = labels.lines[inner.numpy()][0], quote(written[paths[target[inner][0]]])
        raise ValueError(
            f"{lines.file}, line {line}: {code} is a group of codes; give a full code, or {UNCODABLE}"
        )
    else:
        cells = [written[path] for path in tree.decode(target)]
        measured = measure_workbook(
            Rows(None, None, labels, lines.take(filled), (), audits, gap), target, tree
        )
    for row, cell in zip(filled.tolist(), cells, strict=True):
        codes[row] = cell
    return codes, precisions(measured), notes
