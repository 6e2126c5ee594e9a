"""Work that follows a few labels, and not all of them.

Training takes a *shortlist*, which is `Drawn` for a batch. An answer takes the labels that are `Scored`.
A label is known here by its *column*, its place among a head's outputs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.tree_module import Constant

SCORED = 64  # labels that are scored for a row's answer
_FEW = 2**14  # labels, up to which a search scores them all
_SAMPLE = 1024  # labels, from which the clusters estimate the mass of those that are not scored
_PROBES = 12  # clusters that a search looks into
_NEAR = 4  # relatives that each true label offers as rivals
# Every so many labels' weights show whether a head has changed. It is a prime, to avoid patterns.
_SPOT_CHECK = 1021
_RARER = 1.25  # in training, clusters are made again after this many times as many changes


class Matches(NamedTuple):
    """Labels that resemble each row, `[rows, matches]`, and what that adds to their logits.

    An encoder that finds such labels ends its features in them: first all columns, as floats, and then all
    values. A label may be there twice.
    """

    columns: Tensor
    values: Tensor

    @staticmethod
    def split(features: Tensor, count: int) -> tuple[Tensor, "Matches"]:
        """The other features, and the `count` matches."""
        if not count:
            return features, Matches(features[..., :0].long(), features[..., :0])
        others, columns, values = features.split([features.shape[-1] - 2 * count, count, count], -1)
        return others, Matches(columns.long(), values.detach())

    def added_to(self, logits: Tensor) -> Tensor:
        """`logits` are those of all labels."""
        if not self.columns.shape[-1]:
            return logits
        return logits.float().scatter_add(-1, self.columns, self.values.float())

    def at(self, columns: Tensor) -> Tensor:
        """What they add to these columns of each row."""
        return ((columns[..., None] == self.columns[:, None]) * self.values[:, None]).sum(-1)


class Scored(NamedTuple):
    """The logits of each row's likeliest labels, or of all labels."""

    columns: Tensor  # `[rows, listed]`, distinct within a row; `[1, labels]` for all
    logits: Tensor
    rest: Tensor  # `[rows, 1]`: a logit for all other labels together; `[rows, 0]` for all

    @staticmethod
    def whole(logits: Tensor) -> "Scored":
        columns = torch.arange(logits.shape[1], device=logits.device)
        return Scored(columns[None], logits.float(), logits[:, :0].float())

    @property
    def is_whole(self) -> bool:
        return not self.rest.shape[1]

    @property
    def with_rest(self) -> Tensor:
        return self.logits if self.is_whole else torch.cat([self.logits, self.rest], 1)

    def places(self, columns: Tensor) -> Tensor:
        """Where in `with_rest` each row has a column."""
        if self.is_whole:
            return columns
        return F.pad(self.columns == columns[:, None], (0, 1), value=True).byte().argmax(1)


class Drawn(NamedTuple):
    """The labels that a batch trains against."""

    columns: Tensor  # ascending
    weights: Tensor  # the number of labels that each stands for: 1, unless it was drawn at random


class Sampler:
    """Draws about `size` labels for a batch, beside its own: half likely rivals, and half at random.

    A rival is one of a row's `Matches`, or lies near a true label in `order`, where relatives are together.
    """

    def __init__(self, order: Tensor, size: int) -> None:
        if isinstance(size, bool) or not isinstance(size, int) or size < 2:
            raise ValueError(f"shortlist is a number of labels, such as 1024, or 0 for all; got {size!r}")
        self._size, self._order, self._ranks = size, Constant(order), Constant(order.argsort())

    def __call__(self, own: Tensor, matched: Tensor) -> Drawn:
        order, device, half = self._order.on(own.device), own.device, self._size // 2
        if self._size >= (labels := len(order)):
            return Drawn(torch.arange(labels, device=device), torch.ones(labels, device=device))
        steps = (2 ** (7 * torch.rand(len(own), _NEAR, device=device))).long()  # 1 to 127, mostly few
        steps[:, ::2] *= -1
        near = order[(self._ranks.on(device)[own, None] + steps) % labels]
        matched = _some(matched, 3 * half // 4)
        chosen = torch.cat([own, matched, _some(near, half - len(matched))]).unique()
        columns = torch.cat([chosen, torch.randint(labels, (half,), device=device)]).unique()
        each = (labels - len(chosen)) / max(len(columns) - len(chosen), 1)
        return Drawn(columns, torch.where(torch.isin(columns, chosen), 1, each))


def _some(values: Tensor, most: int) -> Tensor:
    return values.flatten()[torch.randperm(values.numel(), device=values.device)[:most]]


class Clusters:
    """Finds the vectors that have about the greatest products with a row, in about √vectors steps.

    k-means groups the vectors by their directions, and a row is tried on its most promising groups.
    """

    @torch.no_grad()
    def __init__(self, vectors: Tensor, bias: Tensor) -> None:
        count = math.isqrt(len(vectors))
        sample = vectors[:: max(1, len(vectors) // (32 * count))].float()
        centres = sample[:: len(sample) // count][:count]
        for _ in range(5):
            centres = _sums(sample, _nearest(sample, centres), count)
        groups, self._columns = _nearest(vectors, centres).sort(stable=True)
        _, groups, sizes = groups.unique_consecutive(return_inverse=True, return_counts=True)
        self._vectors, self._bias = vectors[self._columns].float(), bias[self._columns].float()
        self._centres = _sums(self._vectors, groups, len(sizes)) / sizes[:, None]
        self._mean_bias = _sums(self._bias[:, None], groups, len(sizes))[:, 0] / sizes
        self._starts = [0, *sizes.cumsum(0).tolist()]

    @torch.no_grad()
    def search(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` greatest products with their biases, and their distinct columns."""
        rows, probes = rows.float(), min(_PROBES, len(self._centres))
        groups = F.linear(rows, self._centres, self._mean_bias).topk(probes).indices.flatten()
        scores = rows.new_full((len(groups), count), -torch.inf)
        places = torch.zeros_like(scores, dtype=torch.long)
        ordered, order = groups.sort()
        used, uses = ordered.unique_consecutive(return_counts=True)
        for group, visits in zip(used.tolist(), order.split(uses.tolist()), strict=True):
            start, end = self._starts[group : group + 2]
            products = F.linear(rows[visits // probes], self._vectors[start:end], self._bias[start:end])
            best = products.float().topk(width := min(count, end - start), sorted=False)
            scores[visits, :width], places[visits, :width] = best.values, best.indices + start
        best = scores.view(len(rows), probes * count).topk(count)
        return best.values, self._columns[places.view(len(rows), probes * count).gather(1, best.indices)]

    @torch.no_grad()
    def sample(self, rows: Tensor) -> Tensor:
        """The same for some vectors from all groups."""
        some = slice(None, None, max(1, len(self._bias) // _SAMPLE))
        return F.linear(rows.float(), self._vectors[some], self._bias[some]).float()


def _nearest(vectors: Tensor, centres: Tensor) -> Tensor:
    directions = F.normalize(centres)
    return torch.cat([F.linear(block.float(), directions).argmax(1) for block in vectors.split(4096)])


def _sums(vectors: Tensor, groups: Tensor, count: int) -> Tensor:
    return vectors.new_zeros(count, vectors.shape[1]).index_add_(0, groups, vectors)


class Search:
    """Each row's likeliest labels under a head, which has `label_vectors`, `label_logits` and `centered`.

    Among many labels it keeps `Clusters`, which are made again when the head has changed. Within training
    that happens ever more rarely. Old clusters may miss a label, but the logits are always the head's own.
    """

    def __init__(self) -> None:
        self._clusters: Clusters | None = None
        self._state: Any = None
        self._changes = self._due = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Search, ()  # a copy makes its own clusters

    def __call__(self, head: Any, features: Tensor, matches: Matches, count: int = SCORED) -> Scored:
        """Its `rest` is the least listed logit."""
        return self._search(head, features, matches, count)[0]

    def with_estimated_rest(
        self, head: Any, features: Tensor, matches: Matches, near: Tensor, scale: Tensor
    ) -> Scored:
        """Its `rest` stands for the other labels in a softmax of the logits times `scale`.

        It has their mass, as a sample of them shows it. For the likely labels that a sample or the search
        misses, it also has exp(`near`) times the mass of the least listed label.
        """
        listed, sampled = self._search(head, features, matches, SCORED)
        is_listed, others = (sample := sampled()) > listed.rest, max(len(head.bias) - SCORED, 1e-30)
        each = (others / (~is_listed).sum(1, keepdim=True).clamp_min(1)).log()
        spread = (sample * scale).masked_fill(is_listed, -1e30).logsumexp(1, keepdim=True) + each
        parts = torch.cat([spread, listed.rest * scale + near], 1)
        return listed._replace(rest=parts.logsumexp(1, keepdim=True) / scale)

    def _search(
        self, head: Any, features: Tensor, matches: Matches, count: int
    ) -> tuple[Scored, Callable[[], Tensor]]:
        """The list, and what gives the logits of a sample of all labels."""
        count = min(count, len(head.bias))
        if len(head.bias) <= _FEW or torch.compiler.is_exporting():
            logits = matches.added_to(head.label_logits(features)).float()
            best = logits.topk(count)
            return Scored(best.indices, best.values, best.values[:, -1:]), lambda: logits
        clusters, rows = self._current(head), head.centered(features)
        found = clusters.search(rows, count)[1]
        any_others = torch.arange(count, device=found.device).expand_as(found)  # in case it found too few
        columns = torch.cat([found, matches.columns, any_others], 1).sort().values
        logits = logits_at(head, features, matches, columns)
        best = logits.masked_fill(F.pad(columns.diff() == 0, (1, 0)), -torch.inf).topk(count)
        listed = Scored(columns.gather(1, best.indices), best.values, best.values[:, -1:])
        return listed, lambda: clusters.sample(rows)

    @torch.no_grad()
    def _current(self, head: Any) -> Clusters:
        state = [head.bias.device, *(float(x.sum()) for x in (head.bias, head.weight[::_SPOT_CHECK]))]
        self._changes += (has_changed := state != self._state)
        is_due = not head.training or self._changes >= self._due or state[0] != self._state[0]
        if self._clusters is None or (has_changed and is_due):
            self._clusters = None  # which frees the old ones first
            self._clusters, self._state = Clusters(head.label_vectors(), head.bias), state
            self._due = math.ceil(_RARER * self._changes)
        return self._clusters


def logits_at(head: Any, features: Tensor, matches: Matches, columns: Tensor) -> Tensor:
    """The logits of each row's own `columns`."""
    if len(head.bias) <= _FEW:
        return matches.added_to(head.label_logits(features)).float().gather(1, columns)
    parts = []
    for rows, each, *matched in zip(
        *(x.split(16) for x in (head.centered(features), columns, *matches)), strict=True
    ):
        vectors = head.label_vectors(each.flatten()).view(*each.shape, rows.shape[1])
        parts.append((vectors * rows[:, None]).sum(2).float() + head.bias[each] + Matches(*matched).at(each))
    return torch.cat(parts)
