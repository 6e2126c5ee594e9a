import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hierloss import Cascade, CascadeDecoder, CascadeHead, CascadeHingeLoss, Hierarchy
from hierloss._core.log_odds import LogOdds
from tests.reference import random_tree, seeds, trees

pytestmark = pytest.mark.usefixtures("either_path")
KINDS = [(kind, sums) for kind in ("independent", "coupled") for sums in (False, True)]


@given(trees(), seeds, st.sampled_from([0, 1, 10, 1000]))
def test_coupled_scores_are_log_odds_with_their_gradients(ref, seed, scale):
    torch.manual_seed(seed)
    logits = (torch.randn(4, len(ref.labels)) * scale).requires_grad_()
    scores = LogOdds(ref.tree, margin=2)(logits)
    expected = []
    for column, members in enumerate(ref.column_sets()):
        inside = torch.tensor([y in members for y in ref.labels])
        if inside.all() or not inside.any():
            assert ((scores[:, column] > 1) if inside.all() else (scores[:, column] < -1)).all()
            expected.append(scores[:, column].detach().double() + 0 * logits.sum())
        else:
            expected.append(
                (logits.double()[:, inside].logsumexp(1) - logits.double()[:, ~inside].logsumexp(1)) / 2
            )
    expected, grad = torch.stack(expected, 1).float(), torch.randn_like(scores)
    assert scores.isfinite().all()
    assert_close(scores, expected, atol=1e-3, rtol=1e-5)
    found_grad, expected_grad = (torch.autograd.grad(s, logits, grad)[0] for s in (scores, expected))
    assert_close(found_grad, expected_grad, atol=1e-3, rtol=1e-3)


@given(trees(), st.sampled_from(["independent", "coupled"]))
def test_path_sums_add_one_vector_per_node(ref, kind):
    head, x = CascadeHead(3, ref.tree, kind=kind, path_sums=True), torch.randn(2, 3)

    def path(y):
        own = [ref.n + ref.internal.index(y)] if y in ref.internal else []
        return [*ref.closure(y), *own] or [ref.root]

    found = head.label_logits(x) - head.label_logits(0 * x)
    expected = x @ torch.stack([head.weight[path(y)].sum(0) for y in ref.labels]).T
    assert_close(found, expected)
    grad = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(logits, head.weight, grad) for logits in (found, expected)))


@pytest.mark.parametrize(("kind", "path_sums"), KINDS)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3)])
@pytest.mark.parametrize("autocast", [False, True])
def test_any_leading_dimensions(kind, path_sums, shape, autocast):
    tree = random_tree(3, internal_labels=True).tree
    head = CascadeHead(4, tree, kind=kind, path_sums=path_sums)
    with torch.autocast("cpu", enabled=autocast):
        scores = head(torch.randn(*shape, 4))
        scores.sum().backward()
    assert scores.shape == (*shape, tree.num_scores)
    assert head.weight.grad.isfinite().all()


@pytest.mark.parametrize(("kind", "path_sums"), KINDS)
@pytest.mark.parametrize(
    ("paths", "internal_labels"),
    [
        (["A", "A > B", "A > C"], True),
        (["a", "b > c", "b > d > e", "b > d > f"], False),
        (["a > b > c > d", "a > b > c > e"], False),
        (["a", "b", "c"], False),
        (["a > b"], False),
    ],
)
def test_every_label_is_learnt_on_awkward_trees(kind, path_sums, paths, internal_labels):
    tree = Hierarchy.from_paths(
        [*paths, "without > rows"][: len(paths) + 1 - len(paths) % 2], internal_labels=internal_labels
    )
    target = tree.encode(paths).repeat(10)
    features = 5 + 4 * torch.eye(8)[: len(paths)].repeat(10, 1) + 0.1 * torch.randn(len(target), 8)
    head = CascadeHead(8, tree, kind=kind, path_sums=path_sums).initialize(features, target)
    assert torch.equal(tree.labels[head.label_logits(features).argmax(1)], target)
    criterion, optimizer = CascadeHingeLoss(tree), torch.optim.Adam(head.parameters(), 0.1)
    for _ in range(80):
        optimizer.zero_grad()
        criterion(head(features), target).backward()
        optimizer.step()
    assert torch.equal(CascadeDecoder(tree)(head(features)), target)


@pytest.mark.parametrize("build", [lambda tree: CascadeHead(2, tree), CascadeDecoder])
def test_state_does_not_load_on_another_tree_of_the_same_size(build):
    state = build(Hierarchy.from_paths(["a > b", "c"])).state_dict()
    assert not any(key.startswith("_") for key in state)
    build(Hierarchy.from_paths(["c", "a > b"])).load_state_dict(state)
    with pytest.raises(RuntimeError, match="another tree"):
        build(Hierarchy.from_paths(["a > b", "d"])).load_state_dict(state, strict=False)


def test_bad_options():
    tree = Hierarchy.from_paths(["a", "b"])
    with pytest.raises(ValueError, match="'joint'"):
        CascadeHead(2, tree, kind="joint")
    with pytest.raises(ValueError, match="finite"):
        CascadeHead(2, tree).initialize(torch.full((1, 2), torch.nan), torch.tensor([1]))


@pytest.mark.parametrize("seed", range(3))
def test_sgd_is_stable_after_initialize_on_an_untrained_body(seed):
    torch.manual_seed(seed)
    tree = Hierarchy.from_paths([f"g{n % 4} > s{n % 8} > l{n}" for n in range(16)])
    index = torch.arange(16).repeat(8)
    inputs, target = 3 * torch.eye(16)[index] + 0.5 * torch.randn(128, 16), tree.labels[index]
    body = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32))
    head = Cascade(32, tree)
    head.initialize(body(inputs), target)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1, momentum=0.9)
    for _ in range(40):
        optimizer.zero_grad()
        head.loss(body(inputs), target).backward()
        optimizer.step()
    assert tree.distance(head(body(inputs)), target).mean() < 0.2
