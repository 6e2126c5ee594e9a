"""Graphs, their modules and their metrics, against brute force and scikit-learn."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, ndcg_score
from torch.testing import assert_close
from torchmetrics import MetricCollection

import hierloss
from hierloss import GraphDecoder, GraphHead, GraphHingeLoss, GraphLogisticLoss, LabelGraph, metrics
from hierloss._calibration.promise import CUTS, Refusal, promised_cut, tally_sets
from hierloss._core.tables import highest_children
from tests.reference import seeds, trees


class Reference:
    """A random graph, with each node's ancestors found by walking its edges."""

    def __init__(self, seed, size):
        rng = random.Random(seed)
        names = ["top", *rng.sample("abcdefghijk", size)]
        self.edges = [
            (parent, child)
            for at, child in enumerate(names[1:], 1)
            for parent in rng.sample(names[:at], rng.randint(1, min(at, 3)))
        ]
        self.graph = LabelGraph.from_edges(self.edges)
        self.names = self.graph.names[1:]
        self.above = torch.tensor([[a in self.ancestors(v) for a in self.names] for v in self.names])

    def ancestors(self, node):
        return {node}.union(*(self.ancestors(parent) for parent, child in self.edges if child == node))

    def closed_sets(self):
        every = torch.tensor(list(itertools.product([0.0, 1.0], repeat=len(self.names))))
        return every[((every @ self.above.float() > 0) == every).all(1)]


graphs = st.builds(Reference, seeds, st.integers(1, 6))


@given(graphs, seeds)
def test_sets_are_closed_and_the_order_of_the_edges_does_not_matter(ref, seed):
    graph, rng = ref.graph, random.Random(seed)
    sets = [rng.sample(ref.names, rng.randint(0, len(ref.names))) for _ in range(4)]
    closed = [set().union(*map(ref.ancestors, labels)) for labels in sets]
    assert graph.encode_sets(sets).tolist() == [[name in each for name in ref.names] for each in closed]
    specific = [{v for v in each if not any(v in ref.ancestors(u) - {u} for u in each)} for each in closed]
    assert list(map(set, graph.decode_sets(graph.encode_sets(sets)))) == specific
    assert LabelGraph.from_edges(rng.sample(ref.edges * 2, 2 * len(ref.edges))).names == graph.names
    assert LabelGraph.from_dict(json.loads(json.dumps(graph.to_dict()))) == graph


@given(graphs, seeds)
def test_head_losses_and_decoder_equal_their_definitions(ref, seed):
    torch.manual_seed(seed)
    head, sets = GraphHead(3, ref.graph).double(), ref.closed_sets().double()
    torch.nn.init.normal_(head.weight)
    x, target = torch.randn(5, 3).double(), sets[torch.randint(len(sets), (5,))]
    raw = x @ head.weight.T + head.bias
    least, scores = raw[:, None].masked_fill(~ref.above, torch.inf).amin(2), head(x)
    assert_close(scores, least)
    margins = (2 * target - 1) * least
    for loss, terms in (
        (GraphHingeLoss, (1 - margins).relu()),
        (GraphLogisticLoss, (-margins).exp().log1p()),
    ):
        found = loss(ref.graph, reduction="none")(scores, target)
        assert_close(found, terms.sum(1))
        assert_close(*(torch.autograd.grad(y.sum(), head.weight, retain_graph=True) for y in (found, terms)))
    assert GraphDecoder(ref.graph)(raw).equal(least > 0)
    with torch.no_grad():
        assert_close(head(x), least)


@given(graphs, seeds)
def test_the_regret_in_distance_is_at_most_that_in_the_hinge(ref, seed):
    torch.manual_seed(seed)
    sets, loss, decode = (
        ref.closed_sets(),
        GraphHingeLoss(ref.graph, reduction="none"),
        GraphDecoder(ref.graph),
    )
    p = (3 * torch.randn(len(sets))).softmax(0)

    def distance(answer):
        return p @ (sets - answer.float()).abs().sum(1)

    def hinge(scores):
        return p @ loss(scores.expand_as(sets), sets)

    least_distance = min(map(distance, sets))
    corners = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=len(ref.names))))
    least_hinge = min(map(hinge, corners))  # which is linear between them
    assert_close(distance(decode(2 * p @ sets - 1)), least_distance)
    head = GraphHead(len(ref.names), ref.graph).requires_grad_(False)
    head.weight.copy_(torch.eye(len(ref.names))), head.bias.zero_()
    for scores in head(torch.randn(8, len(ref.names)) + 0.5):
        assert distance(decode(scores)) - least_distance <= hinge(scores) - least_hinge + 1e-4


@given(trees(), seeds)
def test_for_one_label_in_a_tree_the_distance_is_the_trees(ref, seed):
    tree, (a, b) = ref.tree, torch.randint(ref.n, (2, 7), generator=torch.Generator().manual_seed(seed))
    answers, truth = (tree.encode_sets([[tree.paths[node]] for node in x.tolist()]) for x in (a, b))
    assert truth.equal(tree.multi_hot(b))
    assert_close(metrics.SetDistance(tree)(answers, truth), tree.distance(a, b).mean())
    assert_close(GraphHingeLoss(tree)(2 * answers - 1, truth), 2 * tree.distance(a, b).mean())


@given(seeds)
def test_the_metrics_are_scikit_learns_even_in_a_collection(seed):
    torch.manual_seed(seed)
    graph, truth = Reference(seed, 8).graph, torch.rand(20, 8) < 0.3
    scores = (torch.randn(20, 8) + truth).round(decimals=1)  # with ties
    of_sets = {average: metrics.SetF1(graph, average=average) for average in ("micro", "macro")}
    of_sets = MetricCollection(of_sets | {"part": metrics.SetF1(graph, ignore_nodes=[1, 2])})
    of_scores = {
        "all": metrics.MicroAveragePrecision(graph),
        "part": metrics.MicroAveragePrecision(graph, ignore_nodes=[1]),
    }
    of_scores = MetricCollection(of_scores | {f"at {k}": metrics.PrecisionAtK(graph, k=k) for k in (1, 3)})
    for rows in torch.arange(20).split(7):
        of_sets.update(scores[rows] > 1, truth[rows])
        of_scores.update(scores[rows], truth[rows].float())
    expected = {x: f1_score(truth, scores > 1, average=x, zero_division=0) for x in ("micro", "macro")}
    expected["part"] = f1_score(truth[:, 2:], scores[:, 2:] > 1, average="micro")
    assert of_sets.compute() == pytest.approx(expected, abs=1e-6)
    ranked = np.take_along_axis(truth.numpy(), np.argsort(-scores.numpy(), 1, kind="stable"), 1)
    expected = {f"at {k}": ranked[:, :k].mean() for k in (1, 3)}
    for name, start in (("all", 0), ("part", 1)):
        expected[name] = average_precision_score(truth[:, start:], scores[:, start:], average="micro")
    assert of_scores.compute() == pytest.approx(expected, abs=1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="cycle: 'a' → 'b' → 'c' → 'a'"):
        LabelGraph.from_edges([("top", "a"), ("a", "b"), ("b", "c"), ("c", "a")])
    graph = LabelGraph.from_edges([("1", "3"), ("2", "3")], titles={"1": "Pet", "2": "Pet", "3": "Hen"})
    assert graph.decode(graph.encode(["2", "Hen", "Pet (1)"])) == ["Pet (2)", "Hen", "Pet (1)"]
    for label, message in (("Pet", "names 2 nodes"), ("Hem", "nearest are .'Hen'")):
        with pytest.raises(ValueError, match=message):
            graph.encode([label])
    with pytest.raises(ValueError, match="GraphDecoder"):
        graph.decode_sets(torch.tensor([[0.1, 0.1, 0.01]]))
    with pytest.raises(TypeError, match="one string"):
        graph.encode_sets(["Hen"])
    for target in (torch.tensor([3]), torch.tensor([[0, 3, 0]])):
        with pytest.raises(ValueError, match="encode_sets"):
            GraphHingeLoss(graph)(torch.zeros(1, 3), target)
    with pytest.raises(RuntimeError, match="another"):
        GraphHead(2, graph).load_state_dict(GraphHead(2, Reference(0, 3).graph).state_dict())
    assert GraphHingeLoss(graph)(GraphHead(2, graph)(torch.zeros(0, 2)), graph.encode_sets([])) == 0


@given(graphs, seeds)
def test_a_tally_counts_the_nodes_that_are_listed(ref, seed):
    torch.manual_seed(seed)
    p, truth = (
        GraphHead(2, ref.graph)(20 * torch.randn(9, 2)).detach().sigmoid(),
        torch.rand(9, len(ref.names)) < 0.5,
    )
    tally = tally_sets(p, below := highest_children(p, ref.graph.edges), truth)
    for at in (100, 200, 230, 239):
        shown = (p >= float(CUTS[at])) & (below < float(CUTS[at]))
        assert shown.sum(1).tolist() == list(map(len, ref.graph.decode_sets(p >= CUTS[at])))
        k, w = shown.sum(1), (shown & ~truth).sum(1)
        assert tally[:, at].tolist() == [int(x.sum()) for x in (k, w, k * k, w * w, k * w)]


@pytest.mark.parametrize("together", [True, False])
def test_the_promise_holds_even_if_a_rows_nodes_are_right_or_wrong_together(together):
    def tally(rows):
        p = torch.rand(rows, 1).sqrt().expand(-1, 6)
        return tally_sets(p, 0 * p, torch.rand(rows, 1 if together else 6) < p)

    found = []
    for _ in range(150):
        try:
            cut = promised_cut(tally(300), tally(300), 0.8, 0.9)
            found.append(2 / 3 * (1 - cut**3) / (1 - cut**2))  # the mean of p above the cut
        except Refusal:
            continue
    assert len(found) > 120 and np.mean(np.array(found) < 0.8) < 0.15
    assert np.mean(found) < (0.86 if together else 0.825)


@pytest.mark.parametrize("k", [1, 3])
def test_ndcg_and_recall_at_k(k):
    graph = hierloss.LabelGraph.from_edges([("all", name) for name in "abcdefg"])
    scores, truth = torch.randn(40, 7), torch.rand(40, 7) < 0.25
    both = MetricCollection([metrics.NdcgAtK(graph, k=k), metrics.RecallAtK(graph, k=k)])
    for rows in torch.arange(40).split(9):
        both.update(scores[rows], truth[rows])
    recalls = [
        len({*x.topk(k).indices.tolist()} & {*y.nonzero()[:, 0].tolist()}) / max(int(y.sum()), 1)
        for x, y in zip(scores, truth, strict=True)
    ]
    expected = {"NdcgAtK": ndcg_score(truth, scores, k=k), "RecallAtK": sum(recalls) / 40}
    assert not truth.any(1).all() and {name: float(x) for name, x in both.compute().items()} == pytest.approx(
        expected, abs=1e-6
    )
