"""What follows a shortlist, against the same on all labels and against brute force."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from torch.testing import assert_close

from hierloss import Cascade, Hierarchy
from hierloss._calibration.temperature import fit_method_scale
from hierloss._classifier.set_chances import SetChances, ranking_figures
from hierloss._classifier.tasks import SetTask
from hierloss._core import shortlist
from hierloss._core.chances import Chances, ListedChances
from hierloss._core.hierarchy import tables_of
from hierloss._core.lineage import lineage_of
from hierloss._core.shortlist import Clusters, Sampler, Scored
from hierloss.methods._sets import SetMethod
from hierloss.metrics import SetDistance, SetF1
from tests.core.test_graphs import graphs
from tests.reference import seeds, trees

LARGE = Hierarchy.from_classes([f"{x // 100} > {x // 10} > {x}" for x in range(600)])


def twins(tree, size, **options):
    whole, listed = Cascade(8, tree, **options), Cascade(8, tree, shortlist=size, **options)
    with torch.no_grad():
        whole.head.weight.normal_(0, 0.3)
        whole.head.bias.normal_()
    listed.load_state_dict(whole.state_dict())
    return whole, listed


def loss_and_slopes(method, features, target):
    loss = method.loss(features := features.clone().requires_grad_(), target)
    return loss, [x.to_dense() for x in torch.autograd.grad(loss, [features, *method.parameters()])]


@given(trees(), seeds, st.sampled_from(["plain", "smoothed", "soft"]))
def test_with_every_label_on_the_list_the_loss_and_the_answers_are_the_cascades(ref, seed, kind):
    torch.manual_seed(seed)
    options = {"weight": torch.rand(len(ref.labels)) + 0.5, "label_smoothing": 0.2 * (kind != "plain")}
    (whole, listed), features, target = (
        twins(ref.tree, 99, **options),
        torch.randn(7, 8),
        ref.targets(7, seed),
    )
    target[0] = -100
    target = torch.randn(7, len(ref.labels)).softmax(1) if kind == "soft" else target
    assert_close(*(loss_and_slopes(x, features, target) for x in (listed, whole)), atol=1e-3, rtol=1e-3)
    assert listed.predict(features).equal(whole.predict(features))


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_on_average_a_short_list_gives_nearly_the_whole_gradient(smoothing):
    whole, listed = twins(LARGE, 200, label_smoothing=smoothing)
    features, target = torch.randn(16, 8), torch.randint(600, (16,))
    loss, slopes = loss_and_slopes(whole, features, target)
    losses, draws = zip(*(loss_and_slopes(listed, features, target) for _ in range(100)), strict=True)
    assert torch.stack(losses).mean().item() == pytest.approx(loss.item(), rel=0.02)
    for expected, drawn in zip(slopes, zip(*draws, strict=True), strict=True):
        assert (torch.stack(drawn).mean(0) - expected).norm() < 0.15 * expected.norm()
    listed.loss(features, target).backward()
    assert len(listed.head.weight.grad.coalesce().values()) < 300


def test_a_draw_holds_the_true_labels_and_their_rivals_and_stands_for_all():
    drawn = Sampler(torch.arange(5000), 100)(torch.tensor([7, 4000]), torch.tensor([[2500], [7]]))
    assert {7, 4000, 2500} <= set(drawn.columns[drawn.weights == 1].tolist())
    assert float(drawn.weights.sum()) == pytest.approx(5000)
    for size, message in (
        ({"shortlist": True}, "such as 1024"),
        ({"shortlist": 9, "partial_labels": True}, "partial"),
    ):
        with pytest.raises(ValueError, match=message):
            Cascade(8, LARGE, **size)


def test_clusters_find_the_greatest_products():
    vectors, bias = torch.randn(50, 16).repeat(60, 1) + 0.3 * torch.randn(3000, 16), 0.1 * torch.randn(3000)
    rows = vectors[:100] + 0.3 * torch.randn(100, 16)
    scores, columns = Clusters(vectors, bias).search(rows, 5)
    exact = rows @ vectors.T + bias
    assert_close(scores, exact.gather(1, columns), atol=1e-4, rtol=1e-4)
    assert (columns == exact.topk(5).indices).float().mean() > 0.97


def test_a_model_of_ones_own_learns_with_sgd_and_its_search_follows_it(monkeypatch):
    monkeypatch.setattr(shortlist, "_FEW", 100)
    head, centres = Cascade(32, LARGE, shortlist=64), torch.randn(600, 32)
    optimizer, everyone = torch.optim.SGD(head.parameters(), lr=2), torch.arange(600)
    assert (head.predict(centres) == everyone).float().mean() < 0.1
    for _ in range(150):
        optimizer.zero_grad()
        head.loss(centres[target := torch.randint(600, (64,))], target).backward()
        optimizer.step()
    listed = head.eval().scored(centres)
    assert (listed.columns[:, 0] == everyone).float().mean() > 0.9
    assert_close(listed.logits, head.label_logits(centres).gather(1, listed.columns), atol=1e-4, rtol=1e-4)
    assert head.predict(centres.view(2, 300, 32)).shape == (2, 300) and head.predict(centres[:0]).shape == (
        0,
    )


def test_the_labels_off_the_list_get_the_probability_that_they_have():
    listed, features = twins(LARGE, 64)[1].requires_grad_(False), torch.randn(4000, 8)
    rows = [(features, listed.label_logits(features).softmax(1).multinomial(1)[:, 0])]
    listed.tune(rows)
    found = Chances.of(tables_of(LARGE), listed.scored(features), fit_method_scale(listed, rows))
    true = listed.label_logits(features).softmax(1).gather(1, found.nodes)
    assert true.sum(1).mean() < 0.8 and (found.p - true).abs().sum(1).mean() < 0.06


@given(trees(), seeds)
def test_listed_chances_equal_those_of_all_labels(ref, seed):
    torch.manual_seed(seed)
    tables, labels, target = tables_of(ref.tree), len(ref.labels), ref.targets(6, seed)
    columns = torch.rand(6, labels).argsort()[:, : labels // 2 + 1]
    p = (2 * torch.randn(6, columns.shape[1])).softmax(1)
    listed = ListedChances(tables, tables.labels[columns], p)
    whole = Chances(tables, tables.labels[None], torch.zeros(6, labels).scatter(1, columns, p))
    known = listed.nodes[:, 0], torch.full((6,), 0.7)
    pairs = [(listed, whole), (listed.softened(0.9), whole.softened(0.9))]
    for found, expected in pairs + [(listed.with_known(*known), whole.with_known(*known))] * (labels > 3):
        assert_close(found.mass(torch.arange(ref.n).expand(6, -1)), expected.masses(), atol=1e-3, rtol=0)
        assert_close(found.branches(), expected.branches(), atol=1e-3, rtol=0)
        assert_close(found.squared_errors(target), expected.squared_errors(target), atol=1e-2, rtol=0)
        assert found.majority().equal(expected.majority())


def labels_and_sets(ref):
    labels = torch.randint(len(ref.graph), (9, 2))
    return labels, torch.nn.functional.one_hot(labels, len(ref.graph)).sum(1)[
        :, 1:
    ].float() @ ref.above.float() > 0


@given(graphs, seeds)
def test_figures_from_lists_equal_those_from_masks(ref, seed):
    torch.manual_seed(seed)
    (answers, given), (target, truth) = labels_and_sets(ref), labels_and_sets(ref)
    assert lineage_of(ref.graph).filled(target).equal(truth)
    figures = SetTask(ref.graph)._summarize(answers, target)
    expected = SetDistance(ref.graph), SetF1(ref.graph), SetF1(ref.graph, average="macro")
    found = [figures[name] for name in ("set_distance", "micro_f1", "macro_f1")]
    assert found == pytest.approx([float(metric(given, truth)) for metric in expected])


@given(graphs, seeds)
def test_a_node_is_in_the_set_unless_no_listed_label_below_it_is(ref, seed):
    torch.manual_seed(seed)
    size, (target, truth) = len(ref.names), labels_and_sets(ref)
    columns = torch.rand(9, size).argsort()[:, : size // 2 + 1]
    p = torch.rand(columns.shape)
    found = SetChances.of(ref.graph, Scored(columns, p, p[:, :1]), p)
    expected = 1 - (1 - p[..., None] * ref.above[columns]).prod(1)
    assert_close(torch.zeros(9, size + 1).scatter(1, found.nodes, found.p)[:, 1:], expected)
    listed = [
        ref.graph.decode(nodes[shown]) for nodes, shown in zip(found.nodes, found.shown(0.5), strict=True)
    ]
    assert listed == ref.graph.decode_sets(expected >= 0.5)
    auprc = ranking_figures(found.tally_ranking(ref.graph, target), ref.graph)["micro_auprc"]
    assert auprc == pytest.approx(average_precision_score(truth.flatten(), expected.flatten()), abs=0.01)


@given(graphs, seeds)
def test_the_loss_of_sets_on_a_full_list_is_its_definition(ref, seed):
    torch.manual_seed(seed)
    method, features, (target, _) = (
        SetMethod(8, ref.graph, shortlist=99),
        torch.randn(9, 8),
        labels_and_sets(ref),
    )
    logits, truth = method.label_logits(features), torch.zeros(9, len(ref.graph)).scatter(1, target, 1)[:, 1:]
    logistic = -(logits * (2 * truth - 1)).sigmoid().log().sum()
    assert_close(
        method.loss(features, target), (0.2 * logistic - 0.8 * (truth * logits.log_softmax(1)).sum()) / 9
    )


@pytest.mark.parametrize("few", [2**14, 100])
@pytest.mark.parametrize("sharpness", [0.5, 1.0])
def test_an_unsure_row_is_no_surer_with_a_list_that_seldom_missed(monkeypatch, few, sharpness):
    monkeypatch.setattr(shortlist, "_FEW", few)
    whole, listed = twins(Hierarchy.from_classes([f"{x // 50} > {x}" for x in range(5000)]), 64)
    sure, unsure = 20 * torch.randn(400, 8), 0.3 * torch.randn(50, 8)
    with torch.no_grad():
        drawn = (sharpness * whole.label_logits(sure)).softmax(1).multinomial(1)[:, 0]
        listed.tune([(sure, rows := whole.tree.labels[drawn])])
        scale, scored = fit_method_scale(listed, [(sure, rows)]), listed.eval().scored(unsure)
        found = (scale * scored.with_rest).softmax(1)[:, 0]
        exact = (scale * whole.label_logits(unsure)).softmax(1).gather(1, scored.columns[:, :1])[:, 0]
    assert (found / exact).log2().abs().max() < 1
