"""A user's classes: in their own order on a tree from `from_classes`, and never misread on another."""

import json

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import hierloss
from hierloss import (
    Calibrator,
    Cascade,
    CascadeDecoder,
    CascadeHingeLoss,
    Hierarchy,
    MajorityDecoder,
    metrics,
)
from hierloss._core.nodes import nodes_from_parents
from hierloss.functional import cascade_hinge_loss, fused_cascade_loss

NAMES = ["Plant > Oak", "Animal > Dog", "Stone", "Animal > Cat"]
TREE, SHUFFLED = Hierarchy.from_classes(NAMES), Hierarchy.from_paths(NAMES)
INDICES = torch.arange(4).repeat(3)


def test_class_i_is_node_i_and_the_broader_nodes_follow():
    assert TREE.decode(range(len(TREE))) == [*NAMES, "", "Animal", "Plant"]
    assert (TREE.labels.tolist(), TREE.root, SHUFFLED.root) == ([0, 1, 2, 3], 4, 0)
    assert TREE.encode(["Dog", (), "Plant"]).tolist() == [1, 4, 6]
    assert TREE.fingerprint.hex()[:16] == "7c663ba9b7aedf5f"
    assert Hierarchy.from_classes(np.array(NAMES)) == SHUFFLED.with_classes(NAMES) == TREE
    assert SHUFFLED != TREE != Hierarchy.from_classes(NAMES[::-1])
    again = Hierarchy.from_dict(json.loads(json.dumps(TREE.to_dict())))
    assert (again, again.paths, again.root) == (TREE, TREE.paths, 4)
    assert TREE.with_internal_labels().paths == TREE.paths
    assert TREE.with_internal_labels().with_internal_labels(False) == TREE


def test_with_classes_keeps_codes_and_lengths_and_drops_the_other_leaves():
    parents = {"1": None, "11": "1", "12": "1", "2": None, "21": "2", "3": None}
    taxonomy = Hierarchy(nodes_from_parents(parents, titles={"12": "Rye"}, lengths={"21": 4}))
    tree = taxonomy.with_classes(["21", "Rye", "1"])
    assert (tree.codes, tree.labels.tolist()) == (("21", "12", "1", "", "2"), [0, 1, 2])
    assert tree.distance(torch.tensor(0), torch.tensor(1)) == 7
    assert tree.with_classes(["1"]).codes == ("1", "")


@pytest.mark.parametrize(
    ("classes", "error", "message"),
    [
        (["Stone", "Animal > Dog", "Stone"], ValueError, "classes 0 and 2 are both 'Stone'"),
        (["Stone", ()], ValueError, "class 1 is the root"),
        ([], ValueError, "at least one"),
        ({"Stone": 1, "Animal > Dog": 0}, TypeError, "give a list"),
        (set(NAMES), TypeError, "give a list"),
        ("Stone", TypeError, "one string"),
    ],
)
def test_bad_classes(classes, error, message):
    for build in (Hierarchy.from_classes, SHUFFLED.with_classes):
        with pytest.raises(error, match=message):
            build(classes)


def test_a_class_above_others_is_learnt():
    tree = Hierarchy.from_classes(["A > B", "A", "A > C"])
    target = torch.arange(3).repeat(10)
    head, features = Cascade(3, tree), 6 * torch.eye(3)[target]
    head.initialize(features, target)
    assert head.predict(features).equal(target)
    assert head.label_logits(features).argmax(1).equal(target)


def test_sets_on_a_tree_of_classes_have_the_classes_first():
    sets = TREE.encode_sets([["Oak"], ["Cat", "Stone"]])
    assert sets.tolist() == [[1, 0, 0, 0, 0, 1], [0, 0, 1, 1, 1, 0]]
    assert TREE.multi_hot(torch.tensor(0)).equal(sets[0])
    assert hierloss.GraphDecoder(TREE)(torch.tensor([1.0, 1, 1, -1, -1, 1])).tolist() == [1, 0, 1, 0, 0, 1]
    assert metrics.SetDistance(TREE, ignore_nodes=[0, 5])(sets, sets * 0) == 1.5


def script(build_head, take_loss, logits_of):
    """As written for `nn.Linear` and cross-entropy, but for the three calls. Gives torchmetrics' accuracy."""
    torch.manual_seed(0)
    names = [f"group {i % 3} > kind {i % 6} > class {i}" for i in torch.randperm(12).tolist()]
    classes = torch.arange(12).repeat(30)
    inputs, weight = 4 * torch.eye(12)[classes] + torch.randn(360, 12) / 2, torch.linspace(0.5, 2, 12)
    partly_ignored = classes.masked_fill(torch.rand(360) < 0.2, -100)

    body, head = nn.Sequential(nn.Linear(12, 32), nn.ReLU()), build_head(32, names, weight)
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], 1e-2)
    for step in range(60):
        share, others = torch.rand(()), torch.randperm(360)
        one_hot = F.one_hot(classes).float()
        mixed = inputs.lerp(inputs[others], share), one_hot.lerp(one_hot[others], share)
        x, target = mixed if step % 2 else (inputs, partly_ignored)
        optimizer.zero_grad()
        take_loss(head, body(x), target, weight).backward()
        optimizer.step()
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=12, ignore_index=-100)
    return accuracy(logits_of(head, body(inputs)), partly_ignored), head, body(inputs), classes


def test_a_script_for_cross_entropy_changes_in_three_places(either_path):
    flat, *_ = script(
        lambda width, names, weight: nn.Linear(width, len(names)),
        lambda head, features, target, weight: nn.CrossEntropyLoss(weight)(head(features), target),
        lambda head, features: head(features),
    )
    ours, head, features, classes = script(
        lambda width, names, weight: Cascade(width, Hierarchy.from_classes(names), weight=weight),
        lambda head, features, target, weight: head.loss(features, target),
        lambda head, features: head.label_logits(features),
    )
    assert min(flat, ours) > 0.98
    assert metrics.TreeDistance(head.tree)(head.predict(features), classes) < 0.1


SOFT, LOGITS = torch.eye(4)[INDICES] * 0.8 + 0.05, torch.randn(12, 4, generator=torch.Generator())
WEIGHT = [1.0, 2.0, 3.0, 4.0]


def scores_for(tree):
    """The same for a node, whatever its id."""
    return torch.tensor([len(path) / 9 for path in tree.decode(range(len(tree)))]).expand(12, -1)


def cascade_loss(tree, target, **options):
    head = Cascade(1, tree, **options)
    return head.loss(torch.zeros(12, 1), target)


PER_LABEL = {
    "weight": lambda tree, y, **how: CascadeHingeLoss(tree, weight=WEIGHT, **how)(scores_for(tree), y),
    "soft target": lambda tree, y, **how: cascade_hinge_loss(scores_for(tree), SOFT, tree, **how),
    "a head's weight": lambda tree, y, **how: cascade_loss(tree, y, weight=WEIGHT, **how),
    "a head's soft target": lambda tree, y, **how: cascade_loss(tree, SOFT, weight=None, **how),
    "majority": lambda tree, y, **how: tree.distance(MajorityDecoder(tree, **how)(SOFT), y),
    "calibrator": lambda tree, y, **how: tree.distance(Calibrator(tree, **how)(LOGITS), y),
    "ranking": lambda tree, y, **how: metrics.RankingError(tree, **how)(LOGITS, y),
    "distance at k": lambda tree, y, **how: metrics.TreeDistanceAtK(tree, k=2, **how)(LOGITS, y),
}


@pytest.mark.parametrize("name", PER_LABEL)
@pytest.mark.parametrize("rows", [INDICES, INDICES.clamp_max(2)])
def test_an_entry_for_each_label_needs_its_order_where_there_are_two(name, rows):
    call, nodes = PER_LABEL[name], SHUFFLED.encode(NAMES)
    with pytest.raises(ValueError, match=r"from_classes.*classes="):
        call(SHUFFLED, nodes[rows])
    assert_close(call(SHUFFLED, nodes[rows], classes=nodes), call(TREE, rows))

    expected = call(SHUFFLED, nodes[rows], classes=SHUFFLED.labels)
    for one_order in (SHUFFLED.decode(SHUFFLED.labels), NAMES * 2, set(NAMES), ["Plant", *NAMES]):
        assert_close(call(Hierarchy.from_paths(one_order), nodes[rows]), expected)


def test_classes_must_name_each_label():
    with pytest.raises(ValueError, match="each of the tree's 4 labels once"):
        CascadeHingeLoss(SHUFFLED, classes=SHUFFLED.labels[[0, 0, 1, 2]])
    with pytest.raises(ValueError, match="look like class indices"):
        MajorityDecoder(SHUFFLED, classes=[2, 0, 1, 3])
    with pytest.raises(TypeError, match=r"classes=tree\.encode"):
        Cascade(1, SHUFFLED, classes=NAMES)


def test_a_class_above_others_is_no_partial_label():
    tree, features = Hierarchy.from_classes(["B", "A > Dog", "A", "A > Cat"]), torch.randn(4, 3)
    exact, partial = Cascade(3, tree), Cascade(3, tree, partial_labels=True)
    for head in (exact, partial):
        head.initialize(features, torch.arange(4))
    assert_close(partial.loss(features, torch.arange(4)), exact.loss(features, torch.arange(4)))


ON_TARGETS = {
    "partial": lambda tree, y: Cascade(1, tree, partial_labels=True).loss(torch.zeros(len(y), 1), y),
    "softmax": lambda tree, y: hierloss.methods.Softmax(1, tree, partial_labels=True).loss(
        y[:, None] * 1.0, y
    ),
    "internal": lambda tree, y: Cascade(1, tree.with_internal_labels()).loss(torch.zeros(len(y), 1), y),
    "fused": lambda tree, y: fused_cascade_loss(
        torch.zeros(len(y), 1), torch.zeros(9, 1), None, y, tree.with_internal_labels()
    ),
    "metric": lambda tree, y: metrics.TreeDistance(tree)(y, y),
    "tuning": lambda tree, y: CascadeDecoder(tree).tune(torch.zeros(len(y), 7), y).thresholds,
}


@pytest.mark.parametrize("name", ON_TARGETS)
def test_class_indices_are_not_taken_for_node_ids(name):
    call, in_order = ON_TARGETS[name], Hierarchy.from_paths(SHUFFLED.decode(SHUFFLED.labels))
    for tree, target in ((SHUFFLED, INDICES), (SHUFFLED, torch.tensor([0])), (in_order, INDICES)):
        with pytest.raises(ValueError, match=r"class indices.*from_classes"):
            call(tree, target)
    every_node = torch.arange(7).repeat(2)
    for tree, target in (
        (in_order, every_node),
        (Hierarchy.from_paths(set(NAMES)), INDICES),
        (TREE, every_node),
    ):
        assert call(tree, target).isfinite().all()


@pytest.mark.parametrize("method", [Cascade, hierloss.methods.OvaCascade, hierloss.methods.Softmax])
def test_tuning_refuses_what_is_no_label(method):
    with pytest.raises(ValueError, match="class indices"):
        method(1, Hierarchy.from_paths(set(NAMES))).tune([(torch.zeros(12, 1), INDICES)])
    with pytest.raises(ValueError, match="4 in the target is not a class: they run from 0 to 3"):
        method(1, TREE).tune([(torch.zeros(12, 1), INDICES + 1)])
