"""The one full matrix product: the search for columns in which some row's score is above −1."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from hierloss._core.fused.linear import Linear

Impl = Literal["auto", "blocked", "triton"]
# From a column to skip and a mask of columns wanted anyway, blocks of ascending columns
# and their scores `[columns, rows]`. A column that is left out holds only scores of −1 or less.
Search = Callable[[Linear, int | None, Tensor], Iterator[tuple[Tensor, Tensor]]]


def choose_search(impl: Impl, features: Tensor) -> Search:
    """The search that `impl` names for these features."""
    if impl not in get_args(Impl):
        raise ValueError(f"impl must be one of {get_args(Impl)}, got {impl!r}")
    if impl == "auto":
        suits = features.is_cuda and features.dtype != torch.float64
        suits = suits and torch.cuda.get_device_capability(features.device) >= (8, 0)
        impl = "triton" if suits and _triton_starts() else "blocked"
    if impl == "blocked":
        return _blocked_search
    if find_spec("triton") is None:
        raise ValueError("impl='triton' needs Triton: pip install triton, or use impl='auto'")
    from hierloss._core.fused.kernel import check_supported

    check_supported(features)
    return _triton_search


@cache
def _triton_starts() -> bool:
    """Triton builds its driver on first use, for which it needs a C compiler and Python's headers."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # each thing that can be missing has an error of its own
        return False
    return True


def _blocked_search(linear: Linear, skipped: int | None, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    spans, width = linear.spans(0, len(linear.weight)), linear.block_width
    buffer = linear.features.new_empty(min(width, len(linear.weight)), len(linear.features))
    columns, scores = [], []
    for span in spans:
        features, weight, bias = linear.select(span)
        products = buffer[: len(weight)]
        if features.dtype.itemsize < 4:  # in half precision, adding the bias later would round twice
            torch.addmm(bias[:, None], weight, features.T, out=products)
            bias = torch.zeros_like(bias)
        else:
            torch.mm(weight, features.T, out=products)
        is_active = ~(products.amax(1) + bias <= -1) | wanted[span]
        if skipped is not None and span.start <= skipped < span.stop:
            is_active[skipped - span.start].zero_()
        found = is_active.nonzero()[:, 0]
        columns.append(found + span.start)
        scores.append(products.index_select(0, found).add_(bias[found, None]))
        held = sum(map(len, columns))
        if held > width // 4 or (held and span == spans[-1]):  # the caller's work has a cost per block
            block = torch.cat(columns), torch.cat(scores)
            columns, scores = [], []
            yield block


def _triton_search(linear: Linear, skipped: int | None, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    from hierloss._core.fused.kernel import active_columns

    found = active_columns(*linear).logical_or_(wanted)
    if skipped is not None:
        found[skipped].zero_()
    for columns in found.nonzero()[:, 0].split(linear.block_width):
        yield columns, linear.select(columns).by_column()
