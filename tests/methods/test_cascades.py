import pytest
import torch
from torch.testing import assert_close

from hierloss import Hierarchy
from hierloss.methods import Cascade, OvaCascade, Softmax


def test_independent_heads_on_a_large_tree_never_make_their_scores(monkeypatch):
    tree = Hierarchy.from_paths(f"{i // 40} > {i}" for i in range(1200))
    target = tree.labels[torch.randint(1200, (200,))]
    features, method = torch.randn(len(tree), 16)[target], OvaCascade(16, tree, hidden=8)
    method.initialize(features, target)

    def results():
        loss = method.loss(features, target)
        method.tune([(features, target)])
        return loss, torch.autograd.grad(loss, list(method.parameters())), method.predict(features)

    with monkeypatch.context() as patch:
        patch.setattr(method.head, "forward", None)
        fused = results()
    monkeypatch.setattr("hierloss.methods._cascade._FUSED_ON_CPU", 10**9)
    assert_close(fused, results(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cls", [Cascade, OvaCascade, Softmax])
def test_a_hidden_layer_learns_what_no_line_separates(cls):
    tree = Hierarchy.from_paths(["same", "different"])
    features = 4 * torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]])
    target, method = tree.encode(["same", "same", "different", "different"]), cls(2, tree, hidden=16)
    optimizer = torch.optim.Adam(method.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        method.loss(features, target).backward()
        optimizer.step()
    assert torch.equal(method.predict(features), target)


def test_the_zeros_of_views_are_left_out_without_changing_the_loss_or_its_gradient():
    tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    method, features, target = (
        Cascade(6, tree),
        torch.randn(8, 6, requires_grad=True),
        tree.labels[torch.arange(8) % 3],
    )
    method.initialize(features.detach() + 1, target)
    blocks, mask = (
        [(slice(4), slice(2)), (slice(4, None), slice(2, None)), (slice(4), slice(5, None))],
        torch.zeros(8, 6),
    )
    for block in blocks:
        mask[block] = 1
    losses = method.loss_of_blocks(features * mask, target, blocks), method.loss(features * mask, target)
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(3 * x, [features, *method.parameters()])] for x in losses)
    )
