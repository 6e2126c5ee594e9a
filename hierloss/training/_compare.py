"""Runs side by side: several methods and seeds on one data set, and the jobs of a sweep."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch
import yaml
from lightning.pytorch.callbacks import Timer

from hierloss._classifier.tasks import SetTask, TreeTask
from hierloss._report.pages import write_comparison_plot
from hierloss._settings import Settings, as_given, flattened
from hierloss._tables.output import Origin, Output
from hierloss._tables.writers import write_frame
from hierloss.encoders import Encoder
from hierloss.training._features import FeatureStore
from hierloss.training._folder import locked
from hierloss.training._plan import Plan, make_plan
from hierloss.training._results import Results, model_and_results
from hierloss.training._run import read_and_plan
from hierloss.training._stages import build_body, train_stages, with_views
from hierloss.training._trainer import build_trainer, describe_device, quietly

_FILES = ("comparison.csv", "comparison.png")


def compare(
    settings: Settings,
    settings_for: Callable[[str, int], Settings],
    methods: Sequence[str] | None,
    seeds: int,
) -> None:
    """Train each method with each seed; write and print a table. `settings_for` gives one run's."""
    if settings.resume or settings.start_from or not settings.trainer.one_process:
        raise ValueError(
            "compare trains afresh on one device; leave out resume, start_from and trainer.devices"
        )
    methods = methods or (SetTask if settings.data.has_sets else TreeTask).compared
    runs = {name: [settings_for(name, settings.seed + at) for at in range(seeds)] for name in methods}
    folder, origin = Path(settings.output_dir or "").expanduser(), Origin().including(*settings.data.files)
    outputs = [Output(folder / name, origin) for name in _FILES]
    with quietly(), locked(folder, origin):
        for output in outputs:
            output.check(overwrite=True)
        if any(output.path.exists() for output in outputs) and not settings.overwrite:
            raise FileExistsError(
                f"{folder} already holds a comparison; name another output_dir, or add overwrite=true"
            )
        # A comparison needs no promise, so it has folds only if it is asked for them.
        data = replace(settings.data, folds=settings.data.folds or 0)
        corpus, plan, _ = read_and_plan(replace(runs[methods[0]][0], data=data))
        if not corpus.rows["train"]:
            raise ValueError("compare needs coded rows to train on; give data.train")
        if not corpus.rows["test"]:
            raise ValueError("compare needs test rows; give data.test or a larger data.test_fraction")
        plans = {name: [make_plan(run, corpus) for run in each] for name, each in runs.items()}
        print(corpus.describe(), flush=True)
        store, name = FeatureStore(corpus, settings.cache_dir, settings.cache_gb), plan.task.distance
        body, rows = build_body(plan, store), []
        answer, distance = plan.task.constant(corpus.truth(corpus.splits["test"].target))
        print(
            *(body.remarks_on(store.inputs("train")) if body else ()),
            f"The best constant answer, {answer}, has a {name.replace('_', ' ')} of {distance:.3f}.",
            describe_device(build_trainer(plan, corpus)),
            sep="\n",
            flush=True,
        )
        for method, each in plans.items():
            trials = [trial(plan, store, body if body and body.frozen else None, folder) for plan in each]
            rows.append({"method": method, **_figures(trials)})
            print(f"{method}: {rows[-1][name]:.3f}", flush=True)
        table = pd.DataFrame(rows).sort_values(name, kind="stable")
        write_frame(outputs[0], table)
        write_comparison_plot(outputs[1], table, name)
    print("\n" + table.round(3).round({"seconds": 1}).to_string(index=False))
    print(f"\nMeans over {seeds} seeds; the standard error covers test rows and seeds.\nSaved in {folder}.")


def trial(
    plan: Plan, store: FeatureStore, shared: Encoder | None, folder: Path | None = None
) -> tuple[Results, float]:
    """One run as `train` makes it, and the seconds of its last stage. A `shared` body must be frozen."""
    encoder, timer = with_views(shared or build_body(plan, store), plan, store), Timer()
    trainer = build_trainer(plan, store.corpus, folder=folder, verbose=True)
    module, folds = train_stages(plan, store, encoder, trainer, callbacks=[timer])
    _, results = model_and_results(encoder, module, store, folds)
    assert results is not None
    return results, timer.time_elapsed()


def standard_error(distances: torch.Tensor) -> float:
    """Of the mean of `[seeds, rows]`: the rows' sampling error and the spread between seeds."""
    means = [distances.mean(0), distances.mean(1)]
    return float(sum(mean.var() / len(mean) for mean in means if len(mean) > 1)) ** 0.5


def _figures(trials: list[tuple[Results, float]]) -> dict[str, float]:
    results, task = [each for each, _ in trials], trials[0][0].task
    means = {key: fmean(each.scores[key] for each in results) for key in (task.distance, *task.figures)}
    error = standard_error(torch.stack([task.distances(each.answers, each.target) for each in results]))
    seconds = fmean(seconds for _, seconds in trials)
    return {task.distance: means[task.distance], "standard_error": error} | means | {"seconds": seconds}


def tabulate_sweep(folder: Path, jobs: Sequence[Path]) -> None:
    """Print a line for each of these runs, with the settings in which they differ, and write results.csv.

    The best on the validation rows comes first.
    """
    given = [as_given(yaml.safe_load((job / "config.yaml").read_text(encoding="utf-8"))) for job in jobs]
    settings = pd.DataFrame([{key: str(x) for key, x in flattened(each).items()} for each in given])
    differing = [
        key
        for key in settings
        if settings[key].nunique() > 1 and not key.startswith(("output_dir", "logger"))
    ]
    figures = pd.DataFrame([json.loads((job / "metrics.json").read_bytes()) for job in jobs])
    names = [task.distance for task in (TreeTask, SetTask)] + [
        "accuracy",
        "top1_accuracy",
        "micro_f1",
        "ndcg_at_5",
    ]
    shown = [
        key
        for split in ("val", "test", "held_out")
        for name in names
        if (key := f"{split}/{name}") in figures
    ]
    table = pd.concat([settings[differing].replace("None", None), figures[shown]], axis=1)
    table.insert(0, "job", [job.relative_to(folder).as_posix() for job in jobs])
    table = table.sort_values(shown[:1], kind="stable")
    write_frame(Output(folder / "results.csv", Origin().including(*(job / "model" for job in jobs))), table)
    print(f"\n{table.round(3).to_string(index=False, na_rep='')}\n\nSaved in {folder / 'results.csv'}.")
