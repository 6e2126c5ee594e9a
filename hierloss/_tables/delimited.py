"""Delimited text into rows of cells, and where a table's header is."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hierloss._tables.source import MAX_CELL, Row, Source, long_cell
from hierloss._tables.spelling import fold

SEPARATORS = "\t,;|"
WHOLE_LINE = "\uffff"  # a separator that no text holds
HEADER_WITHIN = 30  # rows
_LONGEST_LINE = 50 * MAX_CELL
DIALECTS: dict[str, dict[str, Any]] = {  # by the value of the option `quoting`
    "double": {},
    "spaced": {"skipinitialspace": True},
    "backslash": {"escapechar": "\\", "doublequote": False},
    "none": {"quoting": csv.QUOTE_NONE},
}


class Misquoted(ValueError):
    """The text does not split into rows under the quoting that was tried."""


def quotings(sep: str) -> list[str]:
    """The ways of quoting to try, in order. Quotes may be plain text only where the separator is rare."""
    return ["double", "spaced", "none" if sep in ("\t", WHOLE_LINE) else "backslash"]


def split_rows(source: Source, sep: str, quoting: str, *, guessed: bool = False) -> Iterator[Row]:
    """Each row with the line that it starts on. If the quoting is `guessed`, a runaway quote is refused."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    reader = csv.reader(_lines_within_limit(source), delimiter=sep, strict=True, **DIALECTS[quoting])
    line = 1
    try:
        for cells in reader:
            if guessed and reader.line_num > line and _swallows_rows(cells, sep):
                raise ValueError(
                    f'{source.file}, line {line}: a quote (") runs on to line {reader.line_num}, over what '
                    "look like rows of their own; set quoting to none if they are, or to double if they are "
                    "one cell (--quoting; in a run, data.quoting= or data.taxonomy_options.quoting=)"
                )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise long_cell(source.file, line) from None
        raise Misquoted(
            f'{source.file}, line {line}: a cell opens with a quote (") and does not end with one; '
            "put the whole cell in quotes and double those inside it"
        ) from None


def _lines_within_limit(source: Source) -> Iterator[str]:
    for at, line in enumerate(source.lines(_LONGEST_LINE), 1):
        if len(line) == _LONGEST_LINE:
            raise long_cell(source.file, at)
        yield line


def _swallows_rows(cells: list[str], sep: str) -> bool:
    """Whether each line of a row would be a whole row by itself, if quotes meant nothing."""
    lines = [line for line in sep.join(cells).splitlines() if line.strip()]
    spanning = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
    whole = all(line.count(sep) == len(cells) - 1 for line in lines)
    return whole and len(cells) > 1 and len(lines) > 1 and sep + " " not in spanning


def split_head(lines: Iterable[str], sep: str) -> list[list[str]]:
    """A lenient reading of the first lines, good enough to choose a separator by."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    return list(csv.reader((line[:100_000] for line in lines), delimiter=sep, skipinitialspace=True))


def find_layout(source: Source, expect: Sequence[str]) -> tuple[str, int]:
    """The separator of a table, and the number of rows above its header."""
    readings = {sep: split_head(source.head, sep) for sep in SEPARATORS}
    named = {sep: header for sep, rows in readings.items() if (header := named_header(rows, expect))}
    if named:
        scores = {sep: (found, len(readings[sep][at])) for sep, (found, at) in named.items()}
        sep = max(scores, key=scores.__getitem__)
        _, at = named[sep]
        return (sep if len(readings[sep][at]) > 1 else WHOLE_LINE), at

    fits = {}
    for sep, rows in readings.items():
        at = widest_header(rows)
        if at < len(rows) and len(rows[at]) > 1:
            share = _share_as_wide(rows[at:])
            titled = any(filled(row) for row in rows[:at])
            prose = sum(line.count(sep + " ") * 2 - line.count(sep) for line in source.head) > 0
            if not titled or (share == 1 and not prose and len(rows) > at + 1):
                fits[sep, at] = (share, len(rows[at]))
    if fits:
        return max(fits, key=fits.__getitem__)
    return WHOLE_LINE, next(at for at, line in enumerate(source.head) if line.strip())


def named_header(rows: Sequence[Sequence[str]], expect: Sequence[str]) -> tuple[int, int] | None:
    """For the row with the most expected names, how many it holds and its index; `None` if none has any."""
    wanted = set(map(fold, expect))
    best, widest_above = None, 0
    for at, row in enumerate(rows[:HEADER_WITHIN]):
        found, width = len(wanted.intersection(map(fold, row))), filled(row)
        # Below rows that are as full as this one, a single match is a value and not a header.
        set_apart = width > widest_above or width == 1 == widest_above or not filled(rows[at - 1])
        if found > (best[0] if best else 0) and (set_apart or found > 1):
            best = found, at
        widest_above = max(widest_above, width)
    return best


def widest_header(rows: Sequence[Sequence[str]]) -> int:
    """The index of the first row that is about as full as most; those above it are titles."""
    widths = [filled(row) for row in rows]
    usual = Counter(filter(None, widths)).most_common(1)
    least = min(usual[0][0], max(2, usual[0][0] // 2 + 1)) if usual else 0
    return next((at for at, width in enumerate(widths) if width >= least), 0)


def filled(cells: Iterable[str]) -> int:
    """How many of the cells hold more than white space."""
    return sum(1 for cell in cells if cell.strip())


def _share_as_wide(rows: Sequence[Sequence[str]]) -> float:
    """The share of the non-empty rows that have as many cells as the first."""
    widths = [len(row) for row in rows if filled(row)] or [0]
    widths = widths[:-1] if len(widths) > 100 else widths  # the last row of a sample may be cut
    return widths.count(widths[0]) / len(widths)
