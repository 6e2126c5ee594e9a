"""Print, as Markdown, the tables of docs/quality.md."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.quality import partial, scratch, trainer
from benchmarks.quality.rivals import RIVALS
from benchmarks.quality.trials import DataSet
from hierloss._data.corpus import Corpus
from hierloss.training._trainer import quietly

TEXT_SETS = ["clinc150_small", "naics", "onet_titles", "onet_tasks", "wordnet_leaf"]
TEXT_SYSTEMS = ["cascade", "softmax", "ova_cascade", *RIVALS]
LINEAR_SYSTEMS = [
    *["cascade", "softmax", "root", "flat_ova", "hsvm_margin", "hsvm_slack", "cs_cascade", "ova_cascade"],
    *["plug_in", "bep_cascade", "top_down", "all_vs_all", "ranking", "nearest_neighbours", "decision_tree"],
    "cascade encoder=mlp",
]
TOO_MANY_LABELS = ("lshtc_small", "all_vs_all")
TRUST = {
    "tree distance, tuned thresholds": ("test/tree_distance", ".3f"),
    "tree distance, Theorem 6's thresholds": ("test_theorem6/tree_distance", ".3f"),
    "calibration error of `confidence`": ("test/calibration_error", ".3f"),
    "`--precision 0.95`: answered": ("promised/answered", ".1%"),
    "`--precision 0.95`: correct, of those": ("promised/answered_correctness", ".1%"),
    "`--precision 0.95`: mean level": ("promised/mean_depth", ".2f"),
}
SECTIONS = ["text", "trust", "linear", "fine-tuning", "scratch", "trainer", "partial"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--sets", nargs="+", help="only these data sets")
    parser.add_argument("--data", type=Path, default="../shared", help="the folder that holds data/")
    parser.add_argument(
        "--cache", type=Path, default="runs/quality", help="finished cells; delete it to start anew"
    )
    args = parser.parse_args()
    if not (args.data / "data").is_dir():
        parser.error(f"{str(args.data)!r} lacks data/; name the right folder with --data")

    def sets(names: list[str]) -> list[DataSet]:
        return [
            DataSet(args.data / "data" / name, args.cache) for name in names if name in (args.sets or names)
        ]

    with quietly():
        if "text" in args.sections and (text := sets(TEXT_SETS)):
            _distances(text, TEXT_SYSTEMS, 3, with_mean=True)
        if "trust" in args.sections and (text := sets(TEXT_SETS)):
            _trust(text)
        if "linear" in args.sections and (numeric := sets(["clef", "lshtc_small"])):
            _distances(numeric, LINEAR_SYSTEMS, 3)
        if "fine-tuning" in args.sections and (naics := sets(["naics"])):
            _distances(naics, ["cascade encoder.freeze=false"], 1)
        if "scratch" in args.sections and (three := sets(["clef", "clinc150_small", "naics"])):
            _from_scratch(three)
        for data in sets(["clinc150_small"]) if "trainer" in args.sections else ():
            _column(data, "trainer", trainer.figures)
        for data in sets(["naics"]) if "partial" in args.sections else ():
            _column(data, "partial labels", lambda corpus: partial.figures(corpus, 3))


def _distances(sets: list[DataSet], systems: list[str], seeds: int, *, with_mean: bool = False) -> None:
    _header(["system", *(data.name for data in sets), *["geometric mean"] * with_mean, "CPU seconds"])
    for system in systems:
        trials = [
            [] if (data.name, system) == TOO_MANY_LABELS else data.figures(system, seeds) for data in sets
        ]
        means = [fmean(found["test/tree_distance"] for found in runs) if runs else None for runs in trials]
        means += [geometric_mean(filter(None, means))] if with_mean else []
        seconds = sum(fmean(found["seconds"] for found in runs) for runs in trials if runs)
        _row([f"`{system}`", *("–" if mean is None else f"{mean:.3f}" for mean in means), f"{seconds:.0f}"])


def _trust(sets: list[DataSet]) -> None:
    _header(["`cascade`", *(data.name for data in sets)])
    for name, (key, style) in TRUST.items():
        values = [[found.get(key) for found in data.figures("cascade", 3)] for data in sets]
        _row([name, *("refused" if None in seeds else format(fmean(seeds), style) for seeds in values)])  # type: ignore[arg-type]


def _from_scratch(sets: list[DataSet]) -> None:
    def cell(data: DataSet, optimizer: str) -> dict[str, float]:
        name = f"from scratch, {optimizer}"
        return data.kept(name, lambda: scratch.Task(data.without_label_names()).figures(optimizer, 3))

    cells = {f"{data.name}, {name}": cell(data, name) for data in sets for name in scratch.OPTIMIZERS}
    _header(["system", *cells, "ratio"])
    _row(["learning rate", *(f"{found['lr']:g}" for found in cells.values()), ""])
    for system in scratch.SYSTEMS:
        ratio = geometric_mean(found[system] / found[scratch.SYSTEMS[0]] for found in cells.values())
        _row([system, *(f"{found[system]:.3f}" for found in cells.values()), f"{ratio:.3f}"])


def _column(data: DataSet, name: str, measure: Callable[[Corpus], dict[str, float]]) -> None:
    _header([name, data.name])
    for key, value in data.kept(name, lambda: measure(data.without_label_names())).items():
        _row([key, format(value, "g" if key == "lr" else ".3f")])


def _header(cells: list[str]) -> None:
    print()
    _row(cells)
    _row(["---", *["--:"] * (len(cells) - 1)])


def _row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
