"""Any optimiser on sparse gradients: it steps the rows that a batch has used, and sees no others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from hierloss.training._batches import rank_and_world


class RowSteps:
    """Between `narrow` and `widen`, each of the `weights`, its gradient and its state are just those rows.

    So momentum and weight decay move a row only in the steps that use it, as in `torch.optim.SparseAdam`.
    """

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self.weights = [weight for weight in weights if weight.requires_grad]
        self._whole: list[tuple[nn.Parameter, Tensor, Tensor, dict[str, Tensor]]] = []
        self._has_stepped = False

    def share(self) -> None:
        """Give every process the mean of all gradients. DDP cannot do that for sparse ones on a GPU."""
        if (world := rank_and_world()[1]) == 1:
            return
        for weight in self.weights:
            assert weight.grad is not None
            grad = weight.grad.coalesce()
            sizes = _gathered(torch.tensor([len(grad.values())], device=grad.device))
            rows, values = (_gathered(x, sizes.tolist()) for x in (grad.indices()[0], grad.values()))
            weight.grad = torch.sparse_coo_tensor(
                rows[None], values / world, grad.shape, check_invariants=False
            )

    def narrow(self, optimizer: torch.optim.Optimizer) -> None:
        """The first step is on all rows, so that the optimiser makes its state for all."""
        for weight in self.weights:
            if weight.grad is None or not weight.grad.is_sparse:
                continue
            grad, state = weight.grad.coalesce(), optimizer.state.get(weight, {})
            weight.grad = None
            if not (state or self._has_stepped) or isinstance(optimizer, torch.optim.LBFGS):
                weight.grad = grad.to_dense()
                if not self._has_stepped:  # a scaler may yet skip this step
                    optimizer.register_step_post_hook(self._note_step)
                continue
            rows = grad.indices()[0]
            by_row = {key: x for key, x in state.items() if _has_rows_of(x, weight)}
            self._whole.append((weight, rows, weight.data, by_row))
            state.update({key: x.index_select(0, rows) for key, x in by_row.items()})
            weight.data = weight.data.index_select(0, rows)
            weight.grad = grad.values()

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def widen(self, optimizer: torch.optim.Optimizer) -> None:
        while self._whole:
            weight, rows, data, by_row = self._whole.pop()
            weight.grad, state = None, optimizer.state.get(weight, {})
            weight.data = data.index_copy_(0, rows, weight.data)
            state.update({key: x.index_copy_(0, rows, state[key]) for key, x in by_row.items()})


def _has_rows_of(state: Any, weight: Tensor) -> bool:
    return isinstance(state, Tensor) and state.ndim == weight.ndim and len(state) == len(weight)


def _gathered(values: Tensor, sizes: list[int] | None = None) -> Tensor:
    """The rows of every process, of which each has its number in `sizes`."""
    sizes = sizes or [len(values)] * rank_and_world()[1]
    mine = torch.cat([values, values.new_zeros(max(sizes) - len(values), *values.shape[1:])])
    shares = [torch.empty_like(mine) for _ in sizes]
    distributed.all_gather(shares, mine)
    return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])
