"""Training on labels that mean "one of these"."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hierloss._classifier.judge import in_batches
from hierloss._core.hierarchy import Hierarchy
from hierloss.methods import Method

_SOFTER = 2  # below, the hinge turns a slight lead into a certainty, and one label takes its whole set


class Choices:
    """Sets of labels. A target of `len(tree) + i` means the i-th.

    Each step draws one label of a row's set by the method's own probabilities, softened. So the labels'
    titles and other rows tell the parts apart, and any method can learn from a set.
    """

    def __init__(self, tree: Hierarchy, sets: Sequence[Sequence[int]]) -> None:
        self._first, self._labels = len(tree), tree.labels
        columns = [torch.searchsorted(self._labels, torch.tensor(nodes)) for nodes in sets]
        self._columns = pad_sequence(columns, batch_first=True, padding_value=-1)

    def draw_first(self, method: Method, features: Tensor, target: Tensor) -> Tensor:
        """`draw` before any training, by the class means of the other rows."""
        method.initialize(features, target.masked_fill(target >= self._first, -100))
        return torch.cat([self.draw(method, *batch) for batch in in_batches(method, features, target)])

    @torch.no_grad()
    def draw(self, method: Method, features: Tensor, target: Tensor) -> Tensor:
        """`target` with a label in place of each set."""
        if not (rows := target >= self._first).any():
            return target
        columns = self._columns.to(target.device)[target[rows] - self._first]
        logits = method.label_logits(features[rows]).float().gather(1, columns.clamp_min(0))
        drawn = columns.gather(
            1, (logits / _SOFTER).masked_fill(columns < 0, -torch.inf).softmax(1).multinomial(1)
        )
        return target.masked_scatter(rows, self._labels.to(target.device)[drawn])
