"""Time and memory of rivals, and the table row that compares two of them."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HEADER = (
    "| case | rival | hierloss | rival's | ratio | target | peak memory, hierloss / rival | active |\n"
    "|---|---|--:|--:|--:|---|--:|---|"
)


class Setting(NamedTuple):
    """What every section is given."""

    device: torch.device
    data: Path  # holds data/ and taxonomies/
    cache: Path
    rounds: int


class Cost(NamedTuple):
    """What one call takes."""

    seconds: float
    memory: int | None = None  # peak bytes beyond what existed before the call


class Row(NamedTuple):
    """One comparison. The ratio is ours over the rival's, so lower is better."""

    case: str
    rival: str
    ours: Cost
    theirs: Cost
    target: float | None = None  # the ratio that is aimed at
    active: str = ""
    of_memory: bool = False  # whether the ratio is of memory and not of time

    def markdown(self) -> str:
        ours, theirs = ((cost.memory or 0) if self.of_memory else cost.seconds for cost in self[2:4])
        ratio, show = ours / theirs, _megabytes if self.of_memory else _duration
        target = f"≤ {self.target:.3g}" if self.target else ""
        memory = " / ".join(_megabytes(cost.memory) for cost in (self.ours, self.theirs))
        cells = [self.case, self.rival, show(ours), show(theirs), f"{ratio:.3f}", target, memory, self.active]
        return f"| {' | '.join(cells)} |"


def race(calls: Mapping[str, Callable[[], object]], setting: Setting) -> dict[str, Cost]:
    """Each call's median time and its peak memory. They take turns, so that they share any disturbance."""
    for call in calls.values():
        call()
    repeats = {name: max(1, int(0.1 / _seconds(call, 1, setting.device))) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(setting.rounds):
        for name, call in calls.items():
            times[name].append(_seconds(call, repeats[name], setting.device))
    return {
        name: Cost(statistics.median(times[name]), peak_memory(call, setting.device))
        for name, call in calls.items()
    }


def step(loss: Callable[[], Tensor], *inputs: Tensor) -> Callable[[], object]:
    """A call that runs `loss` forward, and backward to `inputs`."""
    return lambda: torch.autograd.grad(loss(), inputs)


def peak_memory(call: Callable[[], object], device: torch.device) -> int:
    """The most bytes that tensors made by `call` hold at one time, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # torch's profiler does not see a result that lives in NumPy's memory
        results = call()
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
        tracemalloc.stop()
        del results
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.nbytes())
    peak = int(torch.tensor([0, *(size for _, size in changes)]).cumsum(0).max())
    return peak + sum(array.size for array in arrays.traces)


def _seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _megabytes(size: float | None) -> str:
    return "–" if size is None else f"{size / 1e6:,.{0 if size >= 1e7 else 1}f} MB"
