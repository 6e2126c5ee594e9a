"""How the review workbook looks, and what it remembers of its month."""

import base64
import json
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hierloss._data.columns import (
    AUDIT,
    AUDIT_SIZE,
    FINAL,
    MEANINGS,
    MONTH,
    OUTLOOK,
    PASSED,
    SUGGESTIONS,
    UNCODABLE,
    is_review,
)
from hierloss._tables.output import Output
from hierloss._tables.source import Source
from hierloss._tables.spelling import as_number, fold
from hierloss._tables.table import Table, cell_text, python_values
from hierloss._tables.writers import check_fits, new_sheet

WHY, REPEATS, LINES, KEY = "why flagged", "rows like this", "on lines", "key of the rows"
AUDIT_ONLY, MANY_ROWS = "audit only", "many rows"  # why a line is there although its answer passed
EXAMPLES = [f"similar row {k}" for k in range(1, 4)]
_SHEET, _LEDGER = "Review", "Month"
_CHUNK = 30_000  # characters of a cell
_WIDTHS = {FINAL: 36, WHY: 15, REPEATS: 9, AUDIT: 9, LINES: 14}
# The dropdown still offers all suggestions. The others would show which lines are the audit's.
_HIDDEN = [*SUGGESTIONS[3:], *MEANINGS, WHY, AUDIT, AUDIT_SIZE, PASSED, KEY, MONTH, OUTLOOK]
_HELP = f"Pick a suggestion, or type any code. Fill in every line, with {UNCODABLE} if it cannot be coded."


class Ledger(NamedTuple):
    """What `merge` must know of the month, without the model. It is kept on a hidden sheet."""

    labels: dict[str, Any]  # the `to_dict` of the tree or the graph
    sets: bool
    label_sep: str | None
    partial_labels: bool
    header: list[str]  # the month's columns
    inputs: list[str]  # those that decide a row's answer
    fingerprint: int  # of all rows' keys
    recalled: dict[str, str]  # by key, `archive` or `ruling` for the rows that the model did not decide

    @staticmethod
    def read(file: Path) -> "Ledger":
        """Of a file that has been opened as a table, and so is within the limits on a workbook's size."""
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with Source(file).binary() as stream:
                book = CalamineWorkbook.from_filelike(stream)
                cells = book.get_sheet_by_name(_LEDGER, load_merged_cells=False).to_python()
            return Ledger(**json.loads(base64.b64decode("".join(str(row[0])[1:] for row in cells))))
        except (CalamineError, ValueError, TypeError):
            raise ValueError(
                f"{file} lacks the hidden sheet {_LEDGER!r} as `hierloss review` wrote it, which has the "
                "taxonomy and tells the month; give the workbook itself, saved as .xlsx"
            ) from None

    def cells(self) -> list[str]:
        text = base64.b64encode(json.dumps(self._asdict()).encode()).decode()
        return [f"x{text[at : at + _CHUNK]}" for at in range(0, len(text), _CHUNK)]  # never a formula


def keys_of(table: Table, columns: Sequence[str]) -> list[str]:
    """A hash of each row's cells in these columns, which survives being saved in another form."""

    def plain(cell: str) -> str:
        cell = fold(cell).lstrip("'")  # which guards a formula in CSV
        return cell if (number := as_number(cell.replace(",", "."))) is None else str(number.normalize())

    rows = zip(*(map(plain, table.texts([name])) for name in columns), strict=True)
    return [f"k{blake2b(ascii(row).encode(), digest_size=8).hexdigest()}" for row in rows]


def fingerprint_of(keys: Sequence[str]) -> int:
    """The same in any order."""
    return sum(int(key[1:], 16) for key in keys)


def check_review(table: Table, inputs: list[str] | None, audit: int) -> None:
    """Refuse what cannot make a workbook, before any row is coded. `inputs` are the table's input columns."""
    if audit < 0:
        raise ValueError(f"audit is a number of rows, from 0 up; got {audit}")
    if inputs is None or is_review(table):
        what = "a review workbook already" if inputs else "no table with named columns"
        raise ValueError(f"{table.file} is {what}; give the table of the rows to code")
    if clash := next(filter(None, map(table.find, [*_WIDTHS, *EXAMPLES, *SUGGESTIONS, *_HIDDEN])), None):
        raise ValueError(
            f"{table.file} has a column {clash!r}, which the workbook needs for itself; rename it"
        )


def write_workbook(
    output: Output,
    table: Table,
    first: list[str],
    added: pd.DataFrame,
    ledger: Ledger,
    shown: Sequence[str] | None,
) -> None:
    """One sheet: the table's columns `first`, which stay in view, then the `added` ones, then its others.

    If those that are `shown` are named, the others are left out, or hidden if they are among the `first`.
    """
    check_fits([table])
    own = list(zip(table.header, map(python_values, table.typed or table.cells.columns), strict=True))
    leading = list(dict.fromkeys(table.header.index(table.column(name)) for name in first))
    seen = table.header if shown is None else list(map(table.column, shown))
    hidden = [*_HIDDEN, *(table.header[at] for at in leading if table.header[at] not in seen)]
    columns = [own[at] for at in leading] + [(str(name), cells.tolist()) for name, cells in added.items()]
    columns += [column for at, column in enumerate(own) if at not in leading and column[0] in seen]
    header, hint = [name for name, _ in columns], _HELP
    if ledger.label_sep:
        hint = f"Type all of the row's labels, with {ledger.label_sep} between them, or [] if it has none."

    with output.draft() as draft, new_sheet(draft, _SHEET) as (book, sheet, write):
        plain = {"valign": "top", "text_wrap": True}
        styles = {name: book.add_format(plain | extra) for name, extra in _STYLES.items()}
        for at, (name, cells) in enumerate(columns):
            width = _WIDTHS.get(name) or min(
                max([8, len(name), *(len(cell_text(x)) for x in cells[:500])]) + 2, 38
            )
            sheet.set_column(at, at, width, styles.get(name, styles["cell"]), {"hidden": name in hidden})
            write(0, at, name, styles["header"])
            if name == FINAL:
                sheet.data_validation(0, at, 0, at, {"validate": "any", "input_message": hint})
        sheet.freeze_panes(1, len(leading) + 1 if len(leading) <= 2 else 0)
        sheet.autofilter(0, 0, len(table), len(columns) - 1)
        if len(table):
            _add_dropdown(sheet, len(table), header.index(FINAL), header.index(SUGGESTIONS[0]))
        for row, cells in enumerate(zip(*(cells for _, cells in columns), strict=True), 1):
            for at, value in enumerate(cells):
                write(row, at, value, None)
        (month := book.add_worksheet(_LEDGER)).hide()
        for row, cell in enumerate(ledger.cells()):
            month.write_string(row, 0, cell)


def _add_dropdown(sheet: Any, rows: int, column: int, source: int) -> None:
    """Its source is cells of the same row, so it stays right when the rows are sorted."""
    from xlsxwriter.utility import xl_col_to_name

    start, end = map(xl_col_to_name, (source, source + len(SUGGESTIONS) - 1))
    options = {"validate": "list", "source": f"=${start}2:${end}2", "show_error": False}
    sheet.data_validation(1, column, rows, column, options)


_STYLES: dict[str, dict[str, Any]] = {
    "cell": {},
    REPEATS: {"align": "center"},
    "header": {"bold": True, "bg_color": "#1f5f99", "font_color": "#ffffff"},
    FINAL: {"num_format": "@", "bg_color": "#fdf3dc"},  # as text, so that a typed code keeps its zeros
}
