"""A workbook into the rows of its sheets.

calamine reads the values. It fills the whole rectangle that a sheet spans, gives an error as an empty cell
and has no number formats, so the XML of an xlsx file is surveyed first.
"""

import io
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from hierloss._tables.source import DAMAGED, Source, check_cells, check_size
from hierloss._tables.table import Formatted, TypedRow, int_if_whole

_CELL = re.compile(  # a cell with content: its prefix, column, row, style, type and content
    rb'<(\w+:|)c(?=[\s>])(?:(?=[^>]*?\sr="([A-Z]{1,3})(\d{1,8})")|)(?:(?=[^>]*?\ss="(\d+)")|)'
    rb'(?:(?=[^>]*?\st="(\w+)")|)[^<>]*(?<!/)>'
    rb"((?:[^<]++|<(?!/?\1c[\s>/]))*+)</\1c>"
)
_VALUE, _FORMULA = re.compile(rb"<(?:\w+:)?[vt](?:\s[^<>]*)?>([^<]+)"), re.compile(rb"<(?:\w+:)?f[\s>/]")


class Sheet(NamedTuple):
    """A sheet's rows, in which an empty cell is `None` and a merged one stands in each of its rows."""

    rows: list[TypedRow]
    broken: dict[tuple[int, int], str]  # by line and place in the row: a cell without a value, as `B7 (#N/A)`


def read_sheets(source: Source) -> dict[str, Sheet]:
    """Each visible sheet that holds anything."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets, cells = {}, 0
    try:
        with source.binary() as stream:
            surveys, trimmed = _survey(source, stream) if zipfile.is_zipfile(stream) else ({}, stream)
            trimmed.seek(0)
            book = CalamineWorkbook.from_filelike(trimmed)
        for about in book.sheets_metadata:
            if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
                sheet, merged = _with_merged_cells(book, about.name)
                check_cells(source.file, cells := cells + sheet.height * sheet.width)
                if sheet.start is not None:
                    sheets[about.name] = _sheet(sheet, merged, surveys.get(about.name, _Survey()))
    except (CalamineError, ElementTree.ParseError, LookupError, *DAMAGED) as error:
        raise ValueError(f"{source.file} cannot be read as a workbook ({error}); save it again") from None
    if not sheets:
        raise ValueError(f"{source.file} is empty")
    return sheets


def note_on_broken(cells: list[str]) -> list[str]:
    listed = ", ".join(cells[:5]) + ", …" * (len(cells) > 5)
    return [f"Cells without a value, read as empty: {len(cells):,}: {listed}."] if cells else []


def _with_merged_cells(book: Any, name: str) -> tuple[Any, list[Any]]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # in an ods file
        return book.get_sheet_by_name(name, load_merged_cells=False), []
    return sheet, sheet.merged_cell_ranges


def _sheet(sheet: Any, merged: list[Any], survey: "_Survey") -> Sheet:
    top, left = sheet.start
    rows = [[None if cell == "" else int_if_whole(cell) for cell in row] for row in sheet.to_python()]
    for line, column, number_format in survey.formats:
        with suppress(IndexError):
            if (value := (row := rows[line - 1 - top])[column - 1 - left]) is not None:
                row[column - 1 - left] = Formatted(value, number_format)
    for (first, column), (last, _) in merged:
        if top <= first < top + len(rows) and left <= column < left + len(rows[0]):
            for row in rows[first + 1 - top : last + 1 - top]:
                row[column - left] = rows[first - top][column - left]
    broken = {(line, column - 1 - left): what for (line, column), what in survey.broken.items()}
    return Sheet(list(enumerate(rows, top + 1)), broken)


@dataclass
class _Survey:
    """What one sheet of an xlsx file holds. Lines and columns count from 1."""

    size: int = 0  # of its texts, each time that they are used
    lines: set[int] = field(default_factory=set)  # that hold more than white space
    columns: set[bytes] = field(default_factory=set)
    blanks: list[tuple[int, int, tuple[int, int]]] = field(default_factory=list)  # with their span in the XML
    broken: dict[tuple[int, int], str] = field(default_factory=dict)
    formats: list[tuple[int, int, Any]] = field(default_factory=list)

    def add(self, cell: re.Match[bytes], strings: list[str], formats: dict[bytes, Any]) -> None:
        _, column, row, style, kind, content = cell.groups(b"")
        value: Any = b"".join(_VALUE.findall(content))
        if kind == b"s" and value.isdigit():
            value = strings[int(value)]
        self.size += len(value)
        if not row:
            return
        if kind == b"e" or (not value and kind != b"str" and _FORMULA.search(content)):
            what = value[:20].decode(errors="replace") or "a formula that was never calculated"
            self.broken[int(row), _column_number(column)] = f"{(column + row).decode()} ({what})"
        elif not value or value.isspace():
            self.blanks.append((int(row), _column_number(column), cell.span()))
            return
        elif style in formats:
            self.formats.append((int(row), _column_number(column), formats[style]))
        self.lines.add(int(row))
        self.columns.add(column)


def _survey(source: Source, stream: IO[bytes]) -> tuple[dict[str, _Survey], IO[bytes]]:
    """A survey of each sheet by name, and the workbook without the blank cells outside a sheet's content."""
    archive = zipfile.ZipFile(stream)
    check_size(source.file, sum(part.file_size for part in archive.infolist()))
    if "xl/workbook.xml" not in archive.namelist():
        return {}, stream
    parts, cells = _sheet_parts(archive), 0
    for part in parts.values():
        with archive.open(part) as xml:
            for block in iter(partial(xml.read, 2**22), b""):
                check_cells(source.file, cells := cells + block.count(b"</c>"))

    strings, surveys, trimmed, cells, size = _shared_strings(archive), {}, {}, 0, 0
    formats = _number_formats(archive)
    for name, part in parts.items():
        data, survey = archive.read(part), _Survey()
        for cell in _CELL.finditer(data):
            survey.add(cell, strings, formats)
        check_size(source.file, size := size + survey.size)
        first, last = (end(survey.columns, key=_column_number, default=b"") for end in (min, max))
        lines = range(min(survey.lines, default=1), max(survey.lines, default=0) + 1)
        columns = range(_column_number(first), _column_number(last) + 1)
        cells += len(lines) * len(columns)
        check_cells(source.file, cells, last=f"row {lines.stop - 1:,} and column {last.decode()}")
        if cuts := [span for line, at, span in survey.blanks if line not in lines or at not in columns]:
            starts, ends = zip(*cuts, strict=True)
            trimmed[part] = b"".join(data[a:b] for a, b in zip([0, *ends], [*starts, None], strict=True))
        surveys[name] = survey
    if trimmed:
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
            for part in archive.namelist():
                copy.writestr(part, trimmed.get(part) or archive.read(part))
    return surveys, stream


def _sheet_parts(archive: zipfile.ZipFile) -> dict[str, str]:
    """Where in the archive each visible sheet is."""
    names = {name.lower(): name for name in archive.namelist()}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): str(PurePosixPath("/xl", link.get("Target", "")))[1:] for link in links}
    return {
        sheet.get("name", ""): names[targets[link].lower()]
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
        for key, link in sheet.items()
        if key.endswith("}id") and sheet.get("state", "visible") == "visible"
    }


def _number_formats(archive: zipfile.ZipFile) -> dict[bytes, Any]:
    """By the number of each style that has one."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    known = {x.get("numFmtId"): x.get("formatCode", "") for x in styles.iterfind("{*}numFmts/*")}
    known |= {"2": "0.00", "4": "#,##0.00"}
    ids = (style.get("numFmtId", "0") for style in styles.iterfind("{*}cellXfs/*"))
    codes = (known[x] if x in known else int(x) for x in ids)
    return {b"%d" % at: code for at, code in enumerate(codes) if code not in (0, "General", "GENERAL")}


def _shared_strings(archive: zipfile.ZipFile) -> list[str]:
    strings = []
    for name in archive.namelist():
        if name.lower() == "xl/sharedstrings.xml":
            for _, element in ElementTree.iterparse(archive.open(name)):
                if element.tag.rpartition("}")[2] == "si":
                    strings.append("".join(element.itertext()))
                    element.clear()
    return strings


@cache
def _column_number(column: bytes) -> int:
    """The number of a column from its letters: 1 for `A`, 27 for `AA`."""
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(column)))
