"""Delimited text into rows of cells: its separator and quoting, and where a table's header is."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hierloss._tables.source import MAX_CELL, Row, Source, long_cell
from hierloss._tables.spelling import fold

SEPARATORS = "\t,;|"
WHOLE_LINE = "\uffff"  # a separator that no text holds
HEADER_WITHIN = 30  # rows
_LONGEST_LINE = 50 * MAX_CELL
DIALECTS: dict[str, dict[str, Any]] = {  # by the value of the option `quoting`
    "double": {},
    "spaced": {"skipinitialspace": True},
    "backslash": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE},
}
_PLAIN_BACKSLASH = re.compile(r'\\\\(?="(?:[\t,;|\r\n]|$))|\\(?!")')  # any that does not escape a quote
T = TypeVar("T")


class Misquoted(ValueError):
    """The text does not split into rows under the quoting that was tried."""


def first_that_splits(read: Callable[[str], T], source: Source, sep: str, quoting: str | None) -> T:
    """`read(quoting)`, by default under the first way of quoting that fits."""
    # Quotes may be plain text only where the separator is rare, and the first cell has none.
    may_be_plain = sep in ("\t", WHOLE_LINE) and not source.head[0].startswith('"')
    ways, errors = ["double", "spaced", "none" if may_be_plain else "backslash"], []
    if any(re.match(f'[^"]*{re.escape(sep)} +"', line) for line in source.head[:2]):
        ways.remove("double")  # which would take a quote after a space for text
    for way in [quoting] if quoting else ways:
        try:
            return read(way)
        except Misquoted as error:
            errors.append(error)
    raise ValueError(*errors[0].args)


def split_rows(source: Source, sep: str, quoting: str, *, guessed: bool = False) -> Iterator[Row]:
    """Each row with the line that it starts on. If the quoting is `guessed`, a runaway quote is refused."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    lines = _lines_within_limit(source)
    if quoting == "backslash":
        lines = (_PLAIN_BACKSLASH.sub(lambda found: 2 * found[0], text) for text in lines)
    reader, line = csv.reader(lines, delimiter=sep, strict=True, **DIALECTS[quoting]), 1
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


def _split_head(lines: Iterable[str], sep: str, *, spaced: bool = True) -> list[list[str]]:
    """A lenient reading of the first lines, good enough to choose a separator by."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    return list(csv.reader((line[:100_000] for line in lines), delimiter=sep, skipinitialspace=spaced))


def find_separator(lines: Sequence[str], expect: Sequence[str] = (), *, phrases: bool = False) -> str:
    """What parts the cells of these lines: the mark that sets `expect`ed names apart, or else most rows.

    With `phrases`, the lines are known to hold text in which a comma with a space after it is a comma.
    """
    named, fits = {}, {}
    for sep in SEPARATORS:
        if header := named_header(rows := _split_head(lines, sep), expect):
            named[sep] = header[0], len(rows[header[1]])
        rows = [row for row in _split_head(lines, sep, spaced=False) if filled(row)]
        if not (split := [row for row in rows if len(row) > 1]):
            continue
        # Of the rows that it splits, `tight` have no space after it, and `even` have the usual width.
        tight = sum(
            sep in "\t|" or not all(x.startswith(" ") and x[1:2] != '"' for x in row[1:]) for row in split
        )
        width, even = Counter(map(len, split)).most_common(1)[0]
        nearly_all = min(0.9 * len(rows), max(len(rows) - 2, 2))
        if sep == "\t":
            fit = 3 * len(split) > len(rows)
        elif phrases:
            fit = min(tight, even) >= nearly_all and (len(split) == 1 or len({row[0] for row in split}) > 1)
        else:
            fit = tight >= 0.4 * len(rows) or len(split) >= 0.8 * len(rows)
        if fit:
            fits[sep] = (sep == "\t" and tight >= nearly_all, tight / len(rows), even / len(rows), width)
    if named:
        sep = max(named, key=named.__getitem__)
        return sep if named[sep][1] > 1 else WHOLE_LINE
    return max(fits, key=fits.__getitem__, default=WHOLE_LINE)


def find_layout(source: Source, expect: Sequence[str]) -> tuple[str, int]:
    """The separator of a table, and the number of rows above its header."""
    sep = find_separator(source.head, expect)
    rows = _split_head(source.head, sep)
    if named := named_header(rows, expect):
        return sep, named[1]
    at, first = widest_header(rows), next((at for at, row in enumerate(rows) if filled(row)), 0)
    # Under a title, only even rows of tight cells make a table; otherwise the title heads a single column.
    widths = [len(row) for row in rows[at:100] if filled(row)]
    is_prose = sum(line.count(sep + " ") * 2 - line.count(sep) for line in source.head) > 0
    if at == first or (len(set(widths)) == 1 < len(widths) and not is_prose):
        return (sep if len(rows[at]) > 1 else WHOLE_LINE), at
    return WHOLE_LINE, first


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
