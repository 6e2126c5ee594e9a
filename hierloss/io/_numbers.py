"""Columns of text into numbers, however a spreadsheet's locale wrote them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hierloss.io._spelling import quote, tidy
from hierloss.io._tables import Table

_EXPONENT = r"([eE][-+]?[0-9]+)?"
_NOTATIONS = {  # by decimal mark
    ".": re.compile(rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([, '’][0-9]{{3}})+)(\.[0-9]*)?|\.[0-9]+){_EXPONENT}"),
    ",": re.compile(rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([. '’][0-9]{{3}})+)(,[0-9]*)?|,[0-9]+){_EXPONENT}"),
}
_TRUTH = {"true": "1", "false": "0"}


def read_numbers(table: Table, columns: Sequence[str]) -> np.ndarray:
    """The finite float32 values `[rows, columns]` of these columns."""
    values = np.empty((len(table), len(columns)), np.float32)
    try:
        for at, name in enumerate(columns):
            values[:, at] = pc.cast(table.cells[name], pa.float32()).to_numpy()
    except pa.ArrowInvalid:
        mark = _decimal_mark(table, columns)
        for at, name in enumerate(columns):
            cells = table.cells[name].combine_chunks().dictionary_encode()
            numbers = [_number(_plain(text), mark) for text in cells.dictionary.to_pylist()]
            with np.errstate(over="ignore"):
                values[:, at] = np.array(numbers)[cells.indices.to_numpy()]
    if not (finite := np.isfinite(values)).all():
        row, at = divmod(int(finite.argmin()), len(columns))
        text = table.cells[columns[at]][row].as_py()
        problem = f"{quote(text)} is not a finite number" if text.strip() else "the cell is empty"
        raise ValueError(
            f"{table.file}, line {table.lines[row]}, column {columns[at]!r}: {problem}; "
            "give a number, or leave this column out of the features"
        )
    return values


def _decimal_mark(table: Table, columns: Sequence[str]) -> str:
    """The one decimal mark of the table. `1,234` could have either, so another cell must settle it."""
    cells: dict[str, str] = {}  # where the first cell is that only this mark, or both, can read
    for name in columns:
        for text in table.cells[name].unique().to_pylist():
            plain = _plain(text)
            marks = "".join(mark for mark, notation in _NOTATIONS.items() if notation.fullmatch(plain))
            if marks not in cells and (len(marks) == 1 or "," in plain):
                line = table.lines[pc.index(table.cells[name], text).as_py()]
                cells[marks] = f"line {line}, column {name!r}: {quote(text)}"
    if "." in cells and "," in cells:
        raise ValueError(
            f"{table.file} mixes decimal commas ({cells[',']}) and points ({cells['.']}); use one"
        )
    if ".," in cells and "." not in cells and "," not in cells:
        raise ValueError(
            f"{table.file}, {cells['.,']} could have a decimal comma or a thousands separator; "
            "save the numbers with a decimal point and no separators"
        )
    return "," if "," in cells else "."


def _plain(text: str) -> str:
    return _TRUTH.get(text.strip().lower()) or tidy(text).replace("−", "-")


def _number(text: str, mark: str) -> float:
    if not _NOTATIONS[mark].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(",", "."))
