"""Several methods and seeds on one data set."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch.callbacks import Timer

from hierloss._data.corpus import Corpus, read_corpus
from hierloss._report import write_comparison_plot
from hierloss._settings import MethodSettings, Settings
from hierloss._tables.writers import write_text
from hierloss.encoders import Encoder
from hierloss.metrics._answers import summarize
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._folder import locked
from hierloss.training._folds import count_folds
from hierloss.training._recipe import (
    build_body,
    check_method,
    input_kind,
    remarks_on,
    with_views,
)
from hierloss.training._results import Results, best_constant
from hierloss.training._run import fit_model
from hierloss.training._trainer import build_trainer, describe_device, quietly

_FILES = ("comparison.csv", "comparison.png")


def compare(by_seed: Sequence[Settings], methods: Sequence[MethodSettings]) -> None:
    """Train each method with each of the settings, which differ in their seed; write and print a table."""
    settings, seeds = by_seed[0], len(by_seed)
    if settings.data.has_sets:
        raise ValueError(
            "compare has only methods for one label in a tree; leave out data.label_sep and data.graph"
        )
    if settings.resume or settings.start_from or not settings.trainer.one_process:
        raise ValueError(
            "compare trains afresh on one device; leave out resume, start_from and trainer.devices"
        )
    with quietly(), locked(folder := Path(settings.output_dir or "").expanduser()):
        if (folder / _FILES[0]).exists() and not settings.overwrite:
            raise FileExistsError(
                f"{folder} already holds a comparison; name another output_dir, or add overwrite=true"
            )
        # A comparison needs no promise, so it has folds only if it is asked for them.
        folds = count_folds(settings, warm=False)[0] if settings.data.folds else 0
        corpus = read_corpus(settings.data, input_kind(settings), folds=folds)
        if not corpus.rows["train"]:
            raise ValueError("compare needs coded rows to train on; give data.train")
        if not corpus.rows["test"]:
            raise ValueError("compare needs test rows; give data.test or a larger data.test_fraction")
        for method in methods:
            check_method(method, corpus)
        print(corpus.describe(), flush=True)

        data = CorpusDataModule(corpus, settings.data.batch_size, settings)
        body, rows = build_body(settings, data), []
        print(*remarks_on(body, corpus), best_constant(corpus.tree, corpus.splits["test"].target), sep="\n")
        print(describe_device(build_trainer(settings, data, checkpoint=None, verbose=False)), flush=True)
        for method in methods:
            runs = (replace(run, method=method) for run in by_seed)
            trials = (trial(run, data, body if body and body.frozen else None) for run in runs)
            rows.append(
                _row(method.name, [(results.answers.nodes, time) for results, time in trials], corpus)
            )
            print(f"{method.name}: {rows[-1]['tree_distance']:.3f}", flush=True)

        table = pd.DataFrame(rows).sort_values("tree_distance", kind="stable")
        write_text(folder / _FILES[0], table.to_csv(index=False, lineterminator="\n"))
        write_comparison_plot(folder / _FILES[1], table)
    print("\n" + table.round(3).round({"seconds": 1}).to_string(index=False))
    print(f"\nMeans over {seeds} seeds; the standard error covers test rows and seeds.\nSaved in {folder}.")


def trial(settings: Settings, data: CorpusDataModule, shared: Encoder | None) -> tuple[Results, float]:
    """One run as `train` makes it, and the seconds of its epochs. A `shared` body must be frozen."""
    settings = replace(settings, trainer_arguments=deepcopy(settings.trainer_arguments))  # fresh callbacks
    encoder, data.seed = (
        with_views(shared or build_body(settings, data), settings, data.corpus),
        settings.seed,
    )
    trainer, timer = build_trainer(settings, data, checkpoint=None, verbose=True), Timer()
    trainer.callbacks.append(timer)  # type: ignore[attr-defined]
    _, results = fit_model(settings, data, encoder, trainer)
    assert results is not None
    return results, timer.time_elapsed()


def standard_error(distances: torch.Tensor) -> float:
    """Of the mean of `[seeds, rows]`: the rows' sampling error and the spread between seeds."""
    means = [distances.mean(0), distances.mean(1)]
    return float(sum(mean.var() / len(mean) for mean in means if len(mean) > 1)) ** 0.5


def _row(name: str, trials: list[tuple[torch.Tensor, float]], corpus: Corpus) -> dict[str, object]:
    tree, target = corpus.tree, corpus.splits["test"].target
    answers = torch.stack([answers for answers, _ in trials])
    scores = summarize(tree, answers, target.expand_as(answers))
    return {
        "method": name,
        "tree_distance": scores["tree_distance"],
        "standard_error": standard_error(tree.distance(answers, target)),
        **{key: scores[key] for key in ("accuracy", "correctness", "mean_depth")},
        "seconds": sum(seconds for _, seconds in trials) / len(trials),
    }
