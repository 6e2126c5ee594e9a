"""A command's arguments and files, checked before the seconds that torch takes to load."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hierloss._classifier.folder import columns_of, open_folder
from hierloss._data.columns import TREE_OPTIONS, Columns, RowFile, as_names, open_rows, refuse_for_sets
from hierloss._office.workbook import is_workbook
from hierloss._settings import (
    DataSettings,
    TableOptions,
    TextData,
    as_list,
    check_answer_options,
    check_min_level,
)
from hierloss._tables.table import Table
from hierloss._tables.writers import check_output

_INPUTS = ("file", "taxonomy", "examples", "labels_file")


def answer_options(arguments: Namespace) -> dict[str, Any]:
    """Those that all commands which answer rows share."""
    names = ("precision", "confidence_level", "min_level", "leaves_only", "non_answers")
    return {name: getattr(arguments, name) for name in names}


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
    if columns.sets:
        if arguments.command == "review":
            raise ValueError("review does not work with a model of sets of labels")
        refuse_for_sets({name: getattr(arguments, name) for name in TREE_OPTIONS if name in arguments})
    if "precision" in arguments:
        check_answer_options(arguments.precision, arguments.confidence_level, getattr(arguments, "top_k", 0))
    if "min_level" in arguments and not columns.sets:
        parents, height = json.loads((folder / "tree.json").read_bytes())["parents"], 1
        node = parents[-1]  # the last node is one of the deepest
        while node:
            node, height = parents[node], height + 1
        check_min_level(arguments.min_level, height)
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


def check_training_files(data: DataSettings) -> None:
    """That a run's files are there and, for tables of texts, that they have its columns."""
    sources = {
        key: as_list(getattr(data, key, None)) for key in ("train", "val", "test", "taxonomy", "concordance")
    }
    files = {key: [Path(x).expanduser() for x in each if isinstance(x, str)] for key, each in sources.items()}
    check_files(*(file for each in files.values() for file in each))
    if isinstance(data, TextData):
        columns = Columns(as_names(data.text), as_names(data.label), "text")
        for file in filter(
            Path.is_file, files["train"] + files["val"] + files["test"]
        ):  # a pipe is read once
            open_rows(file, columns, TableOptions(data.encoding, data.quoting), labelled=True)
