"""What every method promises to the code that trains, saves and calibrates it."""

import json

import pytest
import safetensors.torch
import torch

import hierloss.methods
from hierloss import Hierarchy
from hierloss._settings import METHOD_DEFAULTS
from hierloss.methods._keys import METHODS
from tests.reference import random_tree

WIDTH = 12
UNEVEN = ["a", "b > c", "b > d > e", "b > d > f", "g > h > i"]
TREES = {
    "uneven": Hierarchy.from_paths(UNEVEN),
    "internal labels": Hierarchy.from_paths(UNEVEN, internal_labels=True),
    "weighted": random_tree(3).tree,
    "flat": Hierarchy.from_paths(["a", "b", "c"]),
    "one label": Hierarchy.from_paths(["a"]),
    "one label on a chain": Hierarchy.from_paths(["a > b > c"]),
}

every_tree = pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
pytestmark = pytest.mark.parametrize("key", METHODS)


def separable(tree, copies=6):
    """Rows around one axis per label."""
    index = torch.arange(len(tree.labels)).repeat(copies)
    return 6 * torch.eye(WIDTH)[index] + 0.2 * torch.randn(len(index), WIDTH), tree.labels[index]


def started(key, tree):
    method, (features, target) = METHODS[key](WIDTH, tree), separable(tree)
    method.initialize(features, target)
    return method, features + 3 * torch.randn_like(features), target


@every_tree
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_any_batch_gives_the_same_types_and_a_gradient_for_every_parameter(key, tree, autocast):
    method, features, target = started(key, tree)
    for rows in (0, 1, 5):
        method.zero_grad()
        batch = features[:rows].to(torch.bfloat16 if autocast else torch.float32).requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            loss, logits = method.loss(batch, target[:rows]), method.label_logits(batch)
            nodes = method.predict(batch)
            assert torch.equal(method(batch), nodes)
        assert loss.shape == () and loss.dtype == torch.float32 and 0 <= loss < torch.inf
        assert nodes.shape == (rows,) and nodes.dtype == torch.long
        assert all(0 <= node < len(tree) for node in nodes)
        assert logits.shape == (rows, len(tree.labels)) and logits.isfinite().all()
        loss.backward()
        assert all(tensor.grad.isfinite().all() for tensor in (batch, *method.parameters()))
    assert bool(list(method.parameters())) == (key != "root")


@every_tree
def test_ignored_rows_change_nothing(key, tree):
    features, target = separable(tree)
    padded = torch.cat([50 * torch.randn(3, WIDTH), features]), torch.cat([torch.full((3,), -100), target])
    methods = []
    for rows in ((features, target), padded):
        torch.manual_seed(0)
        methods.append(METHODS[key](WIDTH, tree))
        methods[-1].initialize(*rows)
        methods[-1].tune([rows])
    plain, method = methods
    torch.testing.assert_close(method.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)

    noisy = (padded[0] + 3 * torch.randn_like(padded[0])).requires_grad_()
    loss = method.loss(noisy, padded[1])
    torch.testing.assert_close(loss, method.loss(noisy[3:], target))
    assert not torch.autograd.grad(loss, noisy)[0][:3].any()

    nothing = method.loss(noisy[:3], padded[1][:3])
    assert nothing == 0
    assert not any(grad.any() for grad in torch.autograd.grad(nothing, [noisy, *method.parameters()]))


def test_a_target_that_is_no_label_is_refused(key):
    method = METHODS[key](WIDTH, TREES["uneven"])
    with pytest.raises(ValueError, match="2 in the target is not a label"):
        method.loss(torch.zeros(1, WIDTH), torch.tensor([2]))


@pytest.mark.parametrize("name", ["uneven", "internal labels", "flat"])
@pytest.mark.parametrize("initialize", [False, True], ids=["cold", "initialized"])
def test_it_learns_separable_rows(key, name, initialize):
    tree = TREES[name]
    method, (features, target) = METHODS[key](WIDTH, tree), separable(tree)
    if initialize:
        method.initialize(features, target)
    if key == "root":
        assert not method.predict(features).any()
        return
    optimizer = torch.optim.Adam(method.parameters(), lr=0.03)
    for _ in range(50):
        optimizer.zero_grad()
        method.loss(features, target).backward()
        optimizer.step()
    method.tune([separable(tree, copies=30)])
    assert torch.equal(method.predict(features), target)
    assert torch.equal(tree.labels[method.label_logits(features).argmax(1)], target)


@every_tree
def test_labels_without_rows_and_constant_features_give_a_finite_start(key, tree):
    method = METHODS[key](WIDTH, tree)
    method.initialize(torch.ones(2, WIDTH), tree.labels[[0, 0]])
    assert method.label_logits(torch.ones(1, WIDTH)).isfinite().all()
    assert method.loss(torch.ones(1, WIDTH), tree.labels[-1:]).isfinite()


@every_tree
def test_tune_needs_to_see_the_batches_only_once(key, tree):
    method, features, target = started(key, tree)
    twin = METHODS[key](WIDTH, tree)
    twin.load_state_dict(method.state_dict())
    method.tune([(features, target)])
    twin.tune(zip(features.tensor_split([0, 1]), target.tensor_split([0, 1]), strict=True))
    assert torch.equal(twin.predict(features), method.predict(features))


@every_tree
def test_options_and_state_are_the_whole_model(key, tree):
    method, features, target = started(key, tree)
    method.tune([(features, target)])
    loaded = METHODS[key](WIDTH, tree, **json.loads(json.dumps(method.options)))
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(method.state_dict())))
    features = 4 * torch.randn(100, WIDTH)
    assert torch.equal(loaded.predict(features), method.predict(features))
    assert torch.equal(loaded.label_logits(features), method.label_logits(features))


def test_state_from_another_tree_is_refused(key):
    state = METHODS[key](WIDTH, Hierarchy.from_paths(["a", "b"])).state_dict()
    with pytest.raises(RuntimeError, match="another tree"):
        METHODS[key](WIDTH, Hierarchy.from_paths(["a", "c"])).load_state_dict(state)


def test_no_tensor_is_as_large_as_a_table_of_all_pairs(key):
    tree = Hierarchy.from_paths([f"{i // 100} > {i // 10} > {i}" for i in range(2000)])
    if key == "all_vs_all":
        with pytest.raises(ValueError, match="at most 256 labels, but this tree has 2,000"):
            METHODS[key](WIDTH, tree)
        return
    sizes = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    features, target = torch.randn(4, WIDTH), tree.labels[::500]
    with Sizes():
        method = METHODS[key](WIDTH, tree)
        method.initialize(features, target)
        method.loss(features, target)
        method.tune([(features, target)])
        method.predict(features)
        method.label_logits(features)
    assert len(tree.labels) <= max(sizes) < 100 * len(tree)


def test_it_is_public_and_its_config_builds_it(key):
    assert METHODS[key].__name__ in hierloss.methods.__all__
    assert set(METHOD_DEFAULTS) == {*METHODS, "own"}
    values = {"hidden": 4, "label_smoothing": 0.1, "margin": 3, "cross_entropy": 0.2, "shortlist": 8}
    values["weight"] = [2.0] * len(TREES["flat"].labels)
    options = {
        name: values[name] for name in vars(METHOD_DEFAULTS[key]).keys() - {"name", "lr", "weight_decay"}
    }
    assert (
        options.items() <= METHODS[key](WIDTH, TREES["flat"], **options, **classes(options)).options.items()
    )


def classes(options):
    return {"classes": TREES["flat"].labels} if options else {}
