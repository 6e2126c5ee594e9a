"""A coupled head, with and without the CPU's short cuts, against the same thing computed plainly."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from hierloss import Cascade, CascadeHead
from tests.reference import random_tree, seeds, trees

pytestmark = pytest.mark.usefixtures("either_path")


def drawn(head, spread=1.0):
    for weight in head.parameters():
        torch.nn.init.normal_(weight, std=spread)
    return head


def plain_scores(ref, head, features):
    """Each column's log-odds, from the sums on each label's path."""
    columns = [ref.n + ref.internal.index(y) if y in ref.internal else y for y in ref.labels]
    paths = [list(ref.closure(y) | {column}) for y, column in zip(ref.labels, columns, strict=True)]
    logits = features @ torch.stack([head.weight[path].sum(0) for path in paths]).T + head.bias
    scores = []
    for members in ref.column_sets():
        inside = torch.tensor([y in members for y in ref.labels])
        if inside.all() or not inside.any():
            scores.append(logits.new_full([len(logits)], 30 if inside.any() else -30))
        else:
            scores.append((logits[:, inside].logsumexp(1) - logits[:, ~inside].logsumexp(1)) / 2)
    return logits, torch.stack(scores, 1)


@given(trees(14), seeds, st.sampled_from([0.3, 3.0, 30.0]), st.sampled_from([0, 0.5, 1]))
def test_the_step_is_the_recipes_loss_with_its_gradient(ref, seed, spread, share):
    torch.manual_seed(seed)
    model = drawn(Cascade(4, ref.tree, cross_entropy=share).double(), spread)
    features, target = torch.randn(5, 4).double().requires_grad_(), ref.targets(5, seed)
    target[0] = -100
    logits, scores = plain_scores(ref, model.head, features[1:])
    hinge = sum(
        ref.loss(ref.expand(list(row)), y) for row, y in zip(scores, target[1:].tolist(), strict=True)
    )
    entropy = F.cross_entropy(logits, torch.searchsorted(ref.tree.labels, target[1:]))
    expected, found = (1 - share) * hinge / 4 / ref.height + share * entropy, model.loss(features, target)
    inputs = [features, *model.parameters()]
    assert_close(
        (found, torch.autograd.grad(found, inputs)),
        (expected, torch.autograd.grad(expected, inputs)),
        atol=1e-5,
        rtol=1e-5,
    )


def test_the_step_in_many_blocks_and_differentiated_twice(monkeypatch):
    monkeypatch.setattr("hierloss._core.tensors._BLOCK", 8)
    ref = random_tree(2, 12, internal_labels=True)
    model, features = drawn(Cascade(4, ref.tree).double()), torch.randn(3, 4).double().requires_grad_()
    for call in (lambda x: model.loss(x, ref.targets(3)), model.head):
        assert torch.autograd.gradcheck(call, features, fast_mode=True)
        assert torch.autograd.gradgradcheck(call, features, fast_mode=True)


@given(trees(), seeds, st.sampled_from([0.3, 3.0, 30.0]))
def test_one_row_gets_the_scores_that_it_gets_in_a_batch(ref, seed, spread):
    torch.manual_seed(seed)
    head, features = drawn(CascadeHead(4, ref.tree, kind="coupled"), spread).eval(), torch.randn(1, 4)
    with torch.no_grad():
        assert_close(head(features), plain_scores(ref, head, features)[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head.weight[3].add_(1),
        lambda head: head.weight.data[5].add_(1),
        lambda head: setattr(head.weight, "data", head.weight + 1),
        lambda head: head.load_state_dict(
            {key: value * 1 for key, value in drawn(head).state_dict().items()}
        ),
        lambda head: head.initialize(torch.randn(9, 4), head.tree.labels[torch.arange(9) % 3]),
    ],
)
@pytest.mark.parametrize("rows", [2, 40])
@torch.no_grad()
def test_evaluation_follows_any_change_of_the_weights(change, rows):
    ref = random_tree(2)
    head, features = drawn(CascadeHead(4, ref.tree, kind="coupled")).eval(), torch.randn(rows, 4)
    head(features)
    change(head)
    assert_close(head(features), plain_scores(ref, head, features - head.center)[1])


@pytest.mark.parametrize(("spread", "twice"), [(1.0, True), (100.0, False)])
def test_features_may_depend_on_the_heads_own_weight(spread, twice):
    ref = random_tree(3)
    cascade, x, target = Cascade(4, ref.tree), torch.randn(9, 4), ref.targets(9)
    weight = torch.nn.init.normal_(cascade.head.weight, std=spread)
    soft = (target[:, None] == ref.tree.labels).float()  # which takes the plain path
    found, expected = (
        torch.autograd.grad(cascade.loss(x * weight[1], y), weight, create_graph=twice)
        for y in (target, soft)
    )
    assert_close(found, expected, rtol=1e-3, atol=1e-3 * spread)
