"""Backing answers off until a stated share of them is correct, with a finite-sample guarantee.

A row's answer is the deepest node of its chain whose probability reaches a cut. The cut is found by
fixed-sequence testing: cuts are tried from strict to loose, each with an exact binomial bound on rows that
fitted nothing, and the last to pass before the first failure is used. Stopping there keeps the chance of
passing any bad cut within the bound's own. The other validation rows choose where the sequence starts.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy

CUTS = torch.cat([torch.linspace(12, -4, 321).sigmoid(), torch.zeros(1)])  # from strict to loose


class Rule(NamedTuple):
    """How deep to answer, and which answers need no review."""

    acceptable: Tensor  # [n]
    cut: float | None  # the probability that an answer must reach; None leaves that to the method


class Chains(NamedTuple):
    """Each row's candidate answers from level 1 down, and their probabilities; both `[rows, h]`."""

    nodes: Tensor
    probabilities: Tensor

    def answer(self, cut: float) -> Tensor:
        """The deepest node that is at least as probable as `cut`, else the root."""
        return torch.where(self.probabilities >= cut, self.nodes, 0).amax(1)


class Evidence(NamedTuple):
    """The candidate answers to labelled rows, as in `Chains`, and whether each is correct."""

    nodes: Tensor
    probabilities: Tensor
    correct: Tensor

    def tally(self, acceptable: Tensor) -> np.ndarray:
        """`[2, cuts]`: the rows whose answer is an `acceptable` node, and the wrong ones among them."""
        # A node is the answer from the cut that it reaches until the one that the next node does.
        first = torch.searchsorted(-CUTS, -self.probabilities.nan_to_num(-1)).flatten()
        answered = acceptable[self.nodes]
        states = torch.stack([answered, answered & ~self.correct]).long()
        changes = states.diff(prepend=torch.zeros_like(states[..., :1])).flatten(1)
        return changes.new_zeros(2, len(CUTS) + 1).index_add_(1, first, changes).cumsum(1)[:, :-1].numpy()


def acceptable_nodes(tree: Hierarchy, *, min_level: int = 1, leaves_only: bool = False) -> Tensor:
    """`[n]`: the nodes that count as an answer, and need no review."""
    if not 0 <= min_level <= tree.height:
        raise ValueError(
            f"the minimum level must be from 1 to the tree's height, {tree.height}; got {min_level}"
        )
    acceptable = tree.levels >= max(min_level, 1)
    return acceptable.index_fill(0, tree.parents, False) if leaves_only else acceptable


def promised_cut(
    tuning: np.ndarray, held_out: np.ndarray, precision: float, confidence_level: float
) -> float:
    """The least probability that an answer needs for `precision` to hold; a `ValueError` if none will do.

    `tuning` and `held_out` are `Evidence.tally` of the two halves of the validation rows.
    """
    for name, value in (("precision", precision), ("confidence level", confidence_level)):
        if not 0 < value < 1:
            raise ValueError(f"the {name} must be between 0 and 1, such as 0.95; got {value}")
    if (cut := _last_to_pass(tuning, held_out, precision, 1 - confidence_level)) is not None:
        return cut
    lower = (step / 1000 for step in range(math.ceil(precision * 1000) - 1, 0, -1))
    best = next((p for p in lower if _last_to_pass(tuning, held_out, p, 1 - confidence_level) is not None), 0)
    needed = math.ceil(math.log(1 - confidence_level) / math.log(precision))
    answered = held_out[0].max()
    raise ValueError(
        f"a precision of {precision:g} cannot be promised at {confidence_level:.0%} confidence: "
        + (f"the most is {best:g}. " if best else "none can. ")
        + f"The promise rests on {answered} validation rows"
        + (f", and would need {needed} without a mistake" if answered < needed else "")
        + "; ask for less, allow shallower answers, or train with more rows"
    )


def _last_to_pass(tuning: np.ndarray, held_out: np.ndarray, precision: float, risk: float) -> float | None:
    def p_values(tally: np.ndarray) -> np.ndarray:
        """The chance of so few mistakes, were the precision no better than promised."""
        return bdtr(tally[1], tally[0], 1 - precision)

    start = int(p_values(tuning).argmin())
    passed = int(np.logical_and.accumulate(p_values(held_out)[start:] <= risk).sum())
    return float(CUTS[start + passed - 1]) if passed else None
