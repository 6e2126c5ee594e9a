"""A system's outputs on the test rows as the figures of the tables."""

from collections.abc import Callable

import torch
from torch import Tensor

from hierloss import Hierarchy, MajorityDecoder
from hierloss._calibration.temperature import fit_logit_scale

Figures = dict[str, float]


def figures_of(tree: Hierarchy, target: Tensor, nodes: Tensor, p: Tensor | None) -> Figures:
    """Of answers and, where a system has them, the labels' probabilities.

    `accuracy` is that of the likeliest label, so that an answer higher up does not count against it.
    """
    found = {"tree_distance": float(tree.distance(nodes, target).mean())}
    if p is None:
        return found | {"accuracy": float((nodes == target).float().mean())}
    right = (tree.labels[p.argmax(1)] == target)[p.amax(1).argsort(descending=True, stable=True)]
    counts = torch.arange(1, len(right) + 1)
    coded = (counts * (right.cumsum(0) >= 0.95 * counts)).max() / len(right)
    return found | {"accuracy": float(right.float().mean()), "coded": float(coded)}


def best_decoder(
    tree: Hierarchy, outputs: Tensor, target: Tensor
) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
    """From outputs to answers and probabilities: by the best label or by Theorem 1, as suits these rows."""
    if outputs.ndim == 1:
        return lambda nodes: (nodes, None)
    scale = fit_logit_scale(tree.labels, lambda logits: logits, [(outputs, target)])
    rule = min(
        (MajorityDecoder(tree), lambda p: tree.labels[p.argmax(1)]),
        key=lambda rule: float(tree.distance(rule((scale * outputs).softmax(1)), target).sum()),
    )
    return lambda logits: (rule(p := (scale * logits).softmax(1)), p)
