"""Print how many operations a device launches for `Cascade.loss` and its backward pass.

They are counted on meta tensors, which take a GPU's path and need no GPU.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hierloss import Cascade
from hierloss.io import read_hierarchy


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operator.is_view  # a view launches nothing
        return operator(*args, **kwargs or {})


def in_a_step(head: Cascade, *, soft: bool = False) -> int:
    labels = head.tree.labels
    features = torch.empty(4, head.in_features, device="meta", requires_grad=True)
    target = (torch.empty(4, len(labels)) if soft else labels[:4]).to("meta")
    head.to("meta").loss(features, target)  # which copies the tables
    with Counter() as counter:
        head.loss(features, target).backward()
    return counter.count


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.operations", description=__doc__)
    parser.add_argument("--data", type=Path, default="../shared", help="the folder that holds data/")
    folder = parser.parse_args().data / "data"
    print("| tree | height | hard targets | with weights | soft targets | smoothing | partial labels |")
    print("|---" + "|--:" * 6 + "|")
    for file in (folder / "naics/taxonomy.txt", folder / "wordnet_leaf/taxonomy.txt.gz"):
        tree = read_hierarchy(file)
        counts = [
            in_a_step(Cascade(384, tree)),
            in_a_step(Cascade(384, tree, weight=torch.ones(len(tree.labels)))),
            in_a_step(Cascade(384, tree), soft=True),
            in_a_step(Cascade(384, tree, label_smoothing=0.1)),
            in_a_step(Cascade(384, tree, partial_labels=True)),
        ]
        print(f"| {file.parent.name} | {tree.height} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    main()
