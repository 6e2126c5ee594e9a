"""Each level's best node straight from features and weights."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.decoder import Best, best_of_levels, better_of, label_starts
from hierloss._core.fused.linear import Linear
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.thresholds import Proposals
from hierloss._core.wide import row_max


@torch.no_grad()
def blocked_proposals(features: Tensor, weight: Tensor, bias: Tensor | None, tree: Hierarchy) -> Proposals:
    """`F.linear(features, weight, bias)` cut down, block by block, to each level's best score and its node.

    A `CascadeDecoder` takes the result in place of the scores, both to decode and to tune.

    >>> from hierloss import CascadeDecoder
    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> weight = torch.tensor([[0.0], [-1.0], [1.0], [0.9], [-1.0]])
    >>> tree.decode(CascadeDecoder(tree)(blocked_proposals(torch.ones(1, 1), weight, None, tree)))
    ['b > c']
    """
    linear = Linear.checked(features, weight, bias, tree)

    def best_of_block(columns: Tensor | slice, offset: int) -> Best:
        score, index = row_max(F.linear(*linear.select(columns)))
        return score, index + offset

    def best_of(columns: Tensor | slice) -> Best:
        if isinstance(columns, slice):
            spans = linear.spans(columns.start, columns.stop)
            return reduce(better_of, (best_of_block(span, span.start - columns.start) for span in spans))
        spans = linear.spans(0, len(columns))
        return reduce(better_of, (best_of_block(columns[span], span.start) for span in spans))

    proposals = best_of_levels(
        best_of, tables_of(tree, features.device), tree.level_starts, label_starts(tree)
    )
    return Proposals(*(part.view(*features.shape[:-1], tree.height) for part in proposals))
