"""Backing answers off until a stated share of them is correct, with a finite-sample guarantee.

A row's answer is the deepest node of its chain whose probability reaches a cut. The cut is found by
fixed-sequence testing: cuts are tried from strict to loose, each with an exact binomial bound on rows that
fitted nothing, and the last to pass before the first failure is used. Stopping there keeps the chance of
passing any bad cut within the bound's own. The other validation rows choose where the sequence starts.

For sets of labels the promise is about the nodes that are listed: the most specific of those that reach the
cut. A row's nodes tend to be right or wrong together, so the bound gets an effective number of nodes (Korn
and Graubard): their number, over how much more the rows' mistakes vary than independent ones.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtr, betainc
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.decoder import deepest
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import highest_children
from hierloss._settings import AnswerOptions, check_min_level

CUTS = torch.cat([torch.linspace(12, -4, 321).sigmoid(), torch.zeros(1)])  # from strict to loose

AUDIT_THAT_TUNES = 800  # rows, from which on a quarter of an audit tunes rather than vouches
# From a precision to `[2, cuts]`: the rows that are answered, and the wrong ones among them.
Tally = Callable[[float], np.ndarray]


class Refusal(ValueError):
    """The rows cannot back the precision that was asked for."""


class Rule(NamedTuple):
    """How deep to answer, and which answers need no review."""

    deep_enough: Tensor  # [n]
    acceptable: Tensor  # [n]: those of them that a promise covers
    cut: float | None  # the probability that an answer must reach; None leaves that to the method
    precision: float = 0.0  # the agreement that an answer from the archive must have


class Chains(NamedTuple):
    """Each row's candidate answers from level 1 down, and their probabilities; both `[rows, h]`."""

    nodes: Tensor
    probabilities: Tensor

    def answer(self, cut: float, root: int) -> Tensor:
        """The deepest node that is at least as probable as `cut`, else the root."""
        return deepest(self.probabilities >= cut, F.pad(self.nodes, (1, 0), value=root))


class Evidence(NamedTuple):
    """The candidate answers to labelled rows, as in `Chains`, and whether each is correct.

    A row that no cut decides has NaN for its probabilities: it is always flagged, or the archive answers it.
    """

    nodes: Tensor
    probabilities: Tensor
    correct: Tensor
    agreement: Tensor  # [rows]: that of an answer from the archive, which is the last of `nodes`; else inf

    def tally(self, acceptable: Tensor) -> Tally:
        """The counts of the answers that are `acceptable` nodes."""
        # A node is the answer from the cut that it reaches until the one that the next node does.
        first = torch.searchsorted(-CUTS, -self.probabilities.nan_to_num(-1)).flatten()
        answered = acceptable[self.nodes]
        states = torch.stack([answered, answered & ~self.correct]).long()
        changes = states.diff(prepend=torch.zeros_like(states[..., :1])).flatten(1)
        by_cut = changes.new_zeros(2, len(CUTS) + 1).index_add_(1, first, changes).cumsum(1)[:, :-1].numpy()
        recalled = self.agreement.isfinite()
        counts, agreement = states[:, recalled, -1].numpy(), self.agreement[recalled].numpy()
        return lambda precision: by_cut + counts[:, agreement >= precision].sum(1, keepdims=True)

    def counts(self, rule: Rule) -> list[int]:
        """The rows that a rule with a cut answers, and the wrong ones among them."""
        assert rule.cut is not None
        return self.tally(rule.acceptable)(rule.precision)[:, int((rule.cut <= CUTS).sum()) - 1].tolist()


def acceptable_nodes(tree: Hierarchy, *, min_level: int = 1, leaves_only: bool = False) -> Tensor:
    """`[n]`: the nodes that count as an answer, and need no review."""
    check_min_level(min_level, tree.height)
    acceptable = tables_of(tree).levels >= max(min_level, 1)
    return acceptable & ~tables_of(tree).is_inner if leaves_only else acceptable


class Promises:
    """The precisions that two sets of labelled rows can back, for answers that are `acceptable` nodes."""

    def __init__(
        self, guide: Evidence, held_out: Evidence, acceptable: Tensor, confidence_level: float
    ) -> None:
        self._guide, self._held_out = guide.tally(acceptable), held_out.tally(acceptable)
        self._rows, self._level = len(held_out.nodes), confidence_level

    def cut(self, precision: float) -> float | None:
        """The least probability that an answer needs for `precision` to hold; None if none will do."""
        AnswerOptions(precision=precision, confidence_level=self._level)
        guide, held_out = (_p_values(tally(precision), precision) for tally in (self._guide, self._held_out))
        return last_to_pass(guide, held_out, self._level)

    def refusal(self, precision: float) -> Refusal:
        """What can be promised instead, and how many rows `precision` would take."""
        best = most_that_passes(self.cut, precision)
        if rows := next(self._sufficient_sizes(precision), None):
            audit = rows if rows < AUDIT_THAT_TUNES else math.ceil(rows / 75) * 100
            advice = (
                f"About {rows - self._rows:,} more would do, if they are as often right. An audit replaces "
                f"those rows, so give `hierloss calibrate` {audit:,} random ones. Or ask for less, or allow "
                "shallower answers"
            )
        else:
            advice = (
                "Even the surest answers are not right that often, so auditing more rows is unlikely to "
                "help; ask for less, allow shallower answers, or train with more rows"
            )
        return Refusal(
            f"a precision of {precision:g} cannot be promised at {self._level:.0%} confidence: "
            + (f"the most is {best:g}. " if best else "none can. ")
            + f"The promise rests on {self._rows:,} rows. {advice}"
        )

    def _sufficient_sizes(self, precision: float) -> Iterator[int]:
        """Larger numbers of rows that would pass, at the best cut's present rates of answers and mistakes."""
        answered, wrong = self._held_out(precision)
        for growth in np.geomspace(1.2, 1000, 300):
            grown = np.stack([np.floor(growth * answered), np.ceil(growth * wrong)]).astype(int)
            if _p_values(grown, precision).min() <= 1 - self._level:
                rows = math.floor(growth * self._rows)
                yield rows + -rows % 10 ** max(len(str(rows)) - 2, 0)


def last_to_pass(guide: np.ndarray, held_out: np.ndarray, confidence_level: float) -> float | None:
    """The loosest cut before the first failure, from the p-values of two sets of rows at each cut."""
    start = int(guide.argmin())
    passed = int(np.logical_and.accumulate(held_out[start:] <= 1 - confidence_level).sum())
    return float(CUTS[start + passed - 1]) if passed else None


def most_that_passes(cut: Callable[[float], float | None], precision: float) -> float | None:
    """A lower precision that has a cut, while the next thousandth has none."""
    steps = range(1, math.ceil(precision * 1000))
    refused = bisect_left(steps, True, key=lambda step: cut(step / 1000) is None)
    return steps[refused - 1] / 1000 if refused else None


def _p_values(tally: np.ndarray, precision: float) -> np.ndarray:
    """The chance of so few mistakes, were the precision no better than promised."""
    return bdtr(tally.min(0), tally[0], 1 - precision)


_SET_CUTS = CUTS[CUTS > 0.5]  # a lower one would add nodes that are more likely wrong than right


def listed(p: Tensor, edges: Tensor, cut: float) -> Tensor:
    """The mask of the nodes that reach `cut` while none of their children does. `p` is `[rows, n - 1]`."""
    return (p >= cut) & (highest_children(p, edges) < cut)


def tally_sets(p: Tensor, truth: Tensor, edges: Tensor) -> Tensor:
    """`[5, cuts]`: the sums of k, w, k², w² and kw over rows that list k nodes, of which w are wrong."""
    first, last = (torch.searchsorted(-_SET_CUTS, -x.contiguous()) for x in (p, highest_children(p, edges)))

    def counts(nodes: Tensor) -> Tensor:
        changes = torch.zeros(len(p), len(_SET_CUTS) + 1, dtype=torch.long)
        return changes.scatter_add_(1, first, nodes).scatter_add_(1, last, -nodes).cumsum(1)[:, :-1]

    k, w = counts(torch.ones_like(first)), counts((truth == 0).long())
    return torch.stack([k, w, k * k, w * w, k * w]).sum(1)


def promised_cut(guide: Tensor, held_out: Tensor, precision: float, confidence_level: float) -> float:
    """The probability that a node needs for `precision` to hold, from two `tally_sets`; or a `Refusal`."""

    def cut(precision: float) -> float | None:
        return last_to_pass(
            _clustered_p_values(guide, precision), _clustered_p_values(held_out, precision), confidence_level
        )

    if (found := cut(precision)) is not None:
        return found
    best = most_that_passes(cut, precision)
    raise Refusal(
        f"a precision of {precision:g} cannot be promised at {confidence_level:.0%} confidence: "
        + (f"the most is {best:g}" if best else "none can")
        + "; ask for less, train with more rows, or give `hierloss calibrate` a larger audit"
    )


def _clustered_p_values(tally: Tensor, precision: float) -> np.ndarray:
    """The chance of so few mistakes, were the precision no better than promised."""
    k, w, kk, ww, kw = tally.double().numpy()
    rate, together = w / k.clip(1), kk / k.clip(1)
    # One more mistake is assumed, of a whole row: few mistakes say little about how they cluster.
    effect = (ww - 2 * rate * kw + rate**2 * kk + together**2) / (w * (1 - rate) + together.clip(1))
    nodes, wrong = k / effect.clip(1), w / effect.clip(1)
    return np.where(nodes > wrong, betainc((nodes - wrong).clip(1e-9), wrong + 1, precision), 1)
