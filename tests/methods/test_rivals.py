"""Each rival's loss, gradient and answer against its definition, read literally one row at a time."""

import math
from functools import wraps
from itertools import combinations

import pytest
import torch
from hypothesis import given

from hierloss import Hierarchy
from hierloss.methods import AllVsAll, BepCascade, FlatOva, HsvmMargin, _rivals
from hierloss.methods._keys import METHODS
from tests.reference import seeds, trees

ROWS, WIDTH = 4, 3


def hinge(margin):
    return (1 - margin).clamp_min(0)


def best(scores):
    return max(scores, key=lambda key: scores[key].item())


def by_label(definition):
    @wraps(definition)
    def row(ref, method, x, y):
        u = dict(zip(ref.labels, method.label_logits(x)[0], strict=True))
        return definition(u, y, ref.distance), best(u), None

    return row


@by_label
def flat_ova(u, y, _):
    return sum(hinge(u[v] if v == y else -u[v]) for v in u)


@by_label
def hsvm_margin(u, y, distance):
    return max(distance(y, v) + u[v] - u[y] for v in u)


@by_label
def hsvm_slack(u, y, distance):
    return max(distance(y, v) * (1 + u[v] - u[y]) for v in u)


@by_label
def ranking(u, y, distance):
    return sum(distance(y, v) * hinge(u[y] - u[v]) for v in u)


def plug_in(ref, method, x, y):
    p, sets = (method.head(x)[0].double() * _rivals._TO_LOG_ODDS).sigmoid(), ref.column_sets()
    loss = -sum((p[i] if y in labels else 1 - p[i]).log() for i, labels in enumerate(sets) if labels)
    likely = [v for v in ref.below_root if p[v] > 0.5]
    own = [ref.n + ref.internal.index(v) if v in ref.internal else v for v in ref.labels]
    return loss, max(likely, key=lambda v: (ref.level(v), p[v].item()), default=ref.root), p[own].log()


def top_down(ref, method, x, y):
    u = method.head(x)[0] * _rivals._TO_LOGITS

    def choices(v):
        scores = {c: u[c] for c in ref.below_root if ref.paths[c][:-1] == ref.paths[v]}
        if v in ref.labels:
            scores[v] = u[v if v == ref.root else ref.n + ref.internal.index(v)]
        return dict(zip(scores, torch.stack(list(scores.values())).log_softmax(0), strict=True))

    def log_p(label):
        way = [ref.ancestor(label, j) for j in range(ref.level(label) + 1)]
        steps = zip(way, [*way[1:], label], strict=True)
        return sum(choices(v)[chosen] for v, chosen in steps if v not in ref.leaves)

    node = ref.root
    while node not in ref.leaves and best(choices(node)) != node:
        node = best(choices(node))
    return -log_p(y), node, torch.stack([log_p(label) for label in ref.labels])


def all_vs_all(ref, method, x, y):
    scores = method.duels(x)[0]
    loss, votes = scores[:0].sum(), dict.fromkeys(ref.labels, torch.zeros(()))
    for (a, b), f in zip(combinations(ref.labels, 2), scores, strict=True):
        if y in (a, b):
            loss = loss + hinge(f if y == a else -f)
        votes[a], votes[b] = votes[a] + f.clamp(-1, 1), votes[b] - f.clamp(-1, 1)
    return loss, best(votes), torch.stack(list(votes.values()))


def cs_cascade(ref, method, x, y):
    scores = method.head(x)[0]
    loss, answer = scores[:0].sum(), ref.root
    for j, u in enumerate(ref.expand(scores), 1):
        t = ref.up_to(j).index(ref.ancestor(y, j))
        loss = loss + hinge(u[t] - max(u[:t] + u[t + 1 :]))
        first, second = sorted(u, reverse=True)[:2]
        if first - second > 0.5:
            answer = ref.up_to(j)[u.index(first)]
    return loss, answer, None


def bep_cascade(ref, method, x, y):
    scores, loss, answer = iter(method.bits(x)[0]), 0, ref.root
    agreement = torch.zeros(len(ref.labels))
    for j in range(1, ref.height + 1):
        nodes = ref.up_to(j)
        u = torch.stack([next(scores) for _ in range(math.ceil(math.log2(len(nodes))))])
        bits = [[1.0 if place // 2**k % 2 else -1.0 for k in range(len(u))] for place in range(len(nodes))]
        codes = dict(zip(nodes, map(torch.tensor, bits), strict=True))
        loss = loss + hinge(min(codes[ref.ancestor(y, j)] * u))
        spelt = [v for v in nodes if torch.equal(codes[v], u.sign())]
        if spelt and min(u.abs()) > 0.5:
            answer = spelt[0]
        agreement += torch.stack([codes[ref.ancestor(label, j)] @ u for label in ref.labels])
    return loss, answer, agreement


DEFINITIONS = [
    all_vs_all,
    bep_cascade,
    cs_cascade,
    flat_ova,
    hsvm_margin,
    hsvm_slack,
    plug_in,
    ranking,
    top_down,
]


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda definition: definition.__name__)
@given(ref=trees(), seed=seeds)
def test_a_method_equals_its_definition(definition, ref, seed):
    torch.manual_seed(seed)
    method = METHODS[definition.__name__](WIDTH, ref.tree)
    for parameter in method.parameters():
        torch.nn.init.normal_(parameter)
    features, target = torch.randn(ROWS, WIDTH, requires_grad=True), ref.targets(ROWS, seed)
    rows = [definition(ref, method, x[None], y) for x, y in zip(features, target.tolist(), strict=True)]
    losses, answers, logits = zip(*rows, strict=True)

    loss, expected = method.loss(features, target), (sum(losses) / ROWS).float()
    close = {"atol": 1e-4, "rtol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(loss, expected, **close)
    inputs = [features, *method.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs) for value in (loss, expected)), **close)
    if logits[0] is not None:
        torch.testing.assert_close(method.label_logits(features), torch.stack(logits), **close)
    assert method.predict(features).tolist() == list(answers)


@pytest.mark.parametrize(("kind", "shared"), [(FlatOva, False), (HsvmMargin, True)])
def test_siblings_share_weights_in_an_hsvm_but_not_in_flat_ova(kind, shared):
    method = kind(WIDTH, Hierarchy.from_paths(["a > b", "a > c", "d > e"]))
    logits = method.label_logits(torch.ones(1, WIDTH))[0]
    b, c, e = (torch.autograd.grad(u, method.head.weight, retain_graph=True)[0] for u in logits)
    assert (b * c).any() == shared
    assert not (b * e).any()


def test_all_vs_all_starts_as_the_nearest_mean_and_never_answers_an_unseen_label():
    tree = Hierarchy.from_paths(["a", "b", "c"])
    method = AllVsAll(1, tree)
    method.initialize(torch.tensor([[0.0], [0.0], [0.0], [10.0]]), tree.encode(["b", "b", "b", "c"]))
    assert tree.decode(method(torch.tensor([[-50.0], [2.5], [4.9], [5.1]]))) == ["b", "b", "b", "c"]


@pytest.mark.parametrize("kind", [AllVsAll, BepCascade])
@pytest.mark.parametrize(("value", "label"), [(math.nan, 1), (0.0, -100)])
def test_a_start_needs_finite_rows(kind, value, label):
    with pytest.raises(ValueError, match="at least one row, and features that are all finite"):
        kind(1, Hierarchy.from_paths(["a", "b"])).initialize(torch.tensor([[value]]), torch.tensor([label]))
