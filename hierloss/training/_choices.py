"""Training on labels that mean "one of these"."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hierloss._classifier.judge import in_batches
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tree_module import Constant
from hierloss.methods import Method

_SOFTER = 2  # below, the hinge turns a slight lead into a certainty, and one label takes its whole set


class Choices:
    """Sets of labels. A target of `len(tree) + i` means the i-th.

    Each step draws one label of a row's set by the method's own probabilities, softened. So the labels'
    titles and other rows tell the parts apart, and any method can learn from a set.
    """

    def __init__(self, tree: Hierarchy, sets: Sequence[Sequence[int]]) -> None:
        self._first = len(tree)
        columns = [torch.searchsorted(tree.labels, torch.tensor(nodes)) for nodes in sets]
        self._columns = Constant(pad_sequence(columns, batch_first=True, padding_value=-1))

    def draw_first(self, method: Method, features: Tensor, target: Tensor) -> Tensor:
        """`draw` before any training, by the class means of the other rows."""
        method.initialize(features, target.masked_fill(target >= self._first, -100))
        return torch.cat([self.draw(method, *batch) for batch in in_batches(method, features, target)])

    @torch.no_grad()
    def draw(self, method: Method, features: Tensor, target: Tensor) -> Tensor:
        """`target` with a label in place of each set."""
        columns = self._columns.on(target.device)[(target - self._first).clamp_min(0)]
        logits = method.label_logits(features).float().gather(1, columns.clamp_min(0))
        chances = (logits / _SOFTER).masked_fill(columns < 0, -torch.inf).softmax(1)
        drawn = columns.gather(1, chances.multinomial(1))[:, 0]
        return torch.where(target >= self._first, tables_of(method.tree, target.device).labels[drawn], target)
