"""The CPU's shortcuts on wide tensors, which the tiny trees of the other tests never reach."""

import pytest
import torch
from torch.testing import assert_close

from hierloss import CascadeHingeLoss
from hierloss._core import log_odds, tensors
from tests.core.fused.problems import problem, wide_tree
from tests.reference import grid_scores


@pytest.mark.parametrize("width", [512, 513, 767, 1000])
@pytest.mark.parametrize("rows", [(), (0,), (3, 40)])
def test_row_max_is_max_with_its_ties_and_nans(width, rows):
    values = grid_scores(0, *rows, width + 2)[..., 2:]
    for share, value in [(0.002, 3), (0.0005, torch.nan), (1, -torch.inf)]:
        values[torch.rand(values.shape) < share] = value
        assert_close(tensors.row_max(values), tuple(values.max(-1)), equal_nan=True)


@pytest.mark.parametrize("internal_labels", [False, True])
@pytest.mark.parametrize("spread", [1, 29])
def test_blocks_of_rows_in_linear_space_equal_one_pass_in_log_space(internal_labels, spread, monkeypatch):
    *_, target, tree = problem(wide_tree(9, internal_labels), (10,))
    logits = torch.empty(10, len(tree.labels)).uniform_(-spread, spread)

    def step(logits):
        scores = log_odds.LogOdds(tree, margin=2)(logits.requires_grad_())
        loss = CascadeHingeLoss(tree, reduction="none")(scores, target)
        return scores, loss, torch.autograd.grad(loss, logits, 2**16 * torch.arange(10.0))[0] / 2**16

    with monkeypatch.context() as patch:
        patch.setattr(log_odds, "_LINEAR_RANGE", 0)
        expected = step(logits.double())
    monkeypatch.setattr(tensors, "_BLOCK", 3 * tree.num_scores)
    assert_close(step(logits), expected, check_dtype=False, atol=1e-3, rtol=1e-4)
