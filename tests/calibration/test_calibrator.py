"""`Calibrator` on the logits of a model that is none of ours."""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from hierloss import Calibrator, Hierarchy
from tests.reference import random_tree

REF = random_tree(1, 14)
TREE = REF.tree


def rows(count, classes=TREE.labels):
    """Logits that are three times as sure as they should be, and the labels that they were drawn for."""
    true = 4 * torch.randn(count, len(classes))
    return 3 * true, classes[torch.multinomial(true.softmax(1), 1)[:, 0]]


def correct(nodes, target):
    return torch.tensor(
        [REF.is_under(y, v) for v, y in zip(nodes.tolist(), target.tolist(), strict=True)]
    ).float()


@pytest.mark.parametrize("classes", [None, TREE.labels.flip(0)[1:]])
def test_confidence_is_calibrated_and_the_promise_holds(classes):
    order = TREE.labels if classes is None else classes
    calibrator, (logits, target) = Calibrator(TREE, classes).fit(*rows(4000, order)), rows(4000, order)
    under = torch.tensor([[REF.is_under(y, v) for v in range(REF.n)] for y in order.tolist()])
    assert_close(calibrator.probabilities(logits), (logits / 3).softmax(1) @ under.float(), atol=0.04, rtol=0)
    nodes = calibrator.predict(logits)
    assert abs(calibrator.confidence(logits, nodes).mean() - correct(nodes, target).mean()) < 0.02
    for options in ({}, {"leaves_only": True}):
        promised = calibrator.predict(logits, precision=0.9, **options)
        assert 0.89 < correct(promised, target)[promised > 0].mean() < 0.96
        assert (promised > 0).float().mean() > 0.1
    assert torch.isin(promised[promised > 0], TREE.leaves).all()


def test_its_state_holds_the_promise_and_names_the_tree():
    fitted, again, (logits, _) = Calibrator(TREE).fit(*rows(1000)), Calibrator(TREE), rows(60)
    again.load_state_dict(safetensors.torch.load(safetensors.torch.save(fitted.state_dict())))
    found = again.predict(logits.view(3, 20, -1), precision=0.9)
    assert found.equal(fitted.predict(logits, precision=0.9).view(3, 20))
    with pytest.raises(RuntimeError, match="another tree"):
        Calibrator(Hierarchy.from_paths(["a", "b"])).load_state_dict(fitted.state_dict())
    with pytest.raises(RuntimeError, match="other classes"):
        Calibrator(TREE, TREE.labels.flip(0)).load_state_dict(fitted.state_dict())


def test_ignored_rows_and_gradients_change_nothing():
    logits, target = rows(200)
    padded = torch.cat([logits, torch.full_like(logits, torch.nan)]).requires_grad_()
    found = Calibrator(TREE).fit(padded, torch.cat([target, torch.full_like(target, -100)]))
    assert_close(found.state_dict(), Calibrator(TREE).fit(logits, target).state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, logits, target: c.predict(logits, precision=0.9), "fit first"),
        (lambda c, logits, target: c.fit(logits, target).predict(logits, precision=0.999), "rows"),
        (lambda c, logits, target: c.fit(logits[:, 1:], target), "one logit for each class"),
        (lambda c, logits, target: c.fit(logits * torch.nan, target), "finite"),
        (lambda c, logits, target: c.fit(logits.softmax(1), target), "probabilities"),
        (lambda c, logits, target: c.predict(logits.softmax(1)), "probabilities"),
        (lambda c, logits, target: c.predict(logits[0].softmax(0)), "probabilities"),
        (lambda c, logits, target: c.confidence(logits.softmax(1).half(), target), "probabilities"),
        (lambda c, logits, target: c.fit(logits, torch.searchsorted(TREE.labels, target)), "class indices"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Calibrator(TREE), *rows(100))


@pytest.mark.parametrize(("classes", "count", "moved"), [(3, 60, 2), (20, 400, 4), (300, 1000, 300)])
def test_logits_in_another_order_are_refused(classes, count, moved):
    tree = Hierarchy.from_classes([f"group {i % 2} > {i}" for i in range(classes)])
    target, order = torch.randint(classes, (count,)), torch.arange(classes)
    logits = 4 * torch.eye(classes)[target] + torch.randn(count, classes)
    order[:moved] = order[:moved].roll(1)
    with pytest.raises(ValueError, match=r"not in the order.*classes="):
        Calibrator(tree).fit(logits[:, order], target)
    assert (
        Calibrator(tree, order).fit(logits[:, order], target)(logits[:, order]) == target
    ).float().mean() > 0.5


def test_so_they_are_where_no_class_recurs():
    tree, target = Hierarchy.from_classes(list(map(str, range(1000)))), torch.arange(300)
    with pytest.raises(ValueError, match=r"not in the order.*right on 0 rows"):
        Calibrator(tree).fit(9 * torch.eye(1000)[target + 1], target)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("classes", [2, 5, 40])
def test_a_poor_model_is_not_taken_for_one_in_another_order(classes, seed):
    torch.manual_seed(seed)
    tree = Hierarchy.from_classes(list(map(str, range(classes))))
    target = torch.randint(classes, (600,)) * (torch.rand(600) < 0.5)
    noise, mistakes_0_for_1 = torch.randn(600, classes), 6 * torch.eye(classes)[target.clamp_min(1)]
    for logits in (noise, noise + mistakes_0_for_1):
        assert Calibrator(tree).fit(logits, target).evidence
