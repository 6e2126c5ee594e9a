"""One function per command. Each imports only what it needs, and torch only once its input is checked."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hierloss._classifier.folder import check_nothing_is_lost, columns_of, open_folder
from hierloss._cli import inputs
from hierloss._data.columns import AUDIT, FINAL, RowFile, as_names, is_review, open_rows
from hierloss._office.workbook import REPEATS, WHY, check_review
from hierloss._settings import Settings, TableOptions, TaxonomyOptions, check_answer_options
from hierloss._tables.reading import TableFile, open_table
from hierloss._tables.source import Source
from hierloss._tables.spelling import printable
from hierloss._tables.table import Table
from hierloss._tables.writers import write_table

if TYPE_CHECKING:
    from pandas import DataFrame

    from hierloss import Classifier
    from hierloss._taxonomies.taxonomy import Taxonomy

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def train(arguments: Namespace) -> None:
    from hierloss._cli.launch import launch

    launch(arguments)


compare = train


def predict(arguments: Namespace) -> None:
    inputs.check_outputs(arguments, arguments.output)
    if arguments.summary:
        inputs.check_outputs(arguments, arguments.summary, ".html", ".htm")
    columns = inputs.model_columns(arguments)
    file = inputs.open_input(arguments, columns, labelled=False, keep=False)
    added = ["prediction", "confidence", "review", *["level"] * (not columns.sets)]
    inputs.check_new_columns(arguments, file.table.empty, added)
    (_predict_sets if columns.sets else _predict_nodes)(arguments, file)


def _predict_sets(arguments: Namespace, file: RowFile) -> None:
    from hierloss._classifier.job import APPROXIMATE

    model, options = _model(arguments), inputs.answer_options(arguments)
    _write_answers(arguments, file.table, lambda part: model.predict(file.inputs_of(part), **options))
    if arguments.precision and model.memory.approximate:
        print(APPROXIMATE)


def _predict_nodes(arguments: Namespace, file: RowFile) -> None:
    from hierloss._classifier.job import Job
    from hierloss._core.tensors import concatenated

    options, kept = inputs.answer_options(arguments), []
    job = Job(_model(arguments), **options, top_k=arguments.top_k, uses_within=bool(arguments.within))
    for part in file.table if arguments.within else ():  # so that a bad cell is found before any row is coded
        job.within_nodes(part, arguments.within)

    def results(part: Table) -> "DataFrame":
        within = job.within_nodes(part, arguments.within)
        answers = job.answer(file.inputs_of(part), within, branches=bool(arguments.summary))
        kept.extend([answers] if arguments.summary else [])
        return job.frame(answers, reason=arguments.reason)

    _write_answers(arguments, file.table, results)
    for note in job.notes:
        print(note)
    if arguments.summary:
        from hierloss._office.month import month_of
        from hierloss._report.summary import write_summary

        write_summary(arguments.summary, month := month_of(job, concatenated(kept), arguments.file))
        print(f"Wrote {arguments.summary}.", *(f"Warning: {printable(x)}" for x in month.warnings), sep="\n")


def _write_answers(arguments: Namespace, table: TableFile, answer: Callable[[Table], "DataFrame"]) -> None:
    from hierloss.encoders._encoder import progress

    inputs.check_new_columns(arguments, table.empty, list(answer(table.empty)))
    flagged = []
    with progress("Coding", len(table), shown=True) as advance:

        def results(part: Table) -> "DataFrame":
            flagged.append(int((frame := answer(part))["review"].sum()))
            advance(len(part))
            return frame

        notes = _write(arguments, table, results, table.source)
    wrote = f"Wrote {len(table):,} rows to {arguments.output}; {sum(flagged):,} flagged for review."
    print(*table.notes, wrote, *notes, sep="\n")


def review(arguments: Namespace) -> None:
    inputs.check_outputs(arguments, arguments.output, ".xlsx")
    file = inputs.open_input(arguments, inputs.model_columns(arguments), labelled=False, keep=True)
    check_review(
        file.table.empty, file.names, arguments.output, arguments.audit, overwrite=arguments.overwrite
    )
    columns = columns_of(open_folder(arguments.model, verify=())[1])
    examples = arguments.examples and open_rows(
        arguments.examples, columns, TableOptions(), labelled=True, keep=True
    )

    from hierloss._classifier.job import APPROXIMATE
    from hierloss._office.review import review

    options = {
        "within": arguments.within,
        "examples": examples,
        "audit": arguments.audit,
        "seed": arguments.seed,
    }
    model = _model(arguments)
    sheet = review(
        model, file, arguments.output, overwrite=True, **inputs.answer_options(arguments), **options
    )
    flagged = sheet[sheet[WHY] != "audit only"]
    print(
        *file.table.notes,
        f"Wrote {arguments.output}. Lines: {len(sheet):,}. Flagged rows: {flagged[REPEATS].sum():,.0f} of "
        f"{len(file.table):,}. Rows in the audit sample: {sheet[AUDIT].sum():,.0f}.",
        f"Fill in {FINAL!r}, above all where {AUDIT!r} is not 0. Then give the workbook to "
        "`hierloss calibrate`, or to data.train.",
        *[APPROXIMATE] * bool(arguments.precision and model.memory.approximate),
        sep="\n",
    )


def evaluate(arguments: Namespace) -> None:
    model, rows = _model_and_rows(arguments)

    from hierloss._classifier.answers import score_table

    scores = model.evaluate(rows, within=arguments.within, **inputs.answer_options(arguments))
    print(
        json.dumps(scores, indent=2) if arguments.json else score_table(f"{len(rows.table):,} rows", scores)
    )


def calibrate(arguments: Namespace) -> None:
    check_nothing_is_lost(arguments.output)
    model, rows = _model_and_rows(arguments)

    from hierloss._calibration.promise import Refusal
    from hierloss._classifier.job import expected_share

    (model := model.calibrate(rows, within=arguments.within)).save(arguments.output)
    if model.columns.sets:
        print(f"Wrote {arguments.output}. Its promise rests on two thirds of the audited rows.")
        return
    vouching = len(model.calibrator.evidence[1].nodes)
    print(f"Wrote {arguments.output}. Its promise rests on {vouching:,} of the audited rows.")
    for precision in (0.9, 0.95, 0.98):
        try:
            share = expected_share(model, model.calibrator.rule(precision, leaves_only=True))
            print(f"  --precision {precision} --leaves-only codes about {share:.0%} of the rows.")
        except Refusal as refusal:
            print(f"  With --leaves-only, {refusal}.")
            break


def serve(arguments: Namespace) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ValueError("serve needs the serve extra: in a checkout, pip install '.[serve]'")
    if not 0 <= arguments.port < 2**16 or min(arguments.max_rows, arguments.max_bytes) < 1:
        raise ValueError("--port must be from 0 to 65535, and --max-rows and --max-bytes from 1 up")
    open_folder(arguments.model, verify=())

    import socket

    import uvicorn

    family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
    with socket.create_server((arguments.host, arguments.port), family=family) as listener:
        from hierloss.serving import create_app

        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply would wait for an ACK
        limits = {"max_rows": arguments.max_rows, "max_bytes": arguments.max_bytes}
        app = create_app(arguments.model, device=arguments.device, **limits)
        print(f"Serving POST /predict on {arguments.host}, port {listener.getsockname()[1]}.", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def check(arguments: Namespace) -> None:
    if arguments.output:
        inputs.check_outputs(arguments, arguments.output)
    settings = _settings_for_suspects(arguments) if arguments.suspects or arguments.overrides else None
    inputs.check_files(arguments.taxonomy)
    options, label, text = (
        inputs.table_options(arguments),
        arguments.label or ["label"],
        arguments.text or ["text"],
    )
    file = open_table(
        Source(arguments.file, options.encoding), label + text, quoting=options.quoting, keep=True
    )
    for name in ([] if is_review(file.empty) else label) + (arguments.text or []):
        file.empty.column(name)

    from hierloss._data.unusable import find_problems, labelled_rows
    from hierloss._office.check import with_suspects

    taxonomy = arguments.taxonomy and _taxonomy(arguments.taxonomy, arguments, encoding=None, quoting=None)
    table, labels = labelled_rows(file.whole(), label, arguments.sep)
    notes = [*([taxonomy.description] if taxonomy else []), *file.notes]
    if not (has_text := arguments.text or table.find("text")):
        notes.append("There is no column 'text', so only the labels are checked; --text names another.")
    problems = find_problems(
        labels,
        table.texts(text) if has_text else None,
        *((taxonomy.tree, taxonomy.retired) if taxonomy else (None, {})),
    )
    rows, found = with_suspects(problems, table, settings, print) if settings else problems
    notes.append(f"Rows with a problem: {len(rows):,} of {len(table):,}.")
    for problem, group in found.groupby("problem"):
        notes.append(f"  {problem}: {len(group):,}, as on line {group.line.iloc[0]}: {group.reason.iloc[0]}")
    if arguments.output:
        inputs.check_new_columns(arguments, table, list(found))
        notes += [
            f"Wrote them to {arguments.output}{', the likeliest wrong labels first' * bool(settings)}.",
            *_write(arguments, [table.take(rows)], lambda _: found, file.source),
        ]
    elif len(rows):
        notes.append("Add -o problems.xlsx to write them all out.")
    print(*notes, sep="\n")


def taxonomy(arguments: Namespace) -> None:
    inputs.check_files(arguments.file)
    found = _taxonomy(arguments.file, arguments)
    print(*([found.graph] if found.other_edges else []), found.summary(), sep="\n")


def export(arguments: Namespace) -> None:
    check_answer_options(None, 0.9, arguments.top_k)
    inputs.check_outputs(arguments, arguments.output, arguments.output.suffix.lower())
    open_folder(arguments.model, verify=())

    from hierloss import Classifier

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    Classifier.load(arguments.model, device="cpu").export(arguments.output, top_k=arguments.top_k)
    print(f"Wrote {arguments.output}.")


def _model(arguments: Namespace) -> "Classifier":
    from hierloss import Classifier

    return Classifier.load(arguments.model, device=arguments.device)


def _model_and_rows(arguments: Namespace) -> tuple["Classifier", Any]:
    """The labelled rows that count, whose notes have been printed."""
    columns = inputs.model_columns(arguments)
    inputs.check_files(arguments.labels_file)
    file = inputs.open_input(arguments, columns, labelled=arguments.labels_file is None, keep=True)

    from hierloss._data.rows import read_rows

    rows = read_rows(file, columns, labels_file=arguments.labels_file).sample()
    for note in rows.notes:
        print(note, file=sys.stderr)
    return _model(arguments), rows._replace(notes=())


def _settings_for_suspects(arguments: Namespace) -> Settings:
    """Those of `hierloss train` with the overrides. A flag and its setting each fill in for the other."""
    from hierloss._cli.launch import compose_settings
    from hierloss._cli.overrides import key_of

    keys = set(map(key_of, arguments.overrides))
    if "data.concordance" in keys:
        raise ValueError("check takes no data.concordance; check each file against its own edition")
    settings = compose_settings(["data=text"] * ("data" not in keys) + arguments.overrides)
    data: Any = settings.data
    for name, read in {
        "text": as_names,
        "label": as_names,
        "taxonomy": Path,
        "encoding": str,
        "quoting": str,
    }.items():
        if getattr(arguments, name) and hasattr(data, name):
            setattr(data, name, getattr(arguments, name))
        elif f"data.{name}" in keys and getattr(data, name):
            setattr(arguments, name, read(getattr(data, name)))  # type: ignore[operator]
    for key in keys:
        if (name := key.removeprefix("data.taxonomy_options.")) != key and name not in (
            "encoding",
            "quoting",
        ):
            setattr(arguments, name, getattr(data.taxonomy_options, name))
    data.train, data.taxonomy_options = (
        arguments.file,
        _taxonomy_options(arguments, encoding=None, quoting=None),
    )
    return settings


def _taxonomy_options(arguments: Namespace, **changes: Any) -> TaxonomyOptions:
    return TaxonomyOptions(**{x.name: getattr(arguments, x.name) for x in fields(TaxonomyOptions)} | changes)


def _taxonomy(file: Path, arguments: Namespace, **changes: Any) -> "Taxonomy":
    options = _taxonomy_options(arguments, **changes)

    from hierloss._taxonomies.taxonomy import read_taxonomy

    return read_taxonomy(file, options)


def _write(
    arguments: Namespace, table: Iterable[Table], results: Callable[[Table], "DataFrame"], source: Source
) -> list[str]:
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
