"""Backing answers off until a stated share of them is correct, with a finite-sample guarantee.

A row's answer is the deepest node of its chain whose probability reaches a cut. Cuts are tested from strict
to loose, each with a binomial bound, by Wiens's fallback procedure: the risk of error is shared among a few
starting cuts, a cut that passes hands its share on to the next, and one that fails loses it. The loosest cut
to pass is used.

There are two kinds of row: those that the model answers, and those that the archive does. A promise that
holds for each kind holds for any mix of them. Only an audit, which has the real mix, backs both together.

For sets of labels the promise is about the nodes that are listed: the most specific of those that reach the
cut. A row's nodes tend to be right or wrong together, so the bound gets an effective number of nodes (Korn
and Graubard): their number, over how much more the rows' mistakes vary than independent ones.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import betainc, betaincinv
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.decoder import deepest
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._settings import AnswerOptions, check_min_level

CUTS = torch.cat([torch.linspace(12, -4, 321).sigmoid(), torch.zeros(1)])  # from strict to loose

AUDIT_THAT_TUNES = 800  # rows, from which on a quarter of an audit tunes rather than backs the promise
# The other starting cuts answer these multiples of the first one's rows, and each has this share of the risk.
_RESTARTS, _RESTART_SHARE = (0.5, 1.5, 2.25), 0.1
_TAIL = 0.025  # beyond each end of a 95% interval


class Refusal(ValueError):
    """The rows cannot back the precision that was asked for."""


class Rule(NamedTuple):
    """How deep to answer, and which answers need no review."""

    deep_enough: Tensor  # [n]
    acceptable: Tensor  # [n]: those of them that a promise covers
    cut: float | None  # the probability that the model's answer must reach; None leaves that to the method
    archive_cut: float = 0.0  # and the agreement that the archive's must; either is inf if none is promised
    mixed_cut: float = 0.0  # and that, if coders have given the text several labels


class Counts(NamedTuple):
    """Answered rows, as numbers or as arrays with an entry for each cut.

    Rows that are right or wrong together count as fewer, by Kish's effective size.
    """

    answered: Any
    wrong: Any
    clusters: Any  # the sum of the rows' `Evidence.cluster`

    def p_value(self, precision: float) -> np.ndarray:
        """The chance of so few mistakes, were the precision no better than this."""
        right, wrong = self._effective()
        return np.where(right > 0, betainc(np.maximum(right, 1e-9), wrong + 1, precision), 1)

    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's 95% interval for the precision."""
        right, wrong = self._effective()
        low = betaincinv(right, wrong + 1, _TAIL) if right else 0
        return float(low), float(betaincinv(right + 1, wrong, 1 - _TAIL) if wrong else 1)

    def _effective(self) -> tuple[Any, Any]:
        worth = self.answered / np.maximum(self.clusters, 1e-9)
        return (self.answered - self.wrong) * worth, self.wrong * worth


class Chains(NamedTuple):
    """Each row's candidate answers from level 1 down, and their probabilities; both `[rows, h]`."""

    nodes: Tensor
    probabilities: Tensor

    def answer(self, cut: float, root: int) -> Tensor:
        """The deepest node that is at least as probable as `cut`, else the root."""
        return deepest(self.probabilities >= cut, F.pad(self.nodes, (1, 0), value=root))


class Evidence(NamedTuple):
    """The candidate answers to labelled rows, as in `Chains`, and whether each is correct.

    A row that is always flagged, or that the archive answers, has NaN for its probabilities.
    """

    nodes: Tensor
    probabilities: Tensor
    correct: Tensor
    agreement: Tensor  # [rows]: that of the archive's answer, or -1 if it is always flagged; inf without one
    cluster: Tensor  # [rows]: how many rows are right or wrong together with this one, itself included
    mixed: Tensor  # [rows]: whether the archive has several labels for the text

    @property
    def recalled(self) -> Tensor:
        return self.agreement.isfinite()

    @property
    def rows(self) -> np.ndarray:
        """How many the model answers, and how many the archive."""
        return self.recalled.long().bincount(minlength=2).numpy()

    @property
    def chains(self) -> Chains:
        sureness = torch.where(self.recalled[:, None], self.agreement[:, None], self.probabilities)
        return Chains(self.nodes, sureness.nan_to_num(-1))

    def tally(self, acceptable: Tensor, mixed_cut: float = 0.0) -> np.ndarray:
        """`[2, 3, cuts]`: the `Counts` of the model's answers that are `acceptable`, and of the archive's."""
        # A node is the answer from the cut that it reaches until the one that the next node does.
        first = torch.searchsorted(-CUTS, -self.chains.probabilities) + self.recalled[:, None] * (
            len(CUTS) + 1
        )
        answered = (acceptable[self.nodes] & ~(self.mixed & (self.agreement < mixed_cut))[:, None]).long()
        states = torch.stack([answered, answered * ~self.correct, answered * self.cluster[:, None]])
        changes = states.diff(prepend=torch.zeros_like(states[..., :1])).flatten(1)
        by_cut = changes.new_zeros(3, 2 * (len(CUTS) + 1)).index_add_(1, first.flatten(), changes)
        return by_cut.view(3, 2, -1).cumsum(2)[..., :-1].transpose(0, 1).numpy()

    def counts(self, rule: Rule) -> np.ndarray:
        """`[2, 3]`: the `Counts` of the two kinds of answer that a rule with cuts lets pass."""
        assert rule.cut is not None
        return _at(self.tally(rule.acceptable, rule.mixed_cut), (rule.cut, rule.archive_cut))


def _at(tally: np.ndarray, cuts: Sequence[float]) -> np.ndarray:
    reached = (int((cut <= CUTS).sum()) for cut in cuts)
    return np.stack([np.pad(kind, ((0, 0), (1, 0)))[:, at] for kind, at in zip(tally, reached, strict=True)])


def acceptable_nodes(tree: Hierarchy, *, min_level: int = 1, leaves_only: bool = False) -> Tensor:
    """`[n]`: the nodes that count as an answer, and need no review."""
    check_min_level(min_level, tree.height)
    acceptable = tables_of(tree).levels >= max(min_level, 1)
    return acceptable & ~tables_of(tree).is_inner if leaves_only else acceptable


class Promises:
    """The precisions that labelled rows can back, for answers that are `acceptable` nodes.

    Args:
        evidence: The rows that choose where the tests start, those that are tested, and any further samples.
            A promise that one of those contradicts is not made.
        recalled_share: The share of new rows that the archive is expected to answer. None if the rows are an
            audit, and so show that themselves.
    """

    def __init__(
        self,
        evidence: Sequence[Evidence],
        acceptable: Tensor,
        confidence_level: float,
        recalled_share: float | None = None,
    ) -> None:
        self._evidence, self._acceptable = evidence, acceptable
        self._level, self._recalled_share = confidence_level, recalled_share
        self._rows = evidence[1].rows

    def cuts(self, precision: float) -> tuple[float, float, float] | None:
        """Those of a `Rule` for which `precision` holds; None if it holds for no kind of row."""
        AnswerOptions(precision=precision, confidence_level=self._level)
        guide, held_out, *checks = self._tallies(precision)
        cuts = self._backed(guide, held_out, precision)
        for check in checks:
            is_refuted = [Counts(*kind).interval()[1] < precision for kind in _at(check, cuts)]
            cuts = [math.inf if refuted else cut for cut, refuted in zip(cuts, is_refuted, strict=True)]
            if Counts(*_at(check, cuts).sum(0)).interval()[1] < precision:
                return None
        return (cuts[0], cuts[1], self._mixed_cut(precision)) if min(cuts) < math.inf else None

    def refusal(self, precision: float) -> Refusal:
        """Why `precision` cannot be promised, what can, and how large an audit it would take."""
        guide, held_out, *checks = self._tallies(precision)
        if min(cuts := self._backed(guide, held_out, precision)) < math.inf:
            found = (Counts(*kind) for x in checks for kind in (*_at(x, cuts), _at(x, cuts).sum(0)))
            worst = min(found, key=lambda counts: counts.interval()[1])
            return Refusal(
                f"a precision of {precision:g} is not promised, as the run's test or audit rows contradict "
                f"it: {worst.wrong:,} of {worst.answered:,} answers to them were wrong. If new rows are like "
                "those, give `hierloss calibrate` a random sample of them"
            )
        if rows := self._sufficient_audit(self._evidence[1].tally(self._acceptable), precision):
            advice = (
                f"An audit of about {rows:,} random rows would do, if they are as often right; give it to "
                "`hierloss calibrate`. Or ask for less, or allow shallower answers"
            )
        else:
            advice = (
                "Even the surest answers are not right that often, so auditing more rows is unlikely to "
                "help; ask for less, allow shallower answers, or train with more rows"
            )
        verdict = _out_of_reach(self.cuts, precision, self._level)
        return Refusal(f"{verdict}. The promise rests on {self._rows.sum():,} rows. {advice}")

    def _mixed_cut(self, precision: float) -> float:
        """Copies always agree, and would hide the texts that do not. So each of those must be sure itself."""
        return 0.0 if self._recalled_share is None else precision

    def _tallies(self, precision: float) -> list[np.ndarray]:
        return [rows.tally(self._acceptable, self._mixed_cut(precision)) for rows in self._evidence]

    def _backed(self, guide: np.ndarray, held_out: np.ndarray, precision: float) -> list[float]:
        if self._recalled_share is None:
            guide, held_out = (np.stack([tally.sum(0)] * 2) for tally in (guide, held_out))
        pairs = zip(guide, held_out, strict=True)
        cuts = (last_to_pass(Counts(*a), Counts(*b), precision, self._level) for a, b in pairs)
        return [math.inf if cut is None else cut for cut in cuts]

    def _sufficient_audit(self, tally: np.ndarray, precision: float) -> int | None:
        """The size of one that would pass, at the best cut's present rates of answers and mistakes."""
        share = (
            self._rows[1] / max(self._rows.sum(), 1) if self._recalled_share is None else self._recalled_share
        )
        rates = np.tensordot(np.array([1 - share, share]) / self._rows.clip(1), tally, 1)
        if tally[:, 1].any():  # the best cut is partly a lucky one, so each is charged half a mistake
            rates[1] += 0.5 * rates[0] / tally[:, 0].sum(0).clip(1)
        least = 1.2 * self._rows.sum() if self._recalled_share is None else 0
        level = (1 - self._level) * (1 - len(_RESTARTS) * _RESTART_SHARE)
        for size in np.geomspace(max(least, 20), 100_000, 200):
            answered, wrong = np.floor(size * rates[0]), np.ceil(size * rates[1])
            if Counts(answered, wrong, answered).p_value(precision).min() <= level:
                rows = math.ceil(size if size < AUDIT_THAT_TUNES else size * 4 / 3)
                return rows + -rows % 10 ** max(len(str(rows)) - 2, 0)
        return None


def last_to_pass(guide: Counts, held_out: Counts, precision: float, confidence_level: float) -> float | None:
    """The loosest cut that `held_out` backs. The `guide` says where a test is likeliest to pass."""
    start, most = int(guide.p_value(precision).argmin()), np.maximum.accumulate(held_out.answered)
    shares = np.zeros(len(most))
    shares[start] = 1 - len(_RESTARTS) * _RESTART_SHARE
    np.add.at(
        shares,
        most.searchsorted((np.array(_RESTARTS) * most[start]).clip(1).clip(0, most[-1])),
        _RESTART_SHARE,
    )
    level, last = 0.0, None
    for at, (p, share) in enumerate(zip(held_out.p_value(precision).tolist(), shares.tolist(), strict=True)):
        level += share * (1 - confidence_level)
        level, last = (level, at) if p < level else (0.0, last)
    return None if last is None else float(CUTS[last])


def _out_of_reach(cut: Callable[[float], object], precision: float, confidence_level: float) -> str:
    best = most_that_passes(cut, precision)
    instead = f"the most is {best:g}" if best else "none can"
    return f"a precision of {precision:g} cannot be promised at {confidence_level:.0%} confidence: {instead}"


def most_that_passes(cut: Callable[[float], object], precision: float) -> float | None:
    """A lower precision that has a cut, while the next thousandth has none."""
    steps = range(1, math.ceil(precision * 1000))
    refused = bisect_left(steps, True, key=lambda step: cut(step / 1000) is None)
    return steps[refused - 1] / 1000 if refused else None


_SET_CUTS = CUTS[CUTS > 0.5]  # a lower one would add nodes that are more likely wrong than right


def tally_sets(p: Tensor, below: Tensor, truth: Tensor, cluster: Tensor | None = None) -> Tensor:
    """`[5, cuts]`: the sums of k, w, k², w² and kw over rows that list k nodes, of which w are wrong.

    A node is listed at the cuts that its `p` reaches and the highest of its children's, `below`, does not.
    The rows of a `cluster`, which is as in `Evidence`, count as one row with all their nodes.
    """
    first, last = (torch.searchsorted(-_SET_CUTS, -x.contiguous()) for x in (p, below))

    def counts(nodes: Tensor) -> Tensor:
        changes = torch.zeros(len(p), len(_SET_CUTS) + 1, dtype=torch.long)
        return changes.scatter_add_(1, first, nodes).scatter_add_(1, last, -nodes).cumsum(1)[:, :-1]

    k, w = counts(torch.ones_like(first)), counts((truth == 0).long())
    size = 1 if cluster is None else cluster[:, None]
    return torch.stack([k, w, size * k * k, size * w * w, size * k * w]).sum(1)


def promised_cut(
    guide: Tensor, held_out: Tensor, precision: float, confidence_level: float, test: Tensor | None = None
) -> float:
    """The probability that a node needs for `precision` to hold, from `tally_sets`; or a `Refusal`."""

    def cut(precision: float) -> float | None:
        return last_to_pass(_clustered(guide), _clustered(held_out), precision, confidence_level)

    if (found := cut(precision)) is None:
        raise Refusal(
            f"{_out_of_reach(cut, precision, confidence_level)}; ask for less, train with more rows, or give "
            "`hierloss calibrate` a larger audit"
        )
    if test is not None and test.numel():
        counts = _clustered(test[:, int((found <= CUTS).sum()) - 1])
        if counts.interval()[1] < precision:
            raise Refusal(
                f"a precision of {precision:g} is not promised, as the run's test rows contradict it: "
                f"{counts.wrong:,.0f} of the {counts.answered:,.0f} labels listed for them were wrong"
            )
    return found


def _clustered(tally: Tensor) -> Counts:
    k, w, kk, ww, kw = tally.double().numpy()
    rate, together = w / k.clip(1), kk / k.clip(1)
    # One more mistake is assumed, of a whole row: few mistakes say little about how they cluster.
    effect = (ww - 2 * rate * kw + rate**2 * kk + together**2) / (w * (1 - rate) + together.clip(1))
    return Counts(k, w, k * effect.clip(1))
