"""Print, as Markdown, the measurements of a coding office's month."""

import argparse
from itertools import chain
from pathlib import Path

from benchmarks.office import latency, promise, trust


def main() -> None:
    sections = {
        "promise": lambda data: promise.promise(data, range(10, 10 + args.splits)),  # 0 to 9 chose the design
        "audits": promise.audits,
        "loop": promise.three_months,
        "cost": trust.cost,
        "unfamiliar": trust.unfamiliar,
        "suspects": trust.suspects,
        "months": lambda data: chain(trust.months(data, "naics"), trust.months(data, "ecoicop")),
        "latency": latency.latency,
        "server": latency.server,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.office", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--data", type=Path, default="../shared", help="the folder that holds data/")
    parser.add_argument("--splits", type=int, default=20, help="of the section promise")
    args = parser.parse_args()
    for name in args.sections:
        for at, row in enumerate(sections[name](args.data / "data")):
            if at == 0:
                print(f"\n| {' | '.join(row)} |\n|{' --: |' * len(row)}")
            cells = (f"{value:.3f}" if isinstance(value, float) else str(value) for value in row.values())
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
