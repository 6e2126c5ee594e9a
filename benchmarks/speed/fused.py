"""The fused head and loss, forward and backward, on trained heads."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.heads import BATCH, FEATURES, Trained, generated, wordnet
from benchmarks.speed.measure import Row, Setting, race, step
from hierloss import CascadeDecoder
from hierloss.functional import blocked_proposals, cascade_hinge_loss, fused_cascade_loss

Calls = dict[str, Callable[[], object]]
_SPARSE, _DENSE = "fused, sparse gradients", "fused, dense gradients"
_ENTROPY, _PLAIN, _BARE = "linear, cross-entropy", "linear, plain loss", "bare matrix product"


def rows(setting: Setting) -> Iterator[Row]:
    """The sizes and the targets depend on the device."""
    if setting.device.type == "cuda":
        million = generated(6, setting)
        for batch in (BATCH, 2048):
            yield from _on_gpu(_batch(million, batch, torch.bfloat16), setting)
    else:
        large = _batch(generated(5, setting), BATCH)
        pairs = {(_SPARSE, _ENTROPY): 1 / 3.5, (_DENSE, _ENTROPY): 1 / 2.5, (_DENSE, _PLAIN): None}
        yield from _compare("100,000 labels", large, pairs, setting)
        yield _decoding("100,000 labels", large, setting)
    pairs = dict.fromkeys([(_SPARSE, _ENTROPY), (_DENSE, _ENTROPY), (_DENSE, _PLAIN)])
    yield from _compare("wordnet_leaf", _batch(wordnet(setting), BATCH), pairs, setting)
    for height in (4, 3, 2):
        small = _batch(generated(height, setting), BATCH)
        yield from _compare(f"{10**height:,} labels", small, {(_DENSE, _PLAIN): None}, setting)
    head = generated(4, setting)
    untrained = _batch(head._replace(weight=head.weight * 0, bias=head.bias * 0), BATCH)
    yield from _compare("10,000 labels, zero start", untrained, {(_DENSE, _PLAIN): None}, setting)


def _compare(
    case: str, head: Trained, targets: dict[tuple[str, str], float | None], setting: Setting
) -> Iterator[Row]:
    calls = {name: call for name, call in _calls(head).items() if any(name in pair for pair in targets)}
    costs, active = race(calls, setting), _activity(head)
    for (ours, rival), target in targets.items():
        yield Row(f"{ours}, {case}", rival, costs[ours], costs[rival], target, active)


def _on_gpu(head: Trained, setting: Setting) -> Iterator[Row]:
    calls, weight = _calls(head), head.weight.detach()
    entropies = {_ENTROPY: calls[_ENTROPY], f"compiled {_ENTROPY}": _entropy(head, torch.compile(_flat_loss))}
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        entropies["Liger cross-entropy"] = _entropy(head, lambda x, w, b, y: liger(w, x, y, b))
    bare = {_BARE: lambda: head.features.detach() @ weight.T}
    costs = race({_SPARSE: calls[_SPARSE]} | entropies | bare, setting)
    best = min(entropies, key=lambda name: costs[name].seconds)
    case, ours, active = (
        f"{_SPARSE}, a million labels, batch {len(head.target)}",
        costs[_SPARSE],
        _activity(head),
    )
    for name in entropies:
        yield Row(case, name, ours, costs[name], 1 / 3 if name == best else None, active)
    yield Row(case, _BARE, ours, costs[_BARE], 1.5, active)
    yield Row(f"memory of {case}", _ENTROPY, ours, costs[_ENTROPY], 0.1, active, of_memory=True)


def _decoding(case: str, head: Trained, setting: Setting) -> Row:
    decoder, operands = CascadeDecoder(head.tree), (head.features, head.weight, head.bias)
    calls: Calls = {
        "blocked": lambda: decoder(blocked_proposals(*operands, head.tree)),
        "plain": lambda: decoder(F.linear(*operands)),
    }
    with torch.no_grad():
        costs = race(calls, setting)
    return Row(f"blocked decoding, {case}", "linear, decoder", costs["blocked"], costs["plain"])


def _batch(head: Trained, size: int, dtype: torch.dtype = torch.float32) -> Trained:
    floats = head.weight, head.bias, head.features[:size]
    weight, bias, features = (part.detach().to(dtype).requires_grad_() for part in floats)
    return Trained(head.tree, weight, bias, features, head.target[:size])


def _calls(head: Trained) -> Calls:
    operands = head.features, head.weight, head.bias
    fused = partial(fused_cascade_loss, *operands, head.target, head.tree)
    return {
        _SPARSE: step(partial(fused, sparse_grad=True), *operands),
        _DENSE: step(fused, *operands),
        _PLAIN: step(lambda: cascade_hinge_loss(F.linear(*operands), head.target, head.tree), *operands),
        _ENTROPY: _entropy(head, _flat_loss),
    }


def _flat_loss(features: Tensor, weight: Tensor, bias: Tensor, classes: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(features, weight, bias), classes)


def _entropy(head: Trained, loss: Callable[..., Tensor]) -> Callable[[], object]:
    """Cross-entropy over the leaves alone, which are fewer than the cascade's columns."""
    labels = head.tree.labels.to(head.target.device)
    linear = nn.Linear(FEATURES, len(labels), device=head.weight.device, dtype=head.weight.dtype)
    operands = head.features, linear.weight, linear.bias
    return step(partial(loss, *operands, torch.searchsorted(labels, head.target)), *operands)


@torch.no_grad()
def _activity(head: Trained) -> str:
    """How many of the scores have a gradient, and how often the label of the highest score is wrong."""
    labels, ancestors = (table.to(head.target.device) for table in (head.tree.labels, head.tree.ancestors))
    counts, wrong = head.target.new_zeros(head.tree.num_scores - 1), 0
    for features, target in zip(head.features.split(64), head.target.split(64), strict=True):
        scores, path = F.linear(features, head.weight, head.bias), ancestors[target]
        wrong += int((labels[scores[:, labels].argmax(1)] != target).sum())
        counts += (scores.scatter_(1, path, -scores.gather(1, path))[:, 1:] > -1).sum(0)
    percent, columns = 100 * counts.double().mean() / len(head.target), (counts > 0).double().mean()
    return f"{percent:.3g}% in {columns:.1%} of columns; {wrong / len(head.target):.0%} of rows wrong"
