"""One function per command. Each imports only what it needs."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hierloss._settings import TableOptions, TaxonomyOptions

if TYPE_CHECKING:
    from pandas import DataFrame

    from hierloss import Classifier
    from hierloss._data.rows import Columns
    from hierloss._tables.source import Source
    from hierloss._tables.table import Table
    from hierloss._taxonomies.taxonomy import Taxonomy

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def train(arguments: Namespace) -> None:
    from hierloss._cli.launch import launch

    launch(arguments)


compare = train


def predict(arguments: Namespace) -> None:
    from tqdm import tqdm

    from hierloss._data.rows import open_rows

    _check_output(arguments)
    model, columns = _model_and_columns(arguments)
    with _naming_text_flag(columns):
        table, inputs_of, _, _ = open_rows(arguments.file, columns, _table_options(arguments), labelled=False)
    options, flagged = _options(arguments) | {"top_k": arguments.top_k}, []
    _check_prefix(arguments, table.empty, model.predict([], **options))
    with tqdm(total=len(table), desc="Coding", unit=" rows", leave=False, disable=None) as bar:

        def results(part: "Table") -> "DataFrame":
            frame = model.predict(inputs_of(part), **options)
            flagged.append(int(frame["review"].sum()))
            bar.update(len(frame))
            return frame

        notes = _write(arguments, table, results, table.source)
    wrote = f"Wrote {len(table):,} rows to {arguments.output}; {sum(flagged):,} flagged for review."
    print(*table.notes, wrote, *notes, sep="\n")


def evaluate(arguments: Namespace) -> None:
    from hierloss._classifier.answers import score_table
    from hierloss._data.rows import read_rows

    model, columns = _model_and_columns(arguments)
    columns = columns._replace(label=arguments.label or columns.label)
    with _naming_text_flag(columns):
        rows = read_rows(
            arguments.file, columns, labels_file=arguments.labels_file, options=_table_options(arguments)
        )
    for note in rows.notes:
        print(note, file=sys.stderr)
    scores = model.evaluate(rows._replace(notes=()), **_options(arguments))
    print(
        json.dumps(scores, indent=2) if arguments.json else score_table(f"{len(rows.table):,} rows", scores)
    )


def check(arguments: Namespace) -> None:
    from hierloss._data.archive import find_problems
    from hierloss._data.labels import read_labels
    from hierloss._tables.reading import open_table
    from hierloss._tables.source import Source

    if arguments.output:
        _check_output(arguments)
    taxonomy = arguments.taxonomy and _taxonomy(arguments.taxonomy, arguments, encoding=None, quoting=None)
    options, label, text = _table_options(arguments), arguments.label or ["label"], arguments.text or ["text"]
    file = open_table(
        Source(arguments.file, options.encoding), label + text, quoting=options.quoting, keep=True
    )
    table, notes = file.whole(), [*([taxonomy.description] if taxonomy else []), *file.notes]
    if not (has_text := arguments.text or table.find("text")):
        notes.append("There is no column 'text', so only the labels are checked; --text names another.")
    labels = read_labels(table, label, arguments.sep)
    rows, found = find_problems(labels, table.texts(text) if has_text else None, taxonomy)
    notes.append(f"Rows with a problem: {len(rows):,} of {len(table):,}.")
    for problem, group in found.groupby("problem"):
        notes.append(f"  {problem}: {len(group):,}, as on line {group.line.iloc[0]}: {group.reason.iloc[0]}")
    if arguments.output:
        _check_prefix(arguments, table, found)
        notes += [
            f"Wrote them to {arguments.output}.",
            *_write(arguments, [table.take(rows)], lambda _: found, file.source),
        ]
    elif len(rows):
        notes.append("Add -o problems.xlsx to write them all out.")
    print(*notes, sep="\n")


def taxonomy(arguments: Namespace) -> None:
    print(_taxonomy(arguments.file, arguments).summary())


def export(arguments: Namespace) -> None:
    from hierloss import Classifier

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    Classifier.load(arguments.model, device="cpu").export(arguments.output)
    print(f"Wrote {arguments.output}.")


def _options(arguments: Namespace) -> dict[str, Any]:
    return {
        key: getattr(arguments, key) for key in ("precision", "confidence_level", "min_level", "leaves_only")
    }


def _model_and_columns(arguments: Namespace) -> tuple["Classifier", "Columns"]:
    from hierloss import Classifier

    model = Classifier.load(arguments.model, device=arguments.device)
    model.predict([], **_options(arguments))  # so that options are refused before a long file is read
    text = arguments.text if model.columns.kind == "text" else None
    return model, model.columns._replace(inputs=text or model.columns.inputs)


@contextmanager
def _naming_text_flag(columns: "Columns") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if columns.kind == "text" and any(
            f"no column {name!r}" in str(error) for name in columns.inputs or ()
        ):
            raise ValueError(f"{error}; name the text column with --text") from None
        raise


def _table_options(arguments: Namespace) -> TableOptions:
    return TableOptions(arguments.encoding, arguments.quoting)


def _taxonomy(file: Path, arguments: Namespace, **changes: Any) -> "Taxonomy":
    from hierloss._taxonomies.taxonomy import read_taxonomy

    options = {field.name: getattr(arguments, field.name) for field in fields(TaxonomyOptions)}
    return read_taxonomy(file, TaxonomyOptions(**options | changes))


def _check_output(arguments: Namespace) -> None:
    from hierloss._tables.writers import check_output

    check_output(output := arguments.output)
    for file in filter(None, (arguments.file, getattr(arguments, "taxonomy", None))):
        if output.exists() and file.exists() and output.samefile(file):
            raise ValueError(f"{output} is the input; write to another file")


def _check_prefix(arguments: Namespace, table: "Table", new: "DataFrame") -> None:
    for name in new:
        if (clash := table.find(arguments.prefix + name)) is not None:
            raise ValueError(
                f"{table.file} already has a column {clash!r}; add --prefix, as in --prefix model_"
            )


def _write(
    arguments: Namespace,
    table: Iterable["Table"],
    results: Callable[["Table"], "DataFrame"],
    source: "Source",
) -> list[str]:
    from hierloss._tables.writers import write_table

    return write_table(
        arguments.output,
        table,
        lambda part: results(part).add_prefix(arguments.prefix),
        bom=arguments.bom,
        keep_formulas=arguments.keep_formulas,
        from_excel=source.format == "workbook"
        or source.is_marked
        or (source.format == "text" and source.encoding != "utf-8"),
    )
