"""Print, as Markdown, the tables of docs/large.md. It needs Linux, and the dependency group `text-rivals`."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.large.generated import own_model, whole_run
from benchmarks.large.real import Figures, of_sets, of_tree, with_memory
from benchmarks.large.rivals import RIVALS

SPELLING = {"encoder": "spelling"}
FROZEN = {"encoder_options": {"freeze": True}}


def tables(data: Path) -> dict[str, dict[str, Callable[[], Figures]]]:
    def sets(name: str, **own: dict[str, object]) -> dict[str, Callable[[], Figures]]:
        systems = {rival: rival for rival in RIVALS} | {f"hierloss, {key}": x for key, x in own.items()}
        return {key: partial(of_sets, data / name, system) for key, system in systems.items()}

    def wordnet(shortlist: int) -> Callable[[], Figures]:
        options = FROZEN | {"folds": 0, "method_options": {"shortlist": shortlist}}
        return partial(of_tree, data / "wordnet_leaf", options)

    return {
        "tib_sid": sets("tib_sid", spelling=SPELLING),
        "ncbi_medic": sets("ncbi_medic", frozen=FROZEN, fine_tuned={}),
        "wordnet_leaf": {"all labels": wordnet(0), "shortlist": wordnet(1024)},
        "own_model": {f"Cascade, {x:,} labels": partial(own_model, x) for x in (10**4, 10**5, 10**6)}
        | {"linear, 100,000 labels": partial(own_model, 10**5, linear=True)},
        "labels": {f"{x:,} labels": partial(whole_run, x, x + 50_000) for x in (10**4, 10**6)},
        "rows": {f"{x:,} rows": partial(whole_run, 100, x) for x in (200_000, 2_000_000)},
        "small": {
            "spelling": partial(of_tree, data / "naics", SPELLING, 5000),
            "frozen": partial(of_tree, data / "naics", FROZEN, 5000),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=tables(Path()), default=list(tables(Path())))
    parser.add_argument("--only", default="", help="only the lines whose name holds this")
    parser.add_argument("--data", type=Path, default="../shared", help="the folder that holds data/")
    args = parser.parse_args()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    for section in args.sections:
        lines = {name: x for name, x in tables(args.data / "data")[section].items() if args.only in name}
        for number, (name, measure) in enumerate(lines.items()):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                found = process.submit(with_memory, measure).result()
            if not number:
                print(f"\n| {section} | {' | '.join(found)} |\n|---|{'--:|' * len(found)}")
            print(f"| {name} | {' | '.join(f'{x:.4g}' for x in found.values())} |", flush=True)


if __name__ == "__main__":
    main()
