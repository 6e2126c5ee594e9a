"""The columns of a review workbook, and its labels once coders have filled it in."""

import numpy as np

from hierloss._data.columns import AUDIT, FINAL
from hierloss._data.labels import Labels, read_labels
from hierloss._tables.spelling import as_number, fold, quote
from hierloss._tables.table import Table

SUGGESTIONS = [f"suggestion {k}" for k in range(1, 6)]  # short, for people
MEANINGS = [f"meaning of {name}" for name in SUGGESTIONS]  # the same as a whole code or path; hidden
SHEET_COLUMNS = [FINAL, AUDIT, *SUGGESTIONS, *MEANINGS]


def read_review(table: Table) -> tuple[np.ndarray, Labels, np.ndarray, list[str]]:
    """The rows that have a final code, their labels, their numbers of audit rows, and notes."""
    meanings: dict[str, str] = {}
    for short, whole in zip(SUGGESTIONS, MEANINGS, strict=True):
        if {short, whole} <= set(table.header):
            meanings |= zip(map(fold, table.texts([short])), table.texts([whole]), strict=True)
    labels, audits = read_labels(table, [FINAL]), _audits(table)
    is_filled = np.array([label != "" for label in labels.distinct], bool)[labels.index]
    if not is_filled.any():
        raise ValueError(f"{table.file} is a review workbook in which no row has a {FINAL!r} yet")
    labels.distinct[:] = [meanings.get(fold(x), x) if isinstance(x, str) else x for x in labels.distinct]
    notes = [f"{table.file} is a review workbook; {is_filled.sum():,} of its {len(table):,} rows are coded."]
    if skipped := audits[~is_filled].sum():
        notes.append(
            f"{table.file}: audit rows without a final code: {skipped:,} of {audits.sum():,}. If they were "
            "skipped for being hard, a promise that rests on the others is too hopeful."
        )
    filled = np.flatnonzero(is_filled)
    return filled, labels.take(filled), audits[filled], notes


def _audits(table: Table) -> np.ndarray:
    counts = []
    for line, cell in zip(table.lines, table.texts([AUDIT]), strict=True):
        if (number := as_number(cell or "0")) is None or number > 10**6 or number % 1:
            raise ValueError(
                f"{table.file}, line {line}: {AUDIT!r} holds {quote(cell)}, which is no count of rows; "
                "restore what the workbook had"
            )
        counts.append(int(number))
    return np.array(counts, np.int64)
