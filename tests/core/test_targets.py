"""Weights, soft targets, smoothing, partial labels and pixels, against the definitions and torch's own."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from hierloss import Cascade, CascadeDecoder, CascadeHead, CascadeHingeLoss, Hierarchy
from hierloss.functional import cascade_hinge_loss
from hierloss.methods import Softmax
from tests.reference import grid_scores, seeds, trees

TREE = Hierarchy.from_paths(["a", "b > c", "b > d"])
smoothings = st.sampled_from([0.0, 0.25, 1.0])
pytestmark = pytest.mark.usefixtures("either_path")


def loss_of_each_label(ref, scores):
    return torch.tensor(
        [[float(ref.loss(ref.expand(row), y)) for y in ref.labels] for row in scores.tolist()]
    )


def partial_loss(ref, row, node):
    """The loss of the levels' scores, less those of the nodes whose truth `node` leaves open."""
    if node in ref.leaves or node < len(ref.classes):
        return ref.loss(ref.expand(row), node)
    total = 0
    for j, scores in enumerate(ref.expand(row), 1):
        for v, u in zip(ref.up_to(j), scores, strict=True):
            if j <= ref.level(node) or not ref.is_under(v, node):
                total += max(0, 1 - u if v == ref.ancestor(node, j) else 1 + u)
    return total


@given(trees(), seeds, smoothings, st.booleans(), st.booleans())
def test_the_options_mean_what_they_do_for_cross_entropy(ref, seed, smoothing, soft, weighted):
    """`cross_entropy` is linear in the log-probabilities, so its gradient tells each label's share."""
    torch.manual_seed(seed)
    labels, scores = torch.tensor(ref.labels), grid_scores(seed, 5, ref.tree.num_scores)
    options = {"label_smoothing": smoothing, "weight": torch.rand(len(labels)) + 0.1 if weighted else None}
    index = torch.randn(5, len(labels)).softmax(1) if soft else torch.randint(len(labels), (5,))
    target = index if soft else labels[index]
    if not soft:
        index[0] = target[0] = -100
    weight = options["weight"] if weighted else torch.ones(len(labels))
    counted = torch.ones(5) if soft else (index >= 0).float()
    belief = index if soft else F.one_hot(index.clamp_min(0), len(labels))
    shares = ((1 - smoothing) * belief + smoothing / len(labels)) * weight * counted[:, None]
    divisor = 5 if soft else (weight[index.clamp_min(0)] * counted).sum()
    logits = torch.randn(5, len(labels))
    assert_close(F.cross_entropy(logits, index, **options), -(shares * logits.log_softmax(1)).sum() / divisor)

    rows = (shares * loss_of_each_label(ref, scores)).sum(1)
    for form in (scores, ref.tree.split_levels(scores)):
        assert_close(cascade_hinge_loss(form, target, ref.tree, reduction="none", **options), rows)
        assert_close(CascadeHingeLoss(ref.tree, **options)(form, target), rows.sum() / divisor)

    head, features = Cascade(3, ref.tree, cross_entropy=0.25, **options), 20 * torch.randn(5, 3)
    hinge = CascadeHingeLoss(ref.tree, **options)(head.head(features), target) / ref.height
    entropy = F.cross_entropy(head.label_logits(features), index, **options)
    assert_close(head.loss(features, target), 0.75 * hinge + 0.25 * entropy, atol=1e-4, rtol=1e-4)


@given(trees(), seeds)
def test_a_partial_label_leaves_the_columns_below_it_alone(ref, seed):
    target = torch.arange(ref.n)
    scores = grid_scores(seed, ref.n, ref.tree.num_scores).requires_grad_()
    criterion = CascadeHingeLoss(ref.tree, partial_labels=True, reduction="none")
    expected = torch.tensor([float(partial_loss(ref, row, y)) for y, row in enumerate(scores.tolist())])
    assert_close(criterion(scores, target), expected)
    assert_close(criterion(ref.tree.split_levels(scores), target), expected)
    assert_close(criterion(scores, torch.eye(ref.n)), expected)
    for smoothing in (0, 0.1):
        loss = cascade_hinge_loss(scores, target, ref.tree, partial_labels=True, label_smoothing=smoothing)
        (grad,) = torch.autograd.grad(loss, scores)
        assert not any(
            grad[y, v] for y in range(ref.root, ref.n) for v in range(ref.n) if v != y and ref.is_under(v, y)
        )


@given(trees(), seeds)
def test_cross_entropy_of_a_partial_label_is_that_of_its_subtree(ref, seed):
    torch.manual_seed(seed)
    features, target = 20 * torch.randn(ref.n, 3), torch.arange(ref.n)
    within = torch.tensor([[ref.is_under(y, v) for y in ref.labels] for v in range(ref.n)])
    within[: ref.root] = torch.eye(ref.root, len(ref.labels))  # a class is itself alone
    for head in (
        Cascade(3, ref.tree, cross_entropy=1, partial_labels=True),
        Softmax(3, ref.tree, partial_labels=True),
    ):
        expected = -(head.label_logits(features).softmax(1) * within).sum(1).log().mean()
        assert_close(head.loss(features, target), expected, atol=1e-4, rtol=1e-4)


@given(trees(), seeds, st.booleans())
def test_columns_in_dimension_1_are_a_row_for_each_pixel(ref, seed, soft):
    scores, target = grid_scores(seed, 2, ref.tree.num_scores, 3, 4), ref.targets(24, seed).view(2, 3, 4)
    pixels = [ref.expand(row) for row in scores.movedim(1, -1).flatten(0, 2).tolist()]
    expected = [
        float(ref.loss(levels, y)) for levels, y in zip(pixels, target.flatten().tolist(), strict=True)
    ]
    target = F.one_hot(target, ref.n).movedim(-1, 1).float() if soft else target
    found = CascadeHingeLoss(ref.tree, dim=1, reduction="none")(scores, target)
    assert_close(found, torch.tensor(expected).view(2, 3, 4))
    answers = CascadeDecoder(ref.tree, thresholds=0, dim=1)(scores)
    assert answers.flatten().tolist() == [ref.decode(levels, [0] * ref.height) for levels in pixels]


def test_an_inner_node_weighs_the_mean_of_its_labels():
    scores, target = torch.zeros(1, 5), TREE.encode(["b"])
    plain = cascade_hinge_loss(scores, target, TREE, partial_labels=True, reduction="sum")
    found = cascade_hinge_loss(scores, target, TREE, partial_labels=True, reduction="sum", weight=[9, 1, 3])
    assert found == 2 * plain > 0


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"weight": [1, 2]}, [1], "one number for each"),
        ({"weight": [1, -2, 1]}, [1], "not negative"),
        ({"label_smoothing": 2}, [1], "from 0 to 1"),
        ({}, [[0.5, 0.5]], "a column for each"),
        ({}, [[1.5, -0.5, 0.0]], "no probability"),
        ({}, [[0.0, 0.0, 1.0, 0.0, 0.0]], "no label"),
        ({}, [2], "partial_labels"),
        ({"partial_labels": True}, [5], "5"),
    ],
)
def test_bad_targets_are_refused(options, target, message):
    with pytest.raises(ValueError, match=message):
        CascadeHingeLoss(TREE, **options)(torch.zeros(1, 5), torch.tensor(target))


def test_numpy_is_asked_to_be_a_tensor():
    scores, target = torch.zeros(1, 5), torch.tensor([1])
    for call in (
        lambda: CascadeHingeLoss(TREE)(scores.numpy(), target),
        lambda: CascadeHingeLoss(TREE)(scores, target.numpy()),
        lambda: CascadeDecoder(TREE)(scores.numpy()),
        lambda: CascadeDecoder(TREE).tune(scores, target.numpy()),
        lambda: CascadeHead(5, TREE)(scores.numpy()),
        lambda: Cascade(5, TREE).loss(scores, np.array([1])),
    ):
        with pytest.raises(TypeError, match=r"torch\.as_tensor"):
            call()


@pytest.mark.parametrize(("options", "mark"), [({"partial_labels": True}, 2), ({"ignore_index": 0}, 0)])
def test_rows_without_an_exact_label_take_no_part_in_starting_and_tuning(options, mark):
    tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    target = tree.labels.repeat(40)
    features, cut = torch.eye(5)[target] + torch.randn(120, 5) / 2, (target > 2) & (torch.arange(120) > 30)
    head, plain = Cascade(5, tree, **options), Cascade(5, tree)
    for model, marked in ((head, target.masked_fill(cut, mark)), (plain, target.masked_fill(cut, -100))):
        model.initialize(features, marked)
        model.tune([(features, marked)])
    assert_close(head.state_dict(), plain.state_dict())
