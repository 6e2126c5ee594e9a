import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.speed.measure import peak_memory
from hierloss._core import fused
from hierloss.functional import cascade_hinge_loss, fused_cascade_loss
from tests.core.fused.problems import OFFSETS, assert_as_accurate, problem, wide_tree
from tests.reference import seeds, trees

offsets = pytest.mark.parametrize("offset", OFFSETS)
layouts = pytest.mark.parametrize("sparse_grad", [False, True])


@given(trees(), seeds, st.sampled_from(OFFSETS))
def test_equals_the_definition(ref, seed, offset):
    case, weights = problem(ref.tree, (40,), offset=offset, seed=seed), [2.0, 0.0, 0.5] * 3
    expected = [
        0.0 if y == -100 else float(ref.loss(ref.expand(row), y, weights))
        for row, y in zip(F.linear(*case[:3]).tolist(), case.target.tolist(), strict=True)
    ]
    found = fused_cascade_loss(*case, reduction="none", level_weights=weights[: ref.height])
    assert_close(found, torch.tensor(expected))


@given(
    trees(20),
    seeds,
    st.sampled_from(OFFSETS),
    st.sampled_from([(70,), (8, 9), (1,), ()]),
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
)
def test_gradients_equal_the_plain_ones(ref, seed, offset, rows, reduction, sparse_grad):
    case = problem(ref.tree, rows, offset=offset, seed=seed).to(torch.float64)
    options = {"reduction": reduction, "level_weights": torch.arange(ref.height, 0, -1) / 2}
    assert_close(case.fused(sparse_grad=sparse_grad, **options), case.plain(**options))


@offsets
@layouts
@pytest.mark.parametrize("internal_labels", [False, True])
@pytest.mark.parametrize("room", [0, 40, 10**6])
def test_listed_and_crowded_blocks_mix(offset, sparse_grad, internal_labels, room, monkeypatch):
    monkeypatch.setattr(fused, "_MOST_LISTED", room)
    case = problem(wide_tree(6, internal_labels), offset=offset)
    assert_close(case.fused(reduction="none", sparse_grad=sparse_grad), case.plain(reduction="none"))


@layouts
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [0, 3])
def test_no_row_counts(rows, reduction, sparse_grad):
    case = problem(wide_tree(), (rows,))
    case.target.fill_(7)
    case.features.fill_(torch.nan)
    found = case.fused(reduction=reduction, sparse_grad=sparse_grad, ignore_index=7)
    loss = torch.zeros(rows if reduction == "none" else ())
    assert_close(found, (loss, *map(torch.zeros_like, case[:3])))


@offsets
@pytest.mark.parametrize(("part", "row"), [(0, 1), (1, 0), (1, 200), (2, 0), (2, 200)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_reach_the_same_rows(offset, part, row, value):
    case = problem(wide_tree(), offset=offset)
    case[part][row] = value
    assert_close(case.fused(reduction="none")[0], case.plain(reduction="none")[0], equal_nan=True)


@offsets
@layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(offset, sparse_grad, dtype, autocast):
    case = problem(wide_tree(), offset=offset)
    case.features.add_(torch.randn_like(case.features) / 10)
    exact = case.to(torch.float64).plain()
    case = case if autocast else case.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        assert_as_accurate(case.fused(sparse_grad=sparse_grad), case.plain(), exact)


def test_half_precision_is_added_up_in_float32():
    case = problem(wide_tree(), offset=1000).to(torch.float16)
    loss = fused_cascade_loss(*case)
    assert loss > torch.finfo(torch.float16).max
    assert_close(loss, case.plain()[0])


@layouts
def test_without_a_bias_and_with_strided_operands(sparse_grad):
    case = problem(wide_tree())
    case = case._replace(features=case.features.T.contiguous().T, weight=case.weight.T.contiguous().T)
    found = case.run(
        lambda x, w, b: fused_cascade_loss(x, w, None, *case[3:], sparse_grad=sparse_grad) + b.sum()
    )
    assert_close(found, case.run(lambda x, w, b: cascade_hinge_loss(x @ w.T, *case[3:]) + b.sum()))


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_gradients_accumulate_like_any_other(sparse_grad, dtype, monkeypatch):
    case = problem(wide_tree()).to(dtype)
    expected = case.fused()[2]
    monkeypatch.setattr("hierloss._core.tensors._HUGE", 1)
    assert torch.equal(case.fused(sparse_grad=sparse_grad)[2], expected)
    case.weight.requires_grad_()
    fused_cascade_loss(*case, sparse_grad=sparse_grad).backward()
    once = case.weight.grad.to_dense().clone()
    fused_cascade_loss(*case, sparse_grad=sparse_grad).backward()
    assert_close(case.weight.grad.to_dense(), 2 * once)


def test_sparse_gradients_hold_only_active_columns_and_train():
    features, weight, bias, target, tree = problem(wide_tree(), (2,), offset=-40)
    optimizer = torch.optim.SparseAdam([weight.requires_grad_(), bias.requires_grad_()], lr=0.1)
    before = fused_cascade_loss(features, weight, bias, target, tree, sparse_grad=True)
    before.backward()
    for grad in (weight.grad, bias.grad):
        assert grad.coalesce().indices()[0].tolist() == tree.ancestors[target, 1:].unique().tolist()
    optimizer.step()
    assert fused_cascade_loss(features, weight, bias, target, tree) < before


@offsets
def test_memory_stays_far_below_that_of_the_scores(offset, monkeypatch):
    monkeypatch.setattr(fused, "_CPU_BLOCK", 2**16)
    monkeypatch.setattr(fused, "_MOST_LISTED", 2**13)
    case = problem(wide_tree(20), (1024,), offset=offset)
    assert peak_memory(case.fused, torch.device("cpu")) < 1024 * case.tree.num_scores * 4 / 10


def test_works_inside_a_compiled_function():
    case = problem(wide_tree())
    compiled = torch.compile(lambda *head: fused_cascade_loss(*head, *case[3:]), backend="aot_eager")
    assert_close(case.run(compiled), case.plain())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"impl": "cuda"}, "impl must be one of .* 'cuda'"),
        ({"impl": "triton"}, "use impl='auto'"),
        ({"reduction": "avg"}, "'avg'"),
        ({"level_weights": [1.0]}, "each of 3 levels"),
        ({"weight": torch.zeros(4, 261)}, r"\[261, in_features\].*\[4, 261\]"),
        ({"bias": torch.zeros(3)}, r"\[261\].*\[3\]"),
        ({"features": torch.zeros(70, 5)}, r"\[70, 5\]"),
        ({"features": torch.zeros(70, 4).double()}, "float64 on cpu, torch.float32"),
        ({"target": torch.zeros(70).long()}, "tree.encode"),
        ({"target": torch.tensor([260])}, r"target of shape \[70\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fused_cascade_loss(**problem(wide_tree())._asdict() | change)
