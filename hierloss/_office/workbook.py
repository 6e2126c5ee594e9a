"""How the review workbook looks."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import pandas as pd

from hierloss._data.columns import AUDIT, AUDIT_SIZE, FINAL, MEANINGS, SUGGESTIONS, is_review
from hierloss._tables.table import Table
from hierloss._tables.writers import atomic_file, check_fits, new_sheet, python_values

WHY, REPEATS, LINES = "why flagged", "rows like this", "on lines"
EXAMPLES = [f"similar row {k}" for k in range(1, 4)]
_SHEET = "Review"
_WIDTHS = {FINAL: 36, WHY: 15, REPEATS: 9, AUDIT: 9, LINES: 14}
_HIDDEN = [*SUGGESTIONS[3:], *MEANINGS, AUDIT_SIZE]  # the dropdown still offers all suggestions
_HELP = {
    FINAL: "Pick a suggestion, or type any code. Leave it empty only if the row cannot be coded.",
    AUDIT: "Rows with a number here are a random sample that checks the model. Code all of them with care.",
}


def is_workbook(file: Path) -> bool:
    """Whether a file is one that `write_workbook` wrote, by the name of its sheet."""
    with suppress(OSError, KeyError, BadZipFile), ZipFile(file) as book:
        return f'name="{_SHEET}"'.encode() in book.read("xl/workbook.xml")
    return False


def check_review(table: Table, inputs: list[str] | None, file: Path, audit: int, *, overwrite: bool) -> None:
    """Refuse what cannot make a workbook, before any row is coded. `inputs` are the table's input columns."""
    if file.exists() and not overwrite:
        raise FileExistsError(
            f"{file} exists, and may hold coders' work; name another, or say to overwrite it"
        )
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
    file: Path, table: Table, first: list[str], added: pd.DataFrame, label_sep: str | None
) -> None:
    """One sheet: the table's columns `first`, which stay in view, then the `added` ones, then its others."""
    check_fits([table])
    own = list(zip(table.header, map(python_values, table.typed or table.cells.columns), strict=True))
    leading = list(dict.fromkeys(table.header.index(table.column(name)) for name in first))
    columns = [own[at] for at in leading] + [(str(name), cells.tolist()) for name, cells in added.items()]
    columns += [column for at, column in enumerate(own) if at not in leading]
    header, hints = [name for name, _ in columns], dict(_HELP)
    if label_sep:
        hints[FINAL] = f"Type all of the row's labels, with {label_sep} between them, or [] if it has none."

    with atomic_file(file) as draft, new_sheet(draft, _SHEET) as (book, sheet, write):
        plain = {"valign": "top", "text_wrap": True}
        styles = {name: book.add_format(plain | extra) for name, extra in _STYLES.items()}
        for at, (name, cells) in enumerate(columns):
            width = _WIDTHS.get(name) or min(max([8, len(name), *(len(str(x)) for x in cells[:500])]) + 2, 38)
            sheet.set_column(at, at, width, styles.get(name, styles["cell"]), {"hidden": name in _HIDDEN})
            write(0, at, name, styles["header"])
            if name in hints:
                sheet.data_validation(0, at, 0, at, {"validate": "any", "input_message": hints[name]})
        sheet.freeze_panes(1, len(leading) + 1 if len(leading) <= 2 else 0)
        sheet.autofilter(0, 0, len(table), len(columns) - 1)
        if len(table):
            _add_dropdown(sheet, len(table), header.index(FINAL), header.index(SUGGESTIONS[0]))
        for row, cells in enumerate(zip(*(cells for _, cells in columns), strict=True), 1):
            for at, value in enumerate(cells):
                write(row, at, value, None)


def _add_dropdown(sheet: Any, rows: int, column: int, source: int) -> None:
    """Its source is cells of the same row, so it stays right when the rows are sorted."""
    from xlsxwriter.utility import xl_col_to_name

    start, end = map(xl_col_to_name, (source, source + len(SUGGESTIONS) - 1))
    options = {"validate": "list", "source": f"=${start}2:${end}2", "show_error": False}
    sheet.data_validation(1, column, rows, column, options)


_STYLES: dict[str, dict[str, Any]] = {
    "cell": {},
    REPEATS: {"align": "center"},
    AUDIT: {"align": "center"},
    "header": {"bold": True, "bg_color": "#1f5f99", "font_color": "#ffffff"},
    FINAL: {"num_format": "@", "bg_color": "#fdf3dc"},  # as text, so that a typed code keeps its zeros
}
