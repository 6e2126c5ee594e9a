import re

import numpy as np
import pytest
import torch
from hypothesis import given
from scipy.stats import binomtest

from hierloss import Hierarchy
from hierloss._calibration.calibrator import Calibrator, chains_of
from hierloss._calibration.promise import CUTS, Counts, Promises, acceptable_nodes, last_to_pass
from hierloss._calibration.temperature import fit_logit_scale
from hierloss.metrics._trees import calibration_error
from tests.reference import seeds, trees

TREE = Hierarchy.from_paths([f"{a} > {b}" for a in "abc" for b in "wxyz"])


def simulate(rows, overconfidence=2.0):
    """Logits that overstate the distribution which the targets are drawn from."""
    logits = 4 * torch.randn(rows, len(TREE.labels))
    return logits * overconfidence, TREE.labels[logits.softmax(1).multinomial(1)[:, 0]]


def evidence_of(logits, target):
    calibrator = Calibrator(TREE)
    return calibrator.observe(calibrator.chances(logits), target)


def promises_of(rows, **options):
    return Promises([evidence_of(*simulate(rows)) for _ in range(2)], acceptable_nodes(TREE, **options), 0.9)


@pytest.mark.parametrize("options", [{}, {"leaves_only": True}])
def test_the_promise_holds_at_its_stated_rate(options):
    acceptable, trials = acceptable_nodes(TREE, **options), 400
    answered, wrong, _ = evidence_of(*simulate(100_000)).tally(acceptable)[0]
    true_precision = dict(zip(CUTS.tolist(), 1 - wrong / answered, strict=True))
    cuts = (promises_of(400, **options).cuts(0.9) for _ in range(trials))
    found = [true_precision[cut[0]] for cut in cuts if cut is not None]
    broken = sum(precision < 0.9 for precision in found)
    assert binomtest(broken, trials, 0.1, alternative="greater").pvalue > 0.05
    assert len(found) > 0.8 * trials  # neither kept by refusing
    assert np.mean(found) < 0.94  # nor by needless caution


def test_a_refusal_names_a_precision_that_can_be_promised():
    promises = promises_of(60)
    best = float(re.search(r"the most is (0\.\d+)", str(promises.refusal(0.99)))[1])
    assert 0 <= promises.cuts(best)[0] <= 1
    assert promises.cuts(best + 0.001) is None
    for precision in (95, 0, 1):
        with pytest.raises(ValueError, match="precision"):
            promises.cuts(precision)


def test_a_refusal_says_how_many_rows_it_would_take():
    def promises(rows, wrong):
        target = TREE.labels[(torch.arange(rows) < wrong).long()]
        evidence = evidence_of(9 * torch.eye(12)[[0] * rows], target)
        return Promises([evidence, evidence], acceptable_nodes(TREE, leaves_only=True), 0.9)

    assert (promises(44, 0).cuts(0.95), promises(45, 0).cuts(0.95)[0]) == (None, 0)  # 0.95 ** 45 < 0.1
    assert "rests on 20 rows. An audit of about 5" in str(promises(20, 0).refusal(0.95))
    needed = int(re.search(r"(\d+) random", str(promises(100, 3).refusal(0.95)))[1])
    assert promises(needed, round(0.03 * needed)).cuts(0.95) is not None
    assert promises(needed // 3, round(0.01 * needed)).cuts(0.95) is None
    assert "unlikely to help" in str(promises(100, 6).refusal(0.95))


@pytest.mark.parametrize(("rows", "wrong"), [(60, 0), (60, 3), (400, 31), (5, 5)])
def test_the_bound_and_the_interval_are_the_exact_binomial_ones(rows, wrong):
    exact, counts = binomtest(rows - wrong, rows, 0.9, alternative="greater"), Counts(rows, wrong, rows)
    assert counts.p_value(0.9) == pytest.approx(exact.pvalue)
    assert counts.interval() == pytest.approx(tuple(binomtest(rows - wrong, rows).proportion_ci()))
    assert Counts(3 * rows, 3 * wrong, 9 * rows).interval() == pytest.approx(counts.interval())  # in threes


def test_one_unlucky_cut_ends_in_no_refusal():
    answered = np.arange(1, 301)
    guide = Counts(answered, np.where(answered > 100, answered // 5, 0), answered)
    unlucky = Counts(answered, 7 * (answered > 90) + (answered > 240) * 50, answered)
    assert unlucky.p_value(0.9)[99] > 0.1
    assert last_to_pass(guide, unlucky, 0.9, 0.9) == CUTS[239]


@given(trees(), seeds)
def test_probabilities_chains_and_tallies_equal_the_definitions(ref, seed):
    torch.manual_seed(seed)
    calibrator, target = Calibrator(ref.tree), ref.targets(6, seed)
    chances = calibrator.chances(2 * torch.randn(6, len(ref.labels)))
    p, mass = chances.p, chances.masses()
    under = torch.tensor([[ref.is_under(y, v) for v in range(ref.n)] for y in ref.labels])
    torch.testing.assert_close(mass, p @ under.float())
    torch.testing.assert_close(mass[:, ref.root], torch.ones(6))
    chains = chains_of(chances)
    assert chains.answer(0.5, ref.root).tolist() == [ref.best_answer(row) for row in p.tolist()]
    tally = calibrator.observe(chances, target).tally(acceptable_nodes(ref.tree, leaves_only=True))[0, :2]
    for at in (0, 200, 250, -1):
        pairs = zip(chains.answer(CUTS[at], ref.root).tolist(), target.tolist(), strict=True)
        wrong = [not ref.is_under(y, v) for v, y in pairs if v in ref.leaves]
        assert tally[:, at].tolist() == [len(wrong), sum(wrong)]


@pytest.mark.parametrize("overconfidence", [0.01, 1, 50])
def test_the_temperature_undoes_overconfidence(overconfidence):
    scale = fit_logit_scale(
        TREE.labels, lambda logits: logits, [simulate(3000, overconfidence) for _ in range(2)]
    )
    assert scale * overconfidence == pytest.approx(1, abs=0.06)


def test_the_temperature_is_finite_where_every_row_is_right_or_the_logits_say_nothing():
    logits = torch.eye(len(TREE.labels))
    assert 1 < fit_logit_scale(TREE.labels, lambda x: x, [(logits, TREE.labels)]) < 20
    assert fit_logit_scale(TREE.labels, lambda x: 0 * x, [(logits, TREE.labels)]) == 1


def test_confidence_is_calibrated_even_where_no_temperature_would_do():
    def distorted(rows):
        """The likeliest label is overstated and the others understated."""
        logits, target = simulate(rows, 1)
        return 0.4 * logits + 3 * (logits == logits.amax(1, keepdim=True)), target

    def predict(logits):
        return TREE.labels[logits.argmax(1)]

    calibrator, (logits, target) = Calibrator(TREE), distorted(3000)
    calibrator.logit_scale.fill_(fit_logit_scale(TREE.labels, lambda x: x, [(logits, target)]))
    calibrator.fit_confidence([(calibrator.chances(logits), predict(logits), target)])
    logits, target = distorted(20_000)
    correct, stated = predict(logits) == target, calibrator.chances(logits).p.amax(1)
    assert calibration_error(stated, correct) > 0.04
    assert calibration_error(calibrator.platt_scaled(stated), correct) < 0.025
