import re

import numpy as np
import pytest
import torch
from hypothesis import given
from scipy.stats import binomtest

from hierloss import Hierarchy
from hierloss._calibration.calibrator import Calibrator, is_correct
from hierloss._calibration.promise import CUTS, Evidence, acceptable_nodes, promised_cut
from hierloss._calibration.temperature import fit_logit_scale
from hierloss.metrics._summary import calibration_error
from tests.reference import seeds, trees

TREE = Hierarchy.from_paths([f"{a} > {b}" for a in "abc" for b in "wxyz"])


def simulate(rows, overconfidence=2.0):
    """Logits that overstate the distribution which the targets are drawn from."""
    logits = 4 * torch.randn(rows, len(TREE.labels))
    return logits * overconfidence, TREE.labels[logits.softmax(1).multinomial(1)[:, 0]]


def evidence_of(logits, target):
    calibrator = Calibrator(TREE)
    chains = calibrator.chains(*calibrator.masses(logits))
    return Evidence(*chains, is_correct(TREE, chains.nodes, target[:, None]))


@pytest.mark.parametrize("options", [{}, {"leaves_only": True}])
def test_the_promise_holds_at_its_stated_rate(options):
    acceptable, trials = acceptable_nodes(TREE, **options), 400
    answered, wrong = evidence_of(*simulate(100_000)).tally(acceptable)
    true_precision = dict(zip(CUTS.tolist(), 1 - wrong / answered, strict=True))
    found = []
    for _ in range(trials):
        halves = [evidence_of(*simulate(400)).tally(acceptable) for _ in range(2)]
        try:
            found.append(true_precision[promised_cut(*halves, 0.9, 0.9)])
        except ValueError:
            continue
    broken = sum(precision < 0.9 for precision in found)
    assert binomtest(broken, trials, 0.1, alternative="greater").pvalue > 0.05
    assert len(found) > 0.8 * trials  # neither kept by refusing
    assert np.mean(found) < 0.94  # nor by needless caution


def test_a_refusal_names_a_precision_that_can_be_promised():
    halves = [evidence_of(*simulate(60)).tally(acceptable_nodes(TREE)) for _ in range(2)]
    with pytest.raises(ValueError, match="would need 230 without a mistake") as refusal:
        promised_cut(*halves, 0.99, 0.9)
    best = float(re.search(r"the most is (0\.\d+)", str(refusal.value))[1])
    assert 0 <= promised_cut(*halves, best, 0.9) <= 1
    for precision in (best + 0.001, 95, 0, 1):
        with pytest.raises(ValueError, match="precision"):
            promised_cut(*halves, precision, 0.9)


@given(trees(), seeds)
def test_probabilities_chains_and_tallies_equal_the_definitions(ref, seed):
    torch.manual_seed(seed)
    calibrator, target = Calibrator(ref.tree), ref.targets(6, seed)
    p, mass = calibrator.masses(2 * torch.randn(6, len(ref.labels)))
    under = torch.tensor([[ref.is_under(y, v) for v in range(ref.n)] for y in ref.labels])
    torch.testing.assert_close(mass, p @ under.float())
    torch.testing.assert_close(mass[:, 0], torch.ones(6))
    chains = calibrator.chains(p, mass)
    assert chains.answer(0.5).tolist() == [ref.best_answer(row) for row in p.tolist()]
    evidence = Evidence(*chains, is_correct(ref.tree, chains.nodes, target[:, None]))
    tally = evidence.tally(acceptable_nodes(ref.tree, leaves_only=True))
    for at in (0, 200, 250, -1):
        pairs = zip(chains.answer(CUTS[at]).tolist(), target.tolist(), strict=True)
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

    calibrator = Calibrator(TREE).fit_batches(lambda x: x, predict, [distorted(3000)], [distorted(1)])
    logits, target = distorted(20_000)
    correct, stated = predict(logits) == target, calibrator.masses(logits)[0].amax(1)
    assert calibration_error(stated, correct) > 0.04
    assert calibration_error(calibrator.platt_scaled(stated), correct) < 0.025
