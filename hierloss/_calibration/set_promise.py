"""A promise of precision for sets of labels: a stated share of the nodes that are listed is right.

A row lists the most specific of the nodes whose probability reaches a cut. Cuts are tested as for a tree.
But a row's nodes tend to be right or wrong together, so the binomial bound gets an effective number of
nodes (Korn and Graubard): their number, over how much more the rows' mistakes vary than independent ones.
"""

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from hierloss._calibration.promise import CUTS, Refusal, last_to_pass, most_that_passes
from hierloss._core.graphs.sets import highest_children

_CUTS = CUTS[CUTS > 0.5]  # a lower one would add nodes that are more likely wrong than right


def listed(p: Tensor, edges: Tensor, cut: float) -> Tensor:
    """The mask of the nodes that reach `cut` while none of their children does. `p` is `[rows, n - 1]`."""
    return (p >= cut) & (highest_children(p, edges) < cut)


def tally_sets(p: Tensor, truth: Tensor, edges: Tensor) -> Tensor:
    """`[5, cuts]`: the sums of k, w, k², w² and kw over rows that list k nodes, of which w are wrong."""
    first, last = (torch.searchsorted(-_CUTS, -x.contiguous()) for x in (p, highest_children(p, edges)))

    def counts(nodes: Tensor) -> Tensor:
        changes = torch.zeros(len(p), len(_CUTS) + 1, dtype=torch.long)
        return changes.scatter_add_(1, first, nodes).scatter_add_(1, last, -nodes).cumsum(1)[:, :-1]

    k, w = counts(torch.ones_like(first)), counts((truth == 0).long())
    return torch.stack([k, w, k * k, w * w, k * w]).sum(1)


def promised_cut(guide: Tensor, held_out: Tensor, precision: float, confidence_level: float) -> float:
    """The probability that a node needs for `precision` to hold, from two `tally_sets`; or a `Refusal`."""

    def cut(precision: float) -> float | None:
        return last_to_pass(_p_values(guide, precision), _p_values(held_out, precision), confidence_level)

    if (found := cut(precision)) is not None:
        return found
    best = most_that_passes(cut, precision)
    raise Refusal(
        f"a precision of {precision:g} cannot be promised at {confidence_level:.0%} confidence: "
        + (f"the most is {best:g}" if best else "none can")
        + "; ask for less, train with more rows, or give `hierloss calibrate` a larger audit"
    )


def _p_values(tally: Tensor, precision: float) -> np.ndarray:
    """The chance of so few mistakes, were the precision no better than promised."""
    k, w, kk, ww, kw = tally.double().numpy()
    rate, together = w / k.clip(1), kk / k.clip(1)
    # One more mistake is assumed, of a whole row: few mistakes say little about how they cluster.
    effect = (ww - 2 * rate * kw + rate**2 * kk + together**2) / (w * (1 - rate) + together.clip(1))
    nodes, wrong = k / effect.clip(1), w / effect.clip(1)
    return np.where(nodes > wrong, betainc((nodes - wrong).clip(1e-9), wrong + 1, precision), 1)
