"""The loss, the decoder and the coupled head on the iNat21 tree, and the building of a huge tree."""

import csv
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.heads import BATCH, FEATURES, decimal_tree
from benchmarks.speed.measure import Cost, Row, Setting, race, step
from hierloss import Cascade, Hierarchy


def rows(setting: Setting) -> Iterator[Row]:
    """These paths do the same work however many scores are active, so the scores are random."""
    with (setting.data / "taxonomies" / "inat21.csv").open(encoding="utf-8", newline="") as lines:
        tree = Hierarchy.from_edges(csv.reader(lines))
    with setting.device:
        scores = torch.randn(BATCH, tree.num_scores, requires_grad=True)
        features = torch.randn(BATCH, FEATURES, requires_grad=True)
        classes = torch.randint(len(tree.labels), (BATCH,))
    target = tree.labels.to(setting.device)[classes]
    cascade, linear = Cascade(FEATURES, tree), nn.Linear(FEATURES, len(tree.labels))
    head, criterion, decoder = cascade.head, cascade.criterion, cascade.decoder
    nn.ModuleList([cascade, linear]).to(setting.device)

    def compare(case: str, ours: Callable, rival: str, theirs: Callable, goal: float | None) -> Row:
        costs = race({case: ours, rival: theirs}, setting)
        return Row(f"{case}, iNat21", rival, costs[case], costs[rival], goal)

    def loss() -> Tensor:
        return criterion(scores, target)

    def coupled() -> Tensor:
        return criterion(head(features), target)

    def flat() -> Tensor:
        return F.cross_entropy(linear(features), classes)

    entropy = step(lambda: F.cross_entropy(scores, target), scores)
    ours, theirs = (features, *head.parameters()), step(flat, features, *linear.parameters())
    yield compare("loss", step(loss, scores), "cross-entropy", entropy, 1)
    if find_spec("hierarchicalsoftmax"):
        rival = _hierarchical_softmax(tree, target)
        yield compare("loss", step(loss, scores), "hierarchicalsoftmax", rival, 0.1)
    yield compare("decoder", lambda: decoder(scores), "argmax", lambda: scores.argmax(1), 1.5)
    recipe = partial(cascade.loss, features, target)
    yield compare("`Cascade.loss`", step(recipe, *ours), "linear, cross-entropy", theirs, 1.5)
    yield compare("coupled head, then loss", step(coupled, *ours), "linear, cross-entropy", theirs, 1.5)
    if setting.device.type == "cuda":
        yield compare("compiled loss", step(torch.compile(loss), scores), "cross-entropy", entropy, 1)
        compiled = step(torch.compile(recipe), *ours)
        yield compare("compiled `Cascade.loss`", compiled, "linear, cross-entropy", theirs, 1.5)
    cascade.eval()
    row, quietly = features[:1].detach(), torch.no_grad()
    one_row = quietly(lambda: linear(row))
    yield compare("one row through the head", quietly(lambda: head(row)), "linear", one_row, 2)
    yield compare("one row, `Cascade.predict`", quietly(lambda: cascade(row)), "linear", one_row, None)
    yield Row("building a tree of 1,111,111 nodes", "one of 111,111", _building(6), _building(5))


def _hierarchical_softmax(tree: Hierarchy, target: Tensor) -> Callable[[], object]:
    from hierarchicalsoftmax import HierarchicalSoftmaxLoss, SoftmaxNode

    nodes: dict[tuple[str, ...], SoftmaxNode] = {(): SoftmaxNode("root")}
    for path in tree.paths[1:]:
        nodes[path] = SoftmaxNode(path[-1], parent=nodes[path[:-1]])
    root = nodes[()]
    criterion = HierarchicalSoftmaxLoss(root)
    ids = target.new_tensor([root.node_to_id[nodes[tree.paths[node]]] for node in target.tolist()])
    logits = torch.randn(len(target), root.layer_size, device=target.device, requires_grad=True)
    return step(lambda: criterion(logits, ids), logits)


def _building(height: int) -> Cost:
    start = time.perf_counter()
    decimal_tree(height)
    return Cost(time.perf_counter() - start)
