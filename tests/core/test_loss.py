import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hierloss import CascadeHingeLoss, Hierarchy
from hierloss.functional import cascade_hinge_loss
from tests.reference import grid_scores, random_tree, seeds, trees


@pytest.mark.parametrize(
    ("scores", "losses"),
    [
        ([-2, 0.5, 0.2, -0.5, 2, -1.5], [13.7, 5.7, 9.8, 8.3, 4.3]),
        ([-2, 0.3, 0.4, 0.5, 0.5, -1.5], [13.0, 5.8, 8.7, 5.2, 5.2]),
        ([-2, -1, -1, 0.9, -1, 0.9], [9.8, 7.8, 4.0, 4.0, 7.8]),
        ([-1.0] * 6, [4.0] * 5),
    ],
)
def test_worked_values(scores, losses):
    tree = Hierarchy.from_paths(["a", "b > c", "b > d"], internal_labels=True)
    found = CascadeHingeLoss(tree, reduction="none")(torch.tensor([scores] * 5), torch.arange(5))
    assert_close(found, torch.tensor(losses))


@given(trees(), seeds, st.booleans())
def test_both_forms_equal_the_definition_with_its_gradients(ref, seed, weighted):
    scores = grid_scores(seed, 4, ref.tree.num_scores).requires_grad_()
    target, row_weights = ref.targets(4, seed), torch.tensor([1.0, -2.0, 0.0, 0.5])
    weights = [j % 3 * 1.5 for j in range(1, ref.height + 1)] if weighted else None
    rows = zip(scores, target.tolist(), strict=True)
    expected = torch.stack([0 * row.sum() + ref.loss(ref.expand(row), y, weights) for row, y in rows])
    (expected_grad,) = torch.autograd.grad(expected @ row_weights, scores)
    options = {"reduction": "none", "level_weights": weights}
    for form in (scores, ref.tree.split_levels(scores)):
        found = CascadeHingeLoss(ref.tree, **options)(form, target)
        assert_close(found, expected)
        assert_close(cascade_hinge_loss(form, target, ref.tree, **options), expected)
        assert_close(torch.autograd.grad(found @ row_weights, scores)[0], expected_grad)


@given(trees(), seeds)
def test_scores_per_level_are_taken_literally(ref, seed):
    levels = [grid_scores(seed + j, len(ref.up_to(j))) for j in range(1, ref.height + 1)]
    target = ref.targets(1, seed)[0]
    assert CascadeHingeLoss(ref.tree)(levels, target) == ref.loss(levels, int(target))


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3), (2, 0)])
def test_leading_dimensions_and_reductions(shape):
    ref = random_tree(1)
    scores = torch.randn(*shape, ref.tree.num_scores)
    target = ref.targets(torch.Size(shape).numel()).view(shape)
    rows, total, mean = (
        cascade_hinge_loss(scores, target, ref.tree, reduction=r) for r in ("none", "sum", "mean")
    )
    assert rows.shape == shape
    assert_close(total, rows.sum())
    assert_close(mean, rows.mean().nan_to_num())


@pytest.mark.parametrize("ignored", [[1], [0, 1, 2]])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_ignored_rows_give_no_loss_and_no_gradient(ignored, ignore_index):
    ref = random_tree(2)
    scores, target = torch.randn(3, ref.tree.num_scores), ref.targets(3)
    scores[ignored], target[ignored] = torch.nan, ignore_index
    kept = target != ignore_index
    loss = CascadeHingeLoss(ref.tree, ignore_index=ignore_index)(scores.requires_grad_(), target)
    loss.backward()
    assert_close(loss, cascade_hinge_loss(scores[kept], target[kept], ref.tree))
    assert not scores.grad[ignored].any()


def test_the_root_column_is_ignored_and_infinite_margins_cost_nothing():
    tree, inf = Hierarchy.from_paths(["a", "b"]), torch.inf
    scores = torch.tensor([[torch.nan, inf, -inf], [inf, 1e30, -1]], requires_grad=True)
    loss = CascadeHingeLoss(tree)(scores, torch.tensor([1, 1], dtype=torch.int32))
    loss.backward()
    assert loss == 0
    assert not scores.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_adds_up_in_float32(dtype, autocast):
    tree = Hierarchy.from_paths([(str(i),) for i in range(100_000)])
    scores, target = torch.rand(2, tree.num_scores).to(dtype).requires_grad_(), torch.tensor([5, 9])
    exact = scores.detach().double().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=autocast):
        loss = CascadeHingeLoss(tree).to(dtype)(scores, target)
    expected = cascade_hinge_loss(exact, target, tree)
    (loss + expected).backward()
    assert_close(loss, expected.float(), rtol=1e-5, atol=0)
    assert_close(scores.grad, exact.grad.to(dtype))


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ([0], ValueError),
        ([1], ValueError),
        ([9], ValueError),
        ([-1], ValueError),
        ([2.0], TypeError),
        ([True], TypeError),
    ],
)
def test_a_target_that_is_no_label_points_to_encode(target, error):
    with pytest.raises(error, match="encode"):
        CascadeHingeLoss(Hierarchy.from_paths(["a > b", "a > c"]))(torch.zeros(1, 4), torch.tensor(target))


def test_bad_shapes_and_options():
    tree, target = Hierarchy.from_paths(["a > b", "a > c"]), torch.tensor([2])
    for scores, message in [
        (torch.zeros(1, 2), "num_scores"),
        (torch.zeros(2, 4), "needs a target of shape"),
        ([torch.zeros(1, 2)], "2 levels"),
        ([torch.zeros(1, 2), torch.zeros(1, 2)], "level 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            CascadeHingeLoss(tree)(scores, target)
    for options in ({"reduction": "avg"}, {"level_weights": [1]}, {"level_weights": [1, -1]}):
        with pytest.raises(ValueError, match=next(iter(options))):
            CascadeHingeLoss(tree, **options)
