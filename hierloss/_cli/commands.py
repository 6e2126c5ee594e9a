"""One function per command. Each checks its input before the seconds that torch takes to load."""

import json
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hierloss._classifier.folder import open_folder, output_folder, saved_columns
from hierloss._data.columns import AUDIT, FINAL, Columns, RowFile, as_names, is_review, open_rows
from hierloss._office.workbook import AUDIT_ONLY, MANY_ROWS, REPEATS, WHY, check_review
from hierloss._settings import (
    AnswerOptions,
    Settings,
    TableOptions,
    TaxonomyOptions,
    TextData,
    check_min_level,
    not_for_sets,
)
from hierloss._tables.output import Origin, Output, output_file
from hierloss._tables.reading import open_table
from hierloss._tables.source import Source
from hierloss._tables.spelling import fold, printable
from hierloss._tables.table import Table
from hierloss._tables.writers import TABLE_SUFFIXES, write_table

# The last columns of what each command writes, after any prefix, and what the cells of its `key` hold.
# A column beyond them is somebody's work.
_EARLIER = {
    "predict": (
        r"prediction\n(\1level\n)?\1confidence\n(?P<key>\1review)\n(\1(code|reason|top\d+\w*)\n)*",
        "true|false",
    ),
    "check": (r"line\n(?P<key>\1problem)\n\1reason\n(\1suggestion\n\1probability\n)?", ".*(label|text).*"),
}


if TYPE_CHECKING:
    from pandas import DataFrame

    from hierloss import Classifier

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def train(arguments: Namespace) -> None:
    from hierloss._cli.launch import launch

    launch(arguments)


compare = train


def predict(arguments: Namespace) -> None:
    output = _table_output(arguments, arguments.file, arguments.audit)
    if arguments.summary:  # whether it is an earlier page takes longer to tell
        output_file(arguments.summary, output.origin, (".html", ".htm"), overwrite=True)
    elif arguments.audit:
        raise ValueError("--audit is for the page of --summary; add that, or leave it out")
    columns = _model_columns(arguments)
    file = _open_input(arguments, columns, labelled=False, keep=False)
    added = ["prediction", "confidence", "review", *["level"] * (not columns.sets)]
    _check_new_columns(arguments, file.table.empty, added)
    from hierloss._classifier.cases import Answers
    from hierloss._classifier.decider import APPROXIMATE
    from hierloss.encoders._encoder import progress

    model, options, table = _model(arguments), _answer_options(arguments), file.table
    model.decider.check(options)
    if arguments.summary:
        from hierloss._office.month import measured_by, month_of, summary_output
        from hierloss._report.pages import write_summary

        page = summary_output(arguments.summary, output.origin, overwrite=arguments.overwrite)
        measured = measured_by(arguments.audit, model)
    for part in table if arguments.within else ():  # so that a bad cell is found before any row is coded
        model.within_nodes(part, arguments.within)
    kept, flagged = list[Answers](), list[int]()

    def results(part: Table) -> "DataFrame":
        within = model.within_nodes(part, arguments.within)
        answers = model.answer(file.inputs_of(part), options, within, probabilities=bool(arguments.summary))
        kept.extend([answers] if arguments.summary else [])
        flagged.append(int(answers.flagged.sum()))
        advance(len(part))
        return model.frame(answers, reason=arguments.reason)

    with progress("Coding", len(table), shown=True) as advance:
        _check_new_columns(arguments, table.empty, list(results(table.empty)))
        notes = _write(arguments, output, table, results)
    wrote = f"Wrote {len(table):,} rows to {arguments.output}; {sum(flagged):,} flagged for review."
    print(*table.notes, wrote, *notes, sep="\n")
    if options.precision and model.decider.approximate:
        print(APPROXIMATE)
    if arguments.summary:
        month = month_of(model.decider, options, Answers.joined(kept), arguments.file, measured)
        write_summary(page, month)
        print(f"Wrote {arguments.summary}.", *(f"Warning: {printable(x)}" for x in month.warnings), sep="\n")


def review(arguments: Namespace) -> None:
    origin = Origin().including(arguments.file, arguments.examples, arguments.model)
    output_file(arguments.output, origin, [".xlsx"], overwrite=arguments.overwrite)
    file = _open_input(arguments, _model_columns(arguments), labelled=False, keep=True)
    check_review(file.table.empty, file.names, arguments.audit)
    columns = saved_columns(open_folder(arguments.model, verify=())[1])
    examples = arguments.examples and open_rows(
        arguments.examples, columns, TableOptions(), labelled=True, keep=True
    )

    from hierloss._classifier.decider import APPROXIMATE
    from hierloss._office.review import review

    model = _model(arguments)
    options = _answer_keywords(arguments) | {
        name: getattr(arguments, name) for name in ("within", "columns", "audit", "seed")
    }
    sheet = review(model, file, arguments.output, examples=examples, overwrite=True, **options)
    flagged = sheet[~sheet[WHY].isin([AUDIT_ONLY, MANY_ROWS])]
    print(
        *file.table.notes,
        f"Wrote {arguments.output}. Lines: {len(sheet):,}. Flagged rows: {flagged[REPEATS].sum():,.0f} of "
        f"{len(file.table):,}. Rows in the audit sample: {sheet[AUDIT].sum():,.0f}.",
        f"Fill in {FINAL!r} on every line. Then give the workbook to `hierloss merge`, and to data.train.",
        *[APPROXIMATE] * bool(arguments.precision and model.decider.approximate),
        sep="\n",
    )


def merge(arguments: Namespace) -> None:
    _check_files(arguments.file, arguments.workbook)
    output = _table_output(arguments, arguments.file, arguments.workbook)
    from hierloss._classifier.audit import describe_precisions
    from hierloss._office.merge import merged

    table, added, measured, notes = merged(arguments.file, arguments.workbook)
    _check_new_columns(arguments, table, list(added))
    notes += _write(arguments, output, [table], lambda _: added)
    counts = added.coded_by.value_counts()
    coders = ", ".join(f"{name} {rows:,}" for name, rows in counts.items() if name != "open")
    wrote = f"Wrote {len(table):,} rows to {arguments.output}. Coded by: {coders or 'none'}."
    wrote += f" Still open: {counts.get('open', 0):,}."
    print(*notes, wrote, *describe_precisions(measured), sep="\n")


def evaluate(arguments: Namespace) -> None:
    model, rows = _model_and_rows(arguments)

    from hierloss._classifier.tasks import score_table

    scores = model.evaluate(rows, within=arguments.within, **_answer_keywords(arguments))
    print(
        json.dumps(scores, indent=2)
        if arguments.json
        else score_table(f"{len(rows.sample().table):,} rows", scores)
    )


def calibrate(arguments: Namespace) -> None:
    origin = Origin().including(arguments.model, arguments.file, arguments.labels_file)
    output_folder(arguments.output, origin, overwrite=arguments.overwrite)
    model, rows = _model_and_rows(arguments)

    from hierloss._classifier.audit import describe_precisions, precisions

    model = model.calibrate(rows, within=arguments.within)
    model.save(arguments.output, overwrite=arguments.overwrite)
    wrote = f"Wrote {arguments.output}. {model.decider.describe_promise()}"
    print(*describe_precisions(precisions(model.decider.measured)), wrote, sep="\n")


def serve(arguments: Namespace) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ValueError("serve needs the serve extra: in a checkout, pip install '.[serve]'")
    if (
        not 0 <= arguments.port < 2**16
        or min(arguments.max_rows, arguments.max_bytes, arguments.max_seconds) < 1
    ):
        raise ValueError(
            "--port must be from 0 to 65535, and --max-rows, --max-bytes and --max-seconds from 1 up"
        )
    open_folder(arguments.model, verify=())

    import socket

    import uvicorn

    family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
    with socket.create_server((arguments.host, arguments.port), family=family) as listener:
        from hierloss.serving import create_app

        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply would wait for an ACK
        limits = {name: getattr(arguments, name) for name in ("max_rows", "max_bytes", "max_seconds")}
        app = create_app(arguments.model, device=arguments.device, **limits)
        print(f"Serving POST /predict on {arguments.host}, port {listener.getsockname()[1]}.", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def check(arguments: Namespace) -> None:
    settings = _settings_for_suspects(arguments) if arguments.suspects or arguments.overrides else None
    _check_files(arguments.taxonomy)
    others = [arguments.taxonomy, *(settings.data.files if settings else ())]
    output = arguments.output and _table_output(arguments, arguments.file, others=others)
    options, label = _table_options(arguments), arguments.label or ["label"]
    source = Source(arguments.file, options.encoding)
    file = open_table(source, label + (arguments.text or ["text"]), quoting=options.quoting, keep=True)
    for name in ([] if is_review(file.empty) else label) + (arguments.text or []):
        file.empty.column(name)
    flags = {name: getattr(arguments, name) for name in ("text", "label", "taxonomy", "label_sep", "graph")}
    data = TextData(**flags, taxonomy_options=_taxonomy_options(arguments, encoding=None, quoting=None))
    from hierloss._office.check import find_problems

    table, found, notes = find_problems(file.whole(), data, settings, print)
    notes += [*file.notes, f"Rows with a problem: {len(found):,} of {len(table):,}."]
    for problem, group in found.groupby("problem"):
        notes.append(f"  {problem}: {len(group):,}, as on line {group.line.iloc[0]}: {group.reason.iloc[0]}")
    if arguments.output:
        _check_new_columns(arguments, table, list(found))
        notes += [
            f"Wrote them to {arguments.output}{', the likeliest wrong labels first' * bool(settings)}.",
            *_write(arguments, output, [table.take(table.lines.searchsorted(found.line))], lambda _: found),
        ]
    elif len(found):
        notes.append("Add -o problems.xlsx to write them all out.")
    print(*notes, sep="\n")


def taxonomy(arguments: Namespace) -> None:
    _check_files(arguments.file)
    options = _taxonomy_options(arguments)
    from hierloss._taxonomies.taxonomy import read_taxonomy

    found = read_taxonomy(arguments.file, options)
    print(*([found.graph] if found.other_edges else []), found.summary(), sep="\n")


def export(arguments: Namespace) -> None:
    AnswerOptions(top_k=arguments.top_k)
    open_folder(arguments.model, verify=())

    from hierloss import Classifier

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model = Classifier.load(arguments.model, device="cpu")
    model.export(arguments.output, top_k=arguments.top_k, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.output}.")


def _model(arguments: Namespace) -> "Classifier":
    from hierloss import Classifier

    return Classifier.load(arguments.model, device=arguments.device)


def _model_and_rows(arguments: Namespace) -> tuple["Classifier", Any]:
    """The labelled rows, whose notes have been printed."""
    columns = _model_columns(arguments)
    _check_files(arguments.labels_file)
    file = _open_input(arguments, columns, labelled=arguments.labels_file is None, keep=True)

    from hierloss._data.rows import read_rows

    rows = read_rows(file, columns, labels_file=arguments.labels_file)
    for note in rows.notes:
        print(note, file=sys.stderr)
    return _model(arguments), rows._replace(notes=())


def _settings_for_suspects(arguments: Namespace) -> Settings:
    """Those of `hierloss train` with the overrides. A flag and its setting each fill in for the other."""
    from hierloss._cli.config import key_of
    from hierloss._cli.launch import compose_settings

    keys = set(map(key_of, arguments.overrides))
    if "data.concordance" in keys:
        raise ValueError("check takes no data.concordance; check each file against its own edition")
    settings = compose_settings(["data=text"] * ("data" not in keys) + arguments.overrides)
    data: Any = settings.data
    readers: dict[str, Callable[[Any], Any]] = {"text": as_names, "label": as_names, "taxonomy": Path}
    for name in (*readers, "label_sep", "graph", "encoding", "quoting"):
        if getattr(arguments, name) and hasattr(data, name):
            setattr(data, name, getattr(arguments, name))
        elif value := getattr(data, name, None):
            setattr(arguments, name, readers[name](value) if name in readers else value)
    for name in {field.name for field in fields(TaxonomyOptions)} - {"encoding", "quoting"}:
        if f"data.taxonomy_options.{name}" in keys:
            setattr(arguments, name, getattr(data.taxonomy_options, name))
    data.train = arguments.file
    data.taxonomy_options = _taxonomy_options(arguments, encoding=None, quoting=None)
    return settings


def _taxonomy_options(arguments: Namespace, **changes: Any) -> TaxonomyOptions:
    return TaxonomyOptions(**{x.name: getattr(arguments, x.name) for x in fields(TaxonomyOptions)} | changes)


def _table_output(arguments: Namespace, *rows: Path | None, others: Sequence[Any] = ()) -> Output:
    """`-o`, checked. It comes from these files of `rows`, and the `others` are inputs too."""
    _form(arguments)

    origin = (
        Origin().including(*rows).including(getattr(arguments, "model", None), *others, limits_readers=False)
    )
    replaces = partial(_is_earlier, *_EARLIER[arguments.command]) if arguments.command in _EARLIER else None
    return output_file(
        arguments.output, origin, TABLE_SUFFIXES, overwrite=arguments.overwrite, is_own=replaces
    )


def _is_earlier(ending: str, cells: str, file: Path) -> bool:
    """Whether a file is one that a command wrote; see `_EARLIER`."""
    with suppress(ValueError, OSError):
        *_, table = islice(open_table(Source(file), ["prediction", "problem"]), 2)
        found = re.search(f"(?m)^(.*){ending}\\Z", "".join(f"{fold(name)}\n" for name in table.header))
        if found and not (table.form.other_sheets or table.find(FINAL)):
            return all(re.fullmatch(cells, fold(cell)) for cell in table.texts([found["key"]]))
    return False


def _form(arguments: Namespace) -> dict[str, str]:
    """The fields of the input's `Form` that the flags change."""
    given = {
        name: getattr(arguments, f"output_{name}") for name in ("delimiter", "encoding", "decimal", "sheet")
    }
    if arguments.bom and given["encoding"]:
        raise ValueError("--bom means UTF-8; leave out --output-encoding, or it")
    TableOptions(encoding=given["encoding"])
    given["delimiter"] = "\t" if given["delimiter"] == "tab" else given["delimiter"]
    given["encoding"] = "utf-8-sig" if arguments.bom else given["encoding"]
    return {name: value for name, value in given.items() if value}


def _write(
    arguments: Namespace, output: Output, table: Iterable[Table], results: Callable[[Table], "DataFrame"]
) -> list[str]:
    return write_table(
        output,
        table,
        lambda part: results(part).add_prefix(arguments.prefix),
        keep_formulas=arguments.keep_formulas,
        **_form(arguments),
    )


def _answer_keywords(arguments: Namespace) -> dict[str, Any]:
    """Those of `Classifier.predict` that the command has flags for, but `within`."""
    names = ("precision", "confidence_level", "min_level", "leaves_only", "top_k", "non_answers")
    return {name: getattr(arguments, name) for name in names if name in arguments}


def _answer_options(arguments: Namespace) -> AnswerOptions:
    return AnswerOptions(**_answer_keywords(arguments), uses_within=bool(arguments.within))


def _table_options(arguments: Namespace) -> TableOptions:
    return TableOptions(arguments.encoding, arguments.quoting)


def _check_files(*files: Path | None) -> None:
    for file in filter(None, files):
        if not file.exists():
            raise FileNotFoundError(f"there is no file {file}")


def _check_new_columns(arguments: Namespace, table: Table, names: Sequence[Any]) -> None:
    for name in names:
        if (clash := table.find(arguments.prefix + name)) is not None:
            raise ValueError(
                f"{table.file} already has a column {clash!r}; add --prefix, as in --prefix model_"
            )


def _model_columns(arguments: Namespace) -> Columns:
    """The columns that the model is to read, once the options are known to suit it."""
    folder, manifest = open_folder(arguments.model, verify=["tree.json"])
    columns = saved_columns(manifest)
    options = _answer_options(arguments)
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


def _open_input(arguments: Namespace, columns: Columns, *, labelled: bool, keep: bool) -> RowFile:
    try:
        file = open_rows(arguments.file, columns, _table_options(arguments), labelled=labelled, keep=keep)
    except ValueError as error:
        if columns.kind == "text" and any(
            f"no column {name!r}" in str(error) for name in columns.inputs or ()
        ):
            raise ValueError(f"{error}; name the text column with --text") from None
        raise
    if arguments.within:
        file.table.empty.column(arguments.within)
    return file
