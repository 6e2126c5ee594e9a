"""`GraphHead` and its loss: against a linear layer, against the n × n form, and as the graph grows."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.profiler import profile

from hierloss import GraphHead, GraphHingeLoss, LabelGraph
from hierloss.io import read_graph

WIDTH = 384


def steps(graph: LabelGraph, rows: int, *, square: bool = False) -> dict[str, Callable[[], None]]:
    """A forward and a backward pass of each system."""
    head, linear, hinge = GraphHead(WIDTH, graph), nn.Linear(WIDTH, len(graph) - 1), GraphHingeLoss(graph)
    x, names = torch.randn(rows, WIDTH, requires_grad=True), graph.codes or graph.names
    target = graph.encode_sets([random.sample(names[1:], 5) for _ in range(rows)])
    above = graph.encode_sets([[name] for name in names[1:]]) if square else None

    def by_matrix() -> Tensor:
        """C-HMCNN's way: each node gets the highest probability among its descendants."""
        return F.binary_cross_entropy((linear(x).sigmoid()[:, :, None] * above).amax(1), target)

    losses = {
        "hierloss": lambda: hinge(head(x), target),
        "other": by_matrix if square else lambda: F.binary_cross_entropy_with_logits(linear(x), target),
    }

    def step(loss: Callable[[], Tensor]) -> Callable[[], None]:
        return lambda: (head.zero_grad(), linear.zero_grad(), loss().backward())[-1]

    return {name: step(loss) for name, loss in losses.items()}


def seconds(systems: dict[str, Callable[[], None]], rounds: int) -> list[float]:
    """Each one's median, as they take turns."""

    def timed(call: Callable[[], None]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    times = [list(map(timed, systems.values())) for _ in range(rounds + 1)][1:]
    return list(map(median, zip(*times, strict=True)))


def allocated(call: Callable[[], None]) -> int:
    """The bytes of all tensors that a call makes."""
    with profile(profile_memory=True) as record:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in record.events())


def random_graph(nodes: int) -> LabelGraph:
    """Each node has a parent about a fifth of the way to it, and every third node two."""
    parents = ((random.randint(v // 6, v // 5), v) for v in range(1, nodes) for _ in range(1 + (v % 3 == 0)))
    return LabelGraph.from_edges((str(parent), str(child)) for parent, child in parents)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.graphs", description=__doc__)
    parser.add_argument("--data", type=Path, default="../shared", help="the folder that holds data/")
    graph = read_graph(parser.parse_args().data / "data/cellcycle_go/graph.tsv")
    random.seed(0)
    for rows, square, name in ((256, False, "a linear layer"), (8, True, "the n × n form")):
        ours, theirs = seconds(steps(graph, rows, square=square), 3 if square else 15)
        print(f"{graph!r}, {rows} rows: {1000 * ours:.1f} ms, {ours / theirs:.3f} of {name}")
    for nodes in (10_000, 30_000, 100_000):
        systems = steps(random_graph(nodes), 64)
        ours, theirs = seconds(systems, 5)
        size = allocated(systems["hierloss"]) / nodes / 1000
        print(
            f"{nodes:,} nodes, 64 rows: {1e6 * ours / nodes:.1f} µs and {size:.1f} kB a node, "
            f"{ours / theirs:.2f} of a linear layer"
        )


if __name__ == "__main__":
    main()
