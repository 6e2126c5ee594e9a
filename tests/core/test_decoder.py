import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hierloss import CascadeDecoder, CascadeHingeLoss, Hierarchy, MajorityDecoder
from tests.reference import grid_scores, random_tree, seeds, trees


def test_worked_values():
    tree = Hierarchy.from_paths(["a", "b > c", "b > d"], internal_labels=True)
    scores = [
        [-2, 0.5, 0.2, -0.5, 2, -1.5],
        [-2, 0.3, 0.4, 0.5, 0.5, -1.5],
        [-2, -1, -1, 0.9, -1, 0.9],
        [-1] * 6,
    ]
    decoder = CascadeDecoder(tree, thresholds=[1 / 3, 1 / 2])
    assert tree.decode(decoder(torch.tensor(scores))) == ["b > d", "b", "b", ""]
    assert_close(CascadeDecoder(tree).thresholds, decoder.thresholds)


def test_theorem_6_uses_the_diameter():
    tree = Hierarchy.from_paths(["a", "b > d", "b > c > e", "b > c > f"])
    assert_close(CascadeDecoder(tree).thresholds, torch.tensor([1 / 3, 2 / 4, 3 / 5]))


@given(trees())
def test_thresholds_equal_the_definition(ref):
    assert_close(CascadeDecoder(ref.tree).thresholds, torch.tensor(ref.thresholds()))


@given(trees(), seeds, st.sampled_from([0, 1.0, 1.5, -1]))
def test_both_forms_equal_the_definition(either_path, ref, seed, threshold):
    scores = grid_scores(seed, 3, 5, ref.tree.num_scores)
    expected = [
        [ref.decode(ref.expand(row), [threshold] * ref.height) for row in rows] for rows in scores.tolist()
    ]
    decoder = CascadeDecoder(ref.tree, thresholds=threshold)
    for form in (scores, scores.half(), scores.bfloat16(), ref.tree.split_levels(scores)):
        assert decoder(form).tolist() == expected


@pytest.mark.parametrize("shape", [(), (0,), (1,)])
def test_small_batches_keep_their_rank(either_path, shape):
    tree = random_tree(0).tree
    answers = CascadeDecoder(tree)(torch.zeros(*shape, tree.num_scores))
    assert (answers.shape, answers.dtype) == (shape, torch.long)


def test_nan_is_never_confident(either_path):
    tree, nan = Hierarchy.from_paths(["a", "b > c", "b > d"]), torch.nan
    scores = torch.tensor([[nan] * 5, [0, -1, 1, nan, -1], [nan, -1, 1, 1, -1]])
    decoder = CascadeDecoder(tree)
    assert decoder(scores).tolist() == decoder(tree.split_levels(scores)).tolist() == [0, 2, 3]
    assert decoder.tune(scores, torch.tensor([3, 3, 3])).thresholds.isfinite().all()


def test_bad_thresholds_and_no_rows():
    tree = Hierarchy.from_paths(["a > b"])
    for bad in ([0.1], [0.1] * 3, torch.nan):
        with pytest.raises(ValueError, match="thresholds"):
            CascadeDecoder(tree, thresholds=bad)
    with pytest.raises(ValueError, match="no rows"):
        CascadeDecoder(tree).tune(torch.zeros(1, 3), torch.tensor([-100]))


@given(trees(), seeds)
def test_tuning_is_never_worse_than_the_default_however_it_is_fed(ref, seed):
    tree, target = ref.tree, ref.targets(30, seed)
    scores = grid_scores(seed, 30, tree.num_scores)
    tuned = CascadeDecoder(tree).tune(scores, target)
    assert (
        tree.distance(tuned(scores), target).sum()
        <= tree.distance(CascadeDecoder(tree)(scores), target).sum()
    )
    batches = [*zip(scores.split(7), target.split(7), strict=True), (scores, torch.full((30,), -100))]
    assert_close(CascadeDecoder(tree, thresholds=5).tune_batches(iter(batches)).thresholds, tuned.thresholds)


def test_tuning_finds_each_level_its_own_threshold():
    tree = Hierarchy.from_paths(["a > c", "a > d", "b > e", "b > f"])
    confidence = torch.rand(600, 2) * 4 - 2
    scores = torch.full((600, 7), -9.0)
    scores[:, 1], scores[:, 3] = confidence[:, 0], torch.where(confidence[:, 0] > -1, confidence[:, 1], -9)
    target = torch.where(confidence[:, 0] > -1, torch.where(confidence[:, 1] > 1, 3, 4), 5)
    assert_close(
        CascadeDecoder(tree).tune(scores, target).thresholds, torch.tensor([-1.0, 1.0]), atol=0.1, rtol=0
    )


@given(trees(), seeds)
def test_the_majority_node_has_the_least_expected_distance(either_path, ref, seed):
    p = torch.randn(5, len(ref.labels), generator=torch.Generator().manual_seed(seed)).mul(2).softmax(1)
    expected = [ref.best_answer(row) for row in p.tolist()]
    assert MajorityDecoder(ref.tree)(p).tolist() == expected
    assert MajorityDecoder(ref.tree, classes=ref.tree.labels.flip(0))(p.flip(1)).tolist() == expected


def test_the_majority_decoder_refuses_logits():
    with pytest.raises(ValueError, match="softmax"):
        MajorityDecoder(Hierarchy.from_paths(["a", "b"]))(torch.tensor([-1.0, 2.0]))


def minimise_expected_loss(tree, p):
    """Free scores, a row for each distribution in `p`, by projected gradient descent."""
    criterion = CascadeHingeLoss(tree, reduction="none")
    scores = torch.zeros(len(p), 1, tree.num_scores, requires_grad=True)
    for _ in range(30):
        risk = (criterion(scores.expand(-1, p.shape[1], -1), tree.labels.expand_as(p)) * p).sum()
        scores.data = (scores - 0.1 * torch.autograd.grad(risk, scores)[0].sign()).clamp(-0.999, 0.999)
    return scores[:, 0]


@given(trees(), seeds)
def test_consistency(ref, seed):
    p = torch.randn(8, len(ref.labels), generator=torch.Generator().manual_seed(seed)).mul(2).softmax(1)
    answers = CascadeDecoder(ref.tree)(minimise_expected_loss(ref.tree, p))
    assert answers.tolist() == [ref.best_answer(row) for row in p.tolist()]


def test_the_papers_example_1():
    edges = [(1, 2), (1, 3), (2, 4), (2, 5), (3, 6), (3, 7), (6, 8), (6, 9), (7, 10), (7, 11)]
    tree = Hierarchy.from_edges(edges, internal_labels=True)
    p = torch.zeros(1, len(tree))
    p[0, tree.encode(["2", "7", "10", "11"])], p[0, tree.encode(["4", "8"])] = 0.2, 0.1
    assert tree.decode(CascadeDecoder(tree)(minimise_expected_loss(tree, p))) == ["3 > 7"]
    assert tree.decode(MajorityDecoder(tree)(p)) == ["3 > 7"]
