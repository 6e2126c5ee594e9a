"""The page's counts against the definitions."""

from collections import Counter

import pytest
import torch
from hypothesis import given

from hierloss._report.outcomes import Outcomes, likely_range
from hierloss._report.pages import percent
from tests.reference import seeds, trees
from tests.report.runs import findings


def random_run(ref, seed):
    generator = torch.Generator().manual_seed(seed)
    prediction, target = torch.randint(ref.n, (2, 30), generator=generator)
    run = findings(ref.tree, prediction, target, confidence=torch.rand(30, generator=generator))
    return run, list(zip(prediction.tolist(), target.tolist(), strict=True))


@given(trees(), seeds)
def test_each_row_has_one_outcome_overall_and_at_each_level(ref, seed):
    run, pairs = random_run(ref, seed)
    found = Outcomes(run)
    kinds = Counter(
        "unanswered" if p == ref.root else "exact" if p == y else "broader" if ref.is_under(y, p) else "wrong"
        for p, y in pairs
    )
    assert kinds == Counter(
        {kind: getattr(found, kind) for kind in ("unanswered", "exact", "broader", "wrong")}
    )
    assert found.root_distance == pytest.approx(sum(ref.distance(ref.root, y) for _, y in pairs) / 30)
    assert len(found.levels()) == max(ref.level(y) for _, y in pairs)
    for j, line in enumerate(found.levels(), 1):
        cut = [(ref.ancestor(p, j), ref.ancestor(y, j)) for p, y in pairs if ref.level(y) >= j]
        right, wrong = sum(p == y for p, y in cut), sum(not ref.is_under(y, p) for p, y in cut)
        nodes = len(ref.up_to(j)) - len(ref.up_to(j - 1))
        assert line == (j, nodes, len(cut), right, len(cut) - right - wrong, wrong)


@given(trees(), seeds)
def test_confusions_are_the_commonest_wrong_turns(ref, seed):
    run, pairs = random_run(ref, seed)
    turns = Counter()
    for p, y in pairs:
        if astray := ref.closure(p) - ref.closure(y):
            first = min(astray, key=ref.level)
            turns[ref.ancestor(y, ref.level(first)), first] += 1
    found = Outcomes(run).confusions()
    assert [turn.mistakes for turn in found] == sorted(turns.values(), reverse=True)[:10]
    for turn in found:
        assert turn.mistakes == turns[turn.truth, turn.answer]
        assert turn.rows == sum(ref.ancestor(y, ref.level(turn.answer)) == turn.truth for _, y in pairs)


@given(trees(), seeds)
def test_mistakes_are_the_farthest_then_the_most_confident(ref, seed):
    run, pairs = random_run(ref, seed)
    wrong = [i for i, (p, y) in enumerate(pairs) if not ref.is_under(y, p)]
    wrong.sort(key=lambda i: (-ref.distance(*pairs[i]), -run.confidence[i]))
    found = [(case.row, case.text, case.answer, case.truth) for case in Outcomes(run).mistakes()]
    assert found == [(i + 1, run.texts[i], *pairs[i]) for i in wrong[:10]]


def test_likely_range_is_wilsons():
    assert likely_range(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_a_share_is_never_rounded_to_all_or_none():
    shares = [0, 0.0004, 0.5, 0.9996, 1]
    assert list(map(percent, shares)) == ["0%", "<0.1%", "50.0%", ">99.9%", "100%"]
