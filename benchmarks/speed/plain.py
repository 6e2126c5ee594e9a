"""The loss, the decoder and the coupled head on the iNat21 tree, and the building of a huge tree."""

import csv
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.heads import BATCH, FEATURES, decimal_tree
from benchmarks.speed.measure import Cost, Row, Setting, race, step
from hierloss import CascadeDecoder, CascadeHead, CascadeHingeLoss, Hierarchy


def rows(setting: Setting) -> Iterator[Row]:
    """These paths do the same work however many scores are active, so the scores are random."""
    with (setting.data / "taxonomies" / "inat21.csv").open(encoding="utf-8", newline="") as lines:
        tree = Hierarchy.from_edges(csv.reader(lines))
    with setting.device:
        scores = torch.randn(BATCH, tree.num_scores, requires_grad=True)
        features = torch.randn(BATCH, FEATURES, requires_grad=True)
        classes = torch.randint(len(tree.labels), (BATCH,))
    target = tree.labels.to(setting.device)[classes]
    head, linear = CascadeHead(FEATURES, tree, kind="coupled"), nn.Linear(FEATURES, len(tree.labels))
    criterion, decoder = CascadeHingeLoss(tree), CascadeDecoder(tree)
    nn.ModuleList([head, linear, criterion, decoder]).to(setting.device)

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
    yield compare("loss", step(loss, scores), "hierarchicalsoftmax", _hierarchical_softmax(tree, target), 0.1)
    yield compare("decoder", lambda: decoder(scores), "argmax", lambda: scores.argmax(1), 1.5)
    yield compare("coupled head and loss", step(coupled, *ours), "linear, cross-entropy", theirs, 2)
    if setting.device.type == "cuda":
        yield compare("compiled loss", step(torch.compile(loss), scores), "cross-entropy", entropy, 1)
        compiled = step(torch.compile(coupled), *ours)
        yield compare("compiled coupled head and loss", compiled, "linear, cross-entropy", theirs, 2)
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
