"""Delimited text into rows of cells, and where a table's header is."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hierloss.io._source import Row, Source
from hierloss.io._spelling import fold

MAX_CELL = 1_000_000
SEPARATORS = "\t,;|"
WHOLE_LINE = "\uffff"  # a separator that no text holds
_TITLE_ROWS = 30


class Misquoted(ValueError):
    """The text does not split into rows under the quoting rules that were tried."""


def split_rows(source: Source, sep: str, **dialect: Any) -> Iterator[Row]:
    """Each row with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    reader = csv.reader(source.open(), delimiter=sep, strict=True, **dialect)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise long_cell(source, line) from None
        raise Misquoted(
            f'{source.file}, line {line}: a cell opens with a quote (") and does not end with one; '
            "put the whole cell in quotes and double those inside it"
        ) from None


def long_cell(source: Source, line: int) -> ValueError:
    return ValueError(
        f"{source.file}, line {line}: a cell is longer than the limit of {MAX_CELL:,} characters; "
        "shorten it, or look for a quote that is never closed"
    )


def split_head(lines: Iterable[str], sep: str) -> list[list[str]]:
    """A lenient reading of the first lines, good enough to choose a separator by."""
    return list(csv.reader((line[:100_000] for line in lines), delimiter=sep, skipinitialspace=True))


def find_layout(source: Source, expect: Sequence[str]) -> tuple[str, int]:
    """The separator of a table, and the number of rows above its header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    readings = {sep: split_head(source.head, sep) for sep in SEPARATORS}
    named = {sep: header for sep, rows in readings.items() if (header := named_header(rows, expect))}
    if named:
        sep = max(named, key=lambda sep: (named[sep][0], len(readings[sep][named[sep][1]])))
        at = named[sep][1]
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
    """How many expected names the best row holds, and its index."""
    wanted = set(map(fold, expect))
    best, widest_above = None, 0
    for at, row in enumerate(rows[:_TITLE_ROWS]):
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
    return sum(1 for cell in cells if cell.strip())


def _share_as_wide(rows: Sequence[Sequence[str]]) -> float:
    widths = [len(row) for row in rows if filled(row)] or [0]
    widths = widths[:-1] if len(widths) > 100 else widths  # the last row of a sample may be cut
    return widths.count(widths[0]) / len(widths)
