"""The labels of a review workbook, once coders have filled it in."""

import numpy as np

from hierloss._data.columns import AUDIT, AUDIT_SIZE, FINAL, MEANINGS, SUGGESTIONS
from hierloss._data.labels import Labels, read_labels
from hierloss._tables.spelling import as_number, fold, quote
from hierloss._tables.table import Table
from hierloss._taxonomies.words import is_code

SHEET_COLUMNS = [FINAL, AUDIT, AUDIT_SIZE, *SUGGESTIONS, *MEANINGS]


def read_review(table: Table) -> tuple[np.ndarray, Labels, np.ndarray, list[str]]:
    """The rows that have a final code, their labels, their numbers of audit rows, and notes."""
    meanings = _meanings(table)
    labels, audits = read_labels(table, [FINAL]), _counts(table, AUDIT)
    is_filled = np.array([label != "" for label in labels.distinct], bool)[labels.index]
    if not is_filled.any():
        raise ValueError(f"{table.file} is a review workbook in which no row has a {FINAL!r} yet")
    labels.distinct[:] = [meanings.get(fold(x), x) if isinstance(x, str) else x for x in labels.distinct]
    notes = [f"{table.file} is a review workbook; {is_filled.sum():,} of its {len(table):,} rows are coded."]
    drawn = _counts(table, AUDIT_SIZE).max() if table.find(AUDIT_SIZE) else audits.sum()
    if (skipped := drawn - audits[is_filled].sum()) > 0:
        notes.append(
            f"{table.file}: audit rows that were deleted or have no final code: {skipped:,} of {drawn:,}. If "
            "they are the hard ones, a promise that rests on the others is too hopeful."
        )
    filled = np.flatnonzero(is_filled)
    return filled, labels.take(filled), audits[filled], notes


def _meanings(table: Table) -> dict[str, str]:
    """The label that each suggestion stands for. A code is read off its start, where it keeps its zeros."""
    meanings = {}
    for shown, hidden in zip(SUGGESTIONS, MEANINGS, strict=True):
        texts = table.texts([shown]) if table.find(shown) else []
        for text, whole in zip(texts, table.texts([hidden]) if table.find(hidden) else texts, strict=False):
            code, dash, _ = text.partition(" – ")
            has_code = dash and is_code(code) and (not table.find(hidden) or is_code(whole))
            meanings[fold(text)] = code if has_code else whole
    return meanings


def _counts(table: Table, column: str) -> np.ndarray:
    counts = []
    for line, cell in zip(table.lines, table.texts([column]), strict=True):
        if (number := as_number(cell or "0")) is None or number > 10**6 or number % 1:
            raise ValueError(
                f"{table.file}, line {line}: {column!r} holds {quote(cell)}, which is no count of rows; "
                "restore what the workbook had"
            )
        counts.append(int(number))
    return np.array(counts, np.int64)
