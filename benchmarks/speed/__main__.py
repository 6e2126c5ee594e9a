"""Print, as Markdown, how fast and how lean hierloss is beside its rivals."""

import argparse
import logging
import os
import platform
from pathlib import Path

import torch

from benchmarks.speed import commands, fused, plain, whole_run
from benchmarks.speed.measure import HEADER, Setting

SECTIONS = {"plain": plain.rows, "fused": fused.rows, "run": whole_run.rows, "commands": commands.rows}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="what to measure")
    add("--data", type=Path, default="../shared", help="the folder that holds data/ and taxonomies/")
    add("--cache", type=Path, default="runs/speed", help="where trained heads and embeddings are kept")
    add(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where",
    )
    add("--rounds", type=int, default=9, help="how many times to take a median of")
    args = parser.parse_args()
    if not all((args.data / name).is_dir() for name in ("data", "taxonomies")):
        parser.error(f"{str(args.data)!r} lacks data/ or taxonomies/; name the right folder with --data")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler announces each start and stop
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchmarks").setLevel(logging.INFO)

    setting = Setting(torch.device(args.device), args.data, args.cache, args.rounds)
    print(f"{_hardware(setting.device)}, torch {torch.__version__}\n\n{HEADER}")
    for section in args.sections:
        torch.manual_seed(0)
        for row in SECTIONS[section](setting):
            print(row.markdown(), flush=True)


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


if __name__ == "__main__":
    main()
