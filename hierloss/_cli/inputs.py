"""A command's arguments and files, checked before the seconds that torch takes to load."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hierloss._classifier.folder import columns_of, open_folder
from hierloss._data.columns import Columns, RowFile, open_rows
from hierloss._office.workbook import is_workbook
from hierloss._settings import (
    AnswerOptions,
    TableOptions,
    check_min_level,
    not_for_sets,
)
from hierloss._tables.table import Table
from hierloss._tables.writers import check_output

_INPUTS = ("file", "taxonomy", "examples", "labels_file")


def answer_keywords(arguments: Namespace) -> dict[str, Any]:
    """Those of `Classifier.predict` that the command has flags for, but `within`."""
    names = ("precision", "confidence_level", "min_level", "leaves_only", "top_k", "non_answers")
    return {name: getattr(arguments, name) for name in names if name in arguments}


def answer_options(arguments: Namespace) -> AnswerOptions:
    return AnswerOptions(**answer_keywords(arguments), uses_within=bool(arguments.within))


def table_options(arguments: Namespace) -> TableOptions:
    return TableOptions(arguments.encoding, arguments.quoting)


def check_files(*files: Path | None) -> None:
    for file in filter(None, files):
        if not file.exists():
            raise FileNotFoundError(f"there is no file {file}")


def check_outputs(arguments: Namespace, output: Path, *suffixes: str) -> None:
    """Refuse a file that cannot be written, or that is one of the command's inputs."""
    check_output(output, *[suffixes] if suffixes else [])
    for file in filter(None, (getattr(arguments, name, None) for name in _INPUTS)):
        if output.exists() and file.exists() and output.samefile(file):
            raise ValueError(f"{output} is the input; write to another file")
    if arguments.command != "review" and output.is_file() and is_workbook(output):
        raise FileExistsError(f"{output} is a review workbook, and may hold coders' work; name another file")


def check_new_columns(arguments: Namespace, table: Table, names: Sequence[Any]) -> None:
    for name in names:
        if (clash := table.find(arguments.prefix + name)) is not None:
            raise ValueError(
                f"{table.file} already has a column {clash!r}; add --prefix, as in --prefix model_"
            )


def model_columns(arguments: Namespace) -> Columns:
    """The columns that the model is to read, once the options are known to suit it."""
    folder, manifest = open_folder(arguments.model, verify=["tree.json"])
    columns = columns_of(manifest)
    options = answer_options(arguments)
    if columns.sets:
        options.check_for_sets()
        if getattr(arguments, "summary", None):
            raise not_for_sets("summary")
    elif options.min_level != 1:
        parents = json.loads((folder / "tree.json").read_bytes())["parents"]
        node, height = parents[-1], 1  # the last node is one of the deepest
        while node:
            node, height = parents[node], height + 1
        check_min_level(options.min_level, height)
    text = arguments.text if columns.kind == "text" else None
    return columns._replace(
        inputs=text or columns.inputs, label=getattr(arguments, "label", None) or columns.label
    )


def open_input(arguments: Namespace, columns: Columns, *, labelled: bool, keep: bool) -> RowFile:
    try:
        file = open_rows(arguments.file, columns, table_options(arguments), labelled=labelled, keep=keep)
    except ValueError as error:
        if columns.kind == "text" and any(
            f"no column {name!r}" in str(error) for name in columns.inputs or ()
        ):
            raise ValueError(f"{error}; name the text column with --text") from None
        raise
    if arguments.within:
        file.table.empty.column(arguments.within)
    return file
