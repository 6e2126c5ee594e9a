"""One function per command. Each imports only what it needs."""

import json
import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hierloss import Classifier
    from hierloss._data.rows import Rows

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
_ROWS_AT_ONCE = 4096


def train(arguments: Namespace) -> None:
    from hierloss._cli.launch import launch

    launch(arguments)


compare = train


def predict(arguments: Namespace) -> None:
    from tqdm import tqdm

    from hierloss.io._writers import check_output, write_table

    check_output(output := arguments.output)
    if output.exists() and arguments.file.exists() and output.samefile(arguments.file):
        raise ValueError(f"{output} is the input; write to another file")
    model, rows = _model_and_rows(arguments, labelled=False)
    options, total, flagged = _options(arguments) | {"top_k": arguments.top_k}, len(rows.table), []
    for name in model.predict(rows.inputs[:0], **options):
        if (clash := rows.table.find(arguments.prefix + name)) is not None:
            raise ValueError(
                f"{rows.table.file} already has a column {clash!r}; add --prefix, as in --prefix model_"
            )

    def results() -> Iterator[Any]:
        with tqdm(total=total, desc="Coding", unit=" rows", leave=False, disable=None) as bar:
            for start in range(0, max(total, 1), _ROWS_AT_ONCE):
                frame = model.predict(rows.inputs[start : start + _ROWS_AT_ONCE], **options)
                flagged.append(int(frame["review"].sum()))
                bar.update(len(frame))
                yield frame.add_prefix(arguments.prefix)

    write_table(output, rows.table, results())
    print(f"Wrote {total:,} rows to {output}; {sum(flagged):,} flagged for review.")


def evaluate(arguments: Namespace) -> None:
    from hierloss._classifier.answers import score_table

    model, rows = _model_and_rows(arguments, labelled=True)
    scores = model.evaluate(rows, **_options(arguments))
    print(
        json.dumps(scores, indent=2) if arguments.json else score_table(f"{len(rows.table):,} rows", scores)
    )


def taxonomy(arguments: Namespace) -> None:
    from hierloss.io._taxonomy import describe_taxonomy

    options = ("kind", "keep_parent", "sep", "columns", "sheet", "lengths")
    print(describe_taxonomy(arguments.file, **{key: getattr(arguments, key) for key in options}))


def export(arguments: Namespace) -> None:
    from hierloss import Classifier

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    Classifier.load(arguments.model, device="cpu").export(arguments.output)
    print(f"Wrote {arguments.output}.")


def _options(arguments: Namespace) -> dict[str, Any]:
    return {
        key: getattr(arguments, key) for key in ("precision", "confidence_level", "min_level", "leaves_only")
    }


def _model_and_rows(arguments: Namespace, *, labelled: bool) -> tuple["Classifier", "Rows"]:
    from hierloss import Classifier
    from hierloss._data.rows import read_rows

    model = Classifier.load(arguments.model, device=arguments.device)
    model.predict([], **_options(arguments))  # so that options are refused before a long file is read
    columns = model.columns._replace(label=(labelled and arguments.label) or model.columns.label)
    if columns.kind == "text":
        columns = columns._replace(inputs=arguments.text or columns.inputs)
    try:
        return model, read_rows(
            arguments.file, columns, labelled=labelled, labels_file=getattr(arguments, "labels_file", None)
        )
    except ValueError as error:
        if columns.kind == "text" and any(
            f"no column {name!r}" in str(error) for name in columns.inputs or ()
        ):
            raise ValueError(f"{error}; name the text column with --text") from None
        raise
