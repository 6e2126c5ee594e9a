"""Print, as Markdown, the tables of docs/quality.md."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

from benchmarks.quality import fine_tuning, office, partial, scratch, short_run, trainer
from benchmarks.quality import sets as label_sets
from benchmarks.quality.text_rivals import TEXT_RIVALS
from benchmarks.quality.trials import DataSet
from hierloss.training._trainer import quietly

TEXT_SETS = [
    *["clinc150_small", "naics", "onet_titles", "onet_tasks", "wordnet_leaf"],
    *["ecoicop", "isco_job_titles", "msha", "mwpd_products"],
]
TEXT_SYSTEMS = [
    "cascade",
    "softmax",
    "cascade encoder=spelling",
    *TEXT_RIVALS,
    "hierarchicalsoftmax",
    "hiclass",
]
TEXT_FIGURES = {"tree_distance": ".3f", "accuracy": ".1%", "coded": ".1%"}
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
SECTIONS = [
    "text",
    "softmax",
    "trust",
    "fine-tuning",
    "large-encoder",
    "encoders",
    "taxonomy",
    "linear",
    "scratch",
    "trainer",
    "partial",
    "sets",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--sets", nargs="+", help="only these data sets")
    parser.add_argument("--data", type=Path, default="../shared", help="the folder that holds data/")
    parser.add_argument(
        "--cache", type=Path, default="runs/quality", help="finished cells; delete it to start anew"
    )
    parser.add_argument(
        "--finished", action="store_true", help="in text, trust and linear, print only finished cells"
    )
    args = parser.parse_args()
    if not (args.data / "data").is_dir():
        parser.error(f"{str(args.data)!r} lacks data/; name the right folder with --data")

    def sets(names: list[str]) -> list[DataSet]:
        return [
            DataSet(args.data / "data" / name, args.cache, args.finished)
            for name in names
            if name in (args.sets or names)
        ]

    with quietly():
        if "text" in args.sections and (text := sets(TEXT_SETS)):
            _text(text)
        if "softmax" in args.sections and (text := sets([*TEXT_SETS, "hwu64", "uk_soc", "hs"])):
            _against_softmax(text)
        if "trust" in args.sections and (text := sets(TEXT_SETS)):
            _trust(text)
        if "fine-tuning" in args.sections:
            _fine_tuning([(data, rows) for name, rows in fine_tuning.CUTS for data in sets([name])])
        if "linear" in args.sections and (numeric := sets(["clef", "lshtc_small"])):
            _linear(numeric)
        if "encoders" in args.sections and (two := sets(["isco_job_titles", "ecoicop"])):
            _encoders(two)
        for data in sets(["naics", "isco_job_titles"]) if "taxonomy" in args.sections else ():
            _taxonomy_alone(data)
        for data in sets(list(fine_tuning.WITH_LARGE)) if "large-encoder" in args.sections else ():
            _column(data, "encoder=large", lambda data: fine_tuning.WITH_LARGE[data.name](data.folder))
        if "scratch" in args.sections and (three := sets(["clef", "clinc150_small", "naics"])):
            _from_scratch(three)
        for data in sets(["clinc150_small"]) if "trainer" in args.sections else ():
            _column(data, "trainer", lambda data: trainer.figures(data.without_label_names()))
        for data in sets(["onet_titles"]) if "trainer" in args.sections else ():
            _column(data, "a short run", lambda data: short_run.figures(data.folder))
        for data in sets(["naics"]) if "partial" in args.sections else ():
            _column(data, "partial labels", lambda data: partial.figures(data.without_label_names(), 3))
        for data in sets(list(label_sets.PUBLISHED)) if "sets" in args.sections else ():
            _column(data, "micro AU(PRC)", lambda data: label_sets.auprc(data.folder, 3))
        for data in sets(label_sets.TEXTS) if "sets" in args.sections else ():
            _header([data.name, "set distance", "micro F1"])
            for system, found in data.kept("sets", lambda data=data: label_sets.texts(data.folder)).items():
                _row([system, *(f"{value:.3f}" for value in found.values())])


def _text(sets: list[DataSet]) -> None:
    """A table for each figure, with cells of `clean / with typos`."""
    for figure, style in TEXT_FIGURES.items():
        _header([figure, *(data.name for data in sets)])
        for system in TEXT_SYSTEMS:
            cells = (
                [run.get(f"{x}/{figure}") for run in data.figures(system, 1) for x in ("test", "typos")]
                for data in sets
            )
            _row(
                [
                    f"`{system}`",
                    *(" / ".join(format(x, style) for x in cell if x is not None) or "–" for cell in cells),
                ]
            )


def _against_softmax(sets: list[DataSet]) -> None:
    def ratio(data: DataSet, split: str) -> float:
        (cascade,), (softmax,) = (data.figures(system, 1) for system in ("cascade", "softmax"))
        return cascade[f"{split}/tree_distance"] / softmax[f"{split}/tree_distance"]

    _header(["`cascade` to `softmax`", *(data.name for data in sets), "geometric mean"])
    for name, split in {"clean": "test", "with typos": "typos"}.items():
        ratios = [ratio(data, split) for data in sets]
        _row([name, *(f"{x:.3f}" for x in [*ratios, geometric_mean(ratios)])])


def _fine_tuning(cuts: list[tuple[DataSet, int | None]]) -> None:
    """A cell has the tree distance, how often the likeliest label is right, and the seconds."""

    def cell(data: DataSet, rows: int | None, system: str) -> str:
        if system == "SetFit" and not (rows and rows <= fine_tuning.FEW_ROWS):
            return "–"
        found = data.kept(
            f"{system}, {rows or 'all'} rows", lambda: fine_tuning.figures(data.folder, rows, system)
        )
        return f"{found['tree_distance']:.3f}, {found['accuracy']:.1%}, {max(found['seconds'], 1):.0f} s"

    _header(["system", *(f"{data.name}, {rows:,} rows" if rows else data.name for data, rows in cuts)])
    for system in fine_tuning.OWN | fine_tuning.RIVALS:
        _row([system, *(cell(*cut, system) for cut in cuts)])


def _linear(sets: list[DataSet]) -> None:
    _header(["system", *(data.name for data in sets), "CPU seconds"])
    for system in LINEAR_SYSTEMS:
        trials = [[] if (data.name, system) == TOO_MANY_LABELS else data.figures(system, 1) for data in sets]
        cells = (f"{runs[0]['test/tree_distance']:.3f}" if runs else "–" for runs in trials)
        _row([f"`{system}`", *cells, f"{sum(run['seconds'] for runs in trials for run in runs):.0f}"])


def _trust(sets: list[DataSet]) -> None:
    _header(["`cascade`", *(data.name for data in sets)])
    for name, (key, style) in TRUST.items():
        runs = (run for data in sets for run in data.figures("cascade", 1))
        _row([name, *(format(run[key], style) if key in run else "refused" for run in runs)])


def _encoders(sets: list[DataSet]) -> None:
    def cell(data: DataSet, name: str) -> dict[str, float]:
        return data.kept(name.partition("/")[2], lambda: office.encoder(data.folder, name))

    _header(["encoder", *(data.name for data in sets), f"rows of {sets[0].name} a second"])
    for name in office.ENCODERS:
        cells = [cell(data, name) for data in sets]
        _row([name, *(f"{x['test/tree_distance']:.3f}" for x in cells), f"{cells[0]['rows per second']:.0f}"])


def _taxonomy_alone(data: DataSet) -> None:
    _header([data.name, "tree distance", "exactly right"])
    for system, found in data.kept("taxonomy alone", lambda: office.taxonomy_alone(data.folder)).items():
        _row([system, f"{found['tree_distance']:.3f}", f"{found['accuracy']:.1%}"])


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


def _column(data: DataSet, name: str, measure: Callable[[DataSet], dict[str, float]]) -> None:
    _header([name, data.name])
    for key, value in data.kept(name, lambda: measure(data)).items():
        _row([key, format(value, "g" if key.endswith("lr") else ".3f")])


def _header(cells: list[str]) -> None:
    print()
    _row(cells)
    _row(["---", *["--:"] * (len(cells) - 1)])


def _row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
