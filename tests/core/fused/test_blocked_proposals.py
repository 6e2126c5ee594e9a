import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.speed.measure import peak_memory
from hierloss import CascadeDecoder
from hierloss._core import fused
from hierloss.functional import blocked_proposals
from tests.core.fused.problems import problem, wide_tree
from tests.reference import seeds, trees


@given(trees(20), seeds, st.sampled_from([-1.0, 0.5, 3.0]))
def test_decoding_equals_the_definition(ref, seed, threshold):
    head = problem(ref.tree, (170,), offset=0, depth=1, seed=seed)[:3]
    found = CascadeDecoder(ref.tree, thresholds=threshold)(blocked_proposals(*head, ref.tree))
    thresholds = [threshold] * ref.height
    assert found.tolist() == [ref.decode(ref.expand(row), thresholds) for row in F.linear(*head).tolist()]


@pytest.mark.parametrize("internal_labels", [False, True])
@pytest.mark.parametrize("rows", [(70,), (3, 20), (0,), ()])
@pytest.mark.parametrize("autocast", [False, True])
def test_equals_the_plain_proposals(internal_labels, rows, autocast):
    *head, _, tree = problem(wide_tree(6, internal_labels), rows)
    with torch.autocast("cpu", enabled=autocast):
        assert_close(blocked_proposals(*head, tree), CascadeDecoder(tree)._propose(F.linear(*head)))


def test_a_level_with_a_nan_abstains():
    *head, _, tree = problem(wide_tree(), offset=8)
    head[2][100] = torch.nan
    assert tree.levels[CascadeDecoder(tree)(blocked_proposals(*head, tree))].max() == 2


def test_tuning_equals_tuning_on_scores():
    features, weight, bias, target, tree = problem(wide_tree())
    batches = zip(features.split(30), target.split(30), strict=True)
    found = CascadeDecoder(tree).tune_batches(
        (blocked_proposals(x, weight, bias, tree), y) for x, y in batches
    )
    assert_close(
        found.thresholds, CascadeDecoder(tree).tune(F.linear(features, weight, bias), target).thresholds
    )
    assert not torch.equal(found.thresholds, CascadeDecoder(tree).thresholds)


def test_proposals_that_do_not_fit_are_refused():
    *head, target, tree = problem(wide_tree())
    proposals = blocked_proposals(*head, tree)
    with pytest.raises(ValueError, match=r"target of shape \[70\]"):
        CascadeDecoder(tree).tune(proposals, target[:5])
    with pytest.raises(ValueError, match=r"tree.height.*\[70, 3\]"):
        CascadeDecoder(tree.from_paths(["a", "b"]))(proposals)


def test_memory_stays_far_below_that_of_the_scores(monkeypatch):
    monkeypatch.setattr(fused, "_CPU_BLOCK", 2**16)
    *head, _, tree = problem(wide_tree(20), (1024,))
    peak = peak_memory(lambda: blocked_proposals(*head, tree), torch.device("cpu"))
    assert peak < 1024 * tree.num_scores * 4 / 10
