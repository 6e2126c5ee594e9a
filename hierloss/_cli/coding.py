"""A saved model on a user's file: the work of `predict` and `evaluate`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from hierloss._classifier.classifier import Policy
from hierloss._classifier.model import Answers, Model
from hierloss.io._features import read_features
from hierloss.io._labels import Labels, encode_labels, read_labels
from hierloss.io._tables import Table, read_table
from hierloss.io._writers import check_output, write_table


def predict_file(arguments: Namespace) -> str:
    """Write the coded file, and say what is in it."""
    check_output(arguments.output)
    if arguments.output.exists() and arguments.file.exists() and arguments.output.samefile(arguments.file):
        raise ValueError(f"{arguments.output} is the input; write to another file")
    policy = _policy(arguments, arguments.top_k)
    table, inputs, _ = _read(arguments, policy.model, labelled=False)
    for name in policy.columns():
        if (clash := table.find(arguments.prefix + name)) is not None:
            raise ValueError(
                f"{table.file} already has a column {clash!r}; add --prefix, as in --prefix model_"
            )
    flagged = 0

    def results() -> Iterator[pd.DataFrame]:
        nonlocal flagged
        for answers in _with_progress(policy, inputs, len(table)):
            frame = policy.frame(answers)
            flagged += int(frame["review"].sum())
            yield frame.add_prefix(arguments.prefix)

    write_table(arguments.output, table, results())
    return f"Wrote {len(table):,} rows to {arguments.output}; {flagged:,} flagged for review."


def answer_labelled_file(arguments: Namespace) -> tuple[Policy, Answers, Tensor]:
    """The answers to a labelled file, and its node ids."""
    policy = _policy(arguments, 0)
    table, inputs, labels = _read(arguments, policy.model, labelled=True)
    if not labels:
        raise ValueError(f"{table.file} has no rows")
    target = encode_labels(labels, policy.model.tree)
    chunks = _with_progress(policy, inputs, len(table))
    return policy, Answers(*map(torch.cat, zip(*chunks, strict=True))), target


def _policy(arguments: Namespace, top_k: int) -> Policy:
    promise = arguments.precision, arguments.confidence_level
    return Policy(
        Model.load(arguments.model, arguments.device),
        *promise,
        arguments.min_level,
        arguments.leaves_only,
        top_k,
    )


def _read(arguments: Namespace, model: Model, *, labelled: bool) -> tuple[Table, Any, Labels | None]:
    label = (labelled and arguments.label) or model.columns.label
    if not model.reads_text:
        options = {"labels_file": arguments.labels_file if labelled else None, "need_labels": labelled}
        rows = read_features(arguments.file, label=label, columns=model.columns.inputs, **options)  # type: ignore[arg-type]
        return rows.table, rows.values, rows.labels
    text = arguments.text or model.columns.inputs or []
    table = read_table(arguments.file, expect=[*text, *label] if labelled else text)
    try:
        texts = table.texts(text)
    except ValueError as error:
        raise ValueError(f"{error}; name the text column with --text") from None
    return table, texts, read_labels(table, label) if labelled else None


def _with_progress(policy: Policy, inputs: Any, rows: int) -> Iterator[Answers]:
    with tqdm(total=rows, desc="Coding", unit=" rows", leave=False, disable=None) as bar:
        for answers in policy.answers(inputs):
            bar.update(len(answers.nodes))
            yield answers
