"""Every metric against a literal reading of its definition."""

from itertools import combinations
from statistics import mean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from hierloss import Hierarchy
from hierloss.metrics import (
    Accuracy,
    ConfusionMatrix,
    Correctness,
    HierarchicalFScore,
    HierarchicalPrecision,
    HierarchicalRecall,
    LevelAccuracy,
    MeanDepth,
    RankingError,
    TreeDistance,
    TreeDistanceAtK,
)
from hierloss.metrics._trees import calibration_error, summarize
from tests.reference import grid_scores, seeds, trees

OVERLAPS = (HierarchicalPrecision, HierarchicalRecall, HierarchicalFScore)


@st.composite
def problems(draw):
    """A tree and some (answer, truth) pairs of any of its nodes."""
    ref = draw(trees())
    nodes = st.integers(0, ref.n - 1)
    return ref, draw(st.lists(st.tuples(nodes, nodes), min_size=1, max_size=12))


def score(metric, preds, target):
    """The metric of these rows, fed in two batches with ignored rows between them."""
    preds, target = torch.as_tensor(preds), torch.as_tensor(target)
    metric.update(preds[:1], target[:1])
    metric(preds[None], torch.full_like(target, -100)[None])
    metric(preds[1:], target[1:])
    return metric.compute().tolist()


def near(value):
    return pytest.approx(value, abs=1e-6)


def precision_recall_f(shared, answered, true):
    precision, recall = shared / answered if answered else 1, shared / true if true else 1
    return precision, recall, 2 * precision * recall / (precision + recall) if precision + recall else 0


@given(problems())
def test_means_over_rows(problem):
    ref, pairs = problem
    preds, target = zip(*pairs, strict=True)
    for metric, values in [
        (TreeDistance, [ref.distance(p, y) for p, y in pairs]),
        (Accuracy, [p == y for p, y in pairs]),
        (Correctness, [ref.is_under(y, p) for p, y in pairs]),
        (MeanDepth, [ref.level(p) for p in preds]),
    ]:
        assert score(metric(ref.tree), preds, target) == near(mean(values))
    macro = sklearn.recall_score(target, preds, labels=sorted(set(target)), average="macro")
    assert score(Accuracy(ref.tree, average="macro"), preds, target) == near(macro)


@given(problems())
def test_levels(problem):
    ref, pairs = problem
    preds, target = zip(*pairs, strict=True)
    for j in range(1, ref.height + 1):
        cut = [[ref.ancestor(v, j) for v in nodes] for nodes in (target, preds)]
        matrix = sklearn.confusion_matrix(*cut, labels=ref.up_to(j))
        assert score(ConfusionMatrix(ref.tree, level=j), preds, target) == matrix.tolist()
        assert score(LevelAccuracy(ref.tree, level=j), preds, target) == near(matrix.trace() / len(pairs))


@given(problems())
def test_overlap_by_rows(problem):
    ref, pairs = problem
    sizes = [(len(ref.closure(p) & ref.closure(y)), ref.level(p), ref.level(y)) for p, y in pairs]
    expected = {
        "micro": precision_recall_f(*torch.tensor(sizes).sum(0).tolist()),
        "samples": torch.tensor([precision_recall_f(*row) for row in sizes]).double().mean(0).tolist(),
    }
    for average, values in expected.items():
        found = [score(metric(ref.tree, average=average), *zip(*pairs, strict=True)) for metric in OVERLAPS]
        assert found == near(values)


@given(problems().filter(lambda problem: any(v != problem[0].root for pair in problem[1] for v in pair)))
def test_overlap_by_nodes_is_scikit_learns_macro_average(either_path, problem):
    ref, pairs = problem
    preds, target = zip(*pairs, strict=True)
    hot = [[[v in ref.closure(y) for v in range(ref.n)] for y in nodes] for nodes in (target, preds)]
    seen = sorted(set().union(*map(ref.closure, preds + target)))
    expected = sklearn.precision_recall_fscore_support(*hot, labels=seen, average="macro", zero_division=0)
    found = [score(metric(ref.tree, average="nodes"), preds, target) for metric in OVERLAPS]
    assert found == near(expected[:3])


@given(problems(), seeds, st.data())
def test_distance_at_k(problem, seed, data):
    ref, target = problem[0], [y for _, y in problem[1]]
    logits, k = (
        grid_scores(seed, len(target), len(ref.labels)).round(),
        data.draw(st.integers(1, len(ref.labels))),
    )
    distances = [
        ref.distance(y, label)
        for y, row in zip(target, logits.tolist(), strict=True)
        for _, label in sorted(zip([-u for u in row], ref.labels, strict=True))[:k]
    ]
    assert score(TreeDistanceAtK(ref.tree, k=k), logits, target) == near(mean(distances))


@given(problems(), seeds, st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_ranking_error(either_path, problem, seed, dtype):
    ref, target = problem[0], [y for _, y in problem[1]]
    logits = grid_scores(seed, len(target), len(ref.labels)).round().to(dtype)
    errors = []
    for y, row in zip(target, logits.tolist(), strict=True):
        nearest_first = sorted(zip([ref.distance(y, label) for label in ref.labels], row, strict=True))
        pairs = [(e - d, (v > u) + (v == u) / 2) for (d, u), (e, v) in combinations(nearest_first, 2)]
        whole = sum(weight for weight, _ in pairs)
        errors.append(sum(weight * wrong for weight, wrong in pairs) / whole if whole else 0)
    assert score(RankingError(ref.tree), logits, target) == near(mean(errors))


def test_ranking_error_on_a_flat_tree_is_one_less_the_area_under_the_roc_curve():
    tree, logits = Hierarchy.from_paths(list("abcdefgh")), grid_scores(0, 20, 8)
    columns = torch.randint(8, (20,))
    area = sklearn.roc_auc_score(torch.eye(8)[columns], logits, average="samples")
    assert score(RankingError(tree), logits, tree.labels[columns]) == near(1 - area)


def test_a_nan_logit_ranks_last():
    tree, logits = Hierarchy.from_paths(["a", "b"]), torch.tensor([[torch.nan, -9.0]])
    assert RankingError(tree)(logits, tree.encode(["a"])) == 1
    assert TreeDistanceAtK(tree, k=1)(logits, tree.encode(["a"])) == 2


def test_a_hundred_thousand_labels():
    tree = Hierarchy.from_classes([(f"{i // 100}", f"{i}") for i in range(100_000)])
    target = tree.labels[[5, 77_777]]
    best = -tree.distance(target[:, None], tree.labels).half()
    assert [RankingError(tree)(u, target) for u in (best, best * 0, -best)] == [0, 0.5, 1]
    assert TreeDistanceAtK(tree, k=4)(best, target) == 1.5
    assert summarize(tree, target, target)["f1_nodes"] == 1
    with pytest.raises(ValueError, match=r"101,001 nodes.*shallower level"):
        ConfusionMatrix(tree, level=2)


def test_worked_values():
    edges = [("root", "1", 2), ("root", "2", 3), ("1", "3", 0.5), ("1", "4", 1)]
    preds, target = torch.tensor([3, 1, 4, 4]), torch.tensor([3, 4, 2, 3])
    assert TreeDistance(Hierarchy.from_edges(edges))(preds, target) == (0 + 1 + 6 + 1.5) / 4
    tree = Hierarchy.from_edges([edge[:2] for edge in edges])
    found = [float(metric(tree, average="samples")(preds, target)) for metric in OVERLAPS]
    assert found == near([0.625, 0.5, 0.541667])
    assert summarize(tree, preds, target) == near(
        dict.fromkeys(["precision", "recall", "f1"], 4 / 7)
        | {"tree_distance": 1.5, "accuracy": 0.25, "macro_accuracy": 1 / 6, "correctness": 0.5}
        | {"mean_depth": 1.75, "f1_samples": 0.541667, "f1_nodes": (6 / 7 + 0 + 2 / 3 + 0) / 4}
        | {"accuracy_level_1": 0.75, "accuracy_level_2": 0.25}
    )


def test_namesakes_under_different_parents_share_nothing():
    tree = Hierarchy.from_paths(["A > Other", "B > Other"])
    found = summarize(tree, tree.encode(["A > Other"]), tree.encode(["B > Other"]))
    assert (found["tree_distance"], found["f1"], found["f1_samples"], found["f1_nodes"]) == (4, 0, 0, 0)


def test_every_answer_is_the_root():
    tree = Hierarchy.from_paths(["a", "b > c"])
    found = summarize(tree, torch.zeros(2, dtype=torch.long), tree.labels)
    assert found == dict.fromkeys(found, 0) | {"tree_distance": 1.5, "correctness": 1, "precision": 1}


def test_calibration_error():
    confidence = torch.tensor([0.0, 0.61, 0.65, 0.68, 0.95, 1.0, torch.nan])
    correct = torch.tensor([False, True, False, True, True, False, True])
    gaps = 0 + abs(0.61 + 0.65 - 1) + abs(0.68 - 1) + abs(0.95 + 1 - 1)
    assert calibration_error(confidence, correct) == near(gaps / 6)
    assert calibration_error(confidence[-1:], correct[-1:]) == 0
