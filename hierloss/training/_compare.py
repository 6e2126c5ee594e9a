"""Several methods and seeds on one data set."""

import copy
import time
from collections.abc import Sequence

import pandas as pd
import torch

from hierloss._classifier.model import in_batches
from hierloss._report import write_comparison_plot
from hierloss.encoders._encoder import Encoder
from hierloss.metrics._summary import summarize
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._fit import Settings, build_encoder, build_method, fit_quietly, read_corpus
from hierloss.training._outputs import choose_folder, write_text
from hierloss.training._run import describe_corpus

_FILES = ("comparison.csv", "comparison.png")


def compare(runs: Sequence[Settings]) -> None:
    """Train once per seed with each of `runs`, which differ only in their method."""
    common = runs[0]
    if (
        common["resume"]
        or common["start_from"]
        or (common["trainer"]["devices"], common["trainer"]["num_nodes"]) != (1, 1)
    ):
        raise ValueError(
            "compare trains afresh on one device; leave out resume, start_from and trainer.devices"
        )
    folder, corpus = choose_folder(common, _FILES), read_corpus(common)
    if not corpus.rows["test"]:
        raise ValueError("compare needs test rows; give data.test or a data.test_fraction above 0")
    for settings in runs:
        build_method(settings, 1, corpus.tree)  # so that a refusal comes before any training
    print(describe_corpus(corpus), flush=True)
    data, encoder = (
        CorpusDataModule(corpus, batch_size=common["data"]["batch_size"]),
        build_encoder(common, corpus),
    )
    folder.mkdir(parents=True, exist_ok=True)

    rows = []
    for settings in runs:
        seeds = range(common["seed"], common["seed"] + common["seeds"])
        trials = [trial(settings | {"seed": seed}, data, encoder) for seed in seeds]
        rows.append(_row(settings["method"]["name"], trials, data))
        print(f"{rows[-1]['method']}: {rows[-1]['tree_distance']:.3f}", flush=True)
    table = pd.DataFrame(rows).sort_values("tree_distance", kind="stable")
    write_text(folder / _FILES[0], table.to_csv(index=False))
    write_comparison_plot(folder / _FILES[1], table)
    print("\n" + table.round(3).round({"seconds": 1}).to_string(index=False))
    print(f"\nMeans over {common['seeds']} seeds; the standard error covers test rows and seeds.")
    print(f"Saved in {folder}.")


def trial(settings: Settings, data: CorpusDataModule, encoder: Encoder) -> tuple[torch.Tensor, float]:
    """One run's answers on the test rows, and its seconds, less a frozen encoder's shared work."""
    if encoder.frozen:
        encoder.to(
            "cuda" if torch.cuda.is_available() and settings["trainer"]["accelerator"] != "cpu" else "cpu"
        )
        for split in ("train", "tuning", "test"):
            data._rows(encoder, split)
    else:
        encoder = copy.deepcopy(encoder)
    start = time.perf_counter()
    method = fit_quietly(settings, data, encoder).method.eval()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        method.tune(in_batches(method, *data._rows(encoder, "tuning")))
        answers = [method.predict(rows) for rows, _ in in_batches(method, *data._rows(encoder, "test"))]
    return torch.cat(answers).cpu(), seconds


def standard_error(distances: torch.Tensor) -> float:
    """Of the mean of `[seeds, rows]`: the rows' sampling error and the spread between seeds."""
    means = [distances.mean(0), distances.mean(1)]
    return float(sum(mean.var() / len(mean) for mean in means if len(mean) > 1)) ** 0.5


def _row(name: str, trials: list[tuple[torch.Tensor, float]], data: CorpusDataModule) -> dict[str, object]:
    tree, target = data.tree, data._corpus.splits["test"].target
    answers = torch.stack([answers for answers, _ in trials])
    scores = summarize(tree, answers, target.expand_as(answers))
    return {
        "method": name,
        "tree_distance": scores["tree_distance"],
        "standard_error": standard_error(tree.distance(answers, target)),
        **{key: scores[key] for key in ("accuracy", "correctness", "mean_depth")},
        "seconds": sum(seconds for _, seconds in trials) / len(trials),
    }
