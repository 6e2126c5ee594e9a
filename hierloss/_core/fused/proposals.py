"""Each level's best node straight from features and weights."""

from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.decoder import _best, _better
from hierloss._core.fused.linear import Linear
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.thresholds import Proposals


@torch.no_grad()
def blocked_proposals(features: Tensor, weight: Tensor, bias: Tensor | None, tree: Hierarchy) -> Proposals:
    """All that a `CascadeDecoder` needs of `F.linear(features, weight, bias)`, found block by block."""
    linear = Linear.checked(features, weight, bias, tree)
    tables = tree._tables_on(features.device)

    def best_of(columns: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        blocks = []
        for span in linear.spans(0, len(columns)):
            score, index = _best(F.linear(*linear.select(columns[span])))
            blocks.append((score, nodes[span][index]))
        return reduce(_better, blocks)

    best, carried = [], None
    for j, (start, end) in enumerate(pairwise(tree._starts[1:])):
        labels = tables.labels[tables.levels[tables.labels] == j]
        if len(labels):
            carried = _better(carried, best_of(tables.label_columns[labels], labels))
        own = torch.arange(start, end, device=features.device)
        best.append(_better(carried, best_of(own, own)))
    shape = (*features.shape[:-1], tree.height)
    return Proposals(*(torch.stack(parts, -1).view(shape) for parts in zip(*best, strict=True)))
