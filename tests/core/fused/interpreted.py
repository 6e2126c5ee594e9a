"""Checks of the kernel in Triton's interpreter, which must be switched on before Triton is imported.

`test_kernel.py` runs this in a process of its own. The interpreter's bfloat16 products are wrong, so that
type is only compiled there. It takes a Python call for each score, so the tiles here are small.
"""

import torch
import triton
from torch.nn import functional as F
from torch.testing import assert_close

from hierloss._core import fused, kernel
from tests.core.fused.problems import OFFSETS, problem, wide_tree


def finds_exactly_the_active_columns(rows, depth, dtype, weight_dtype):
    features, weight, bias = problem(wide_tree(3), (rows,), depth=depth)[:3]
    bias -= F.linear(features, weight, bias).amax(0) + 1 + (torch.arange(len(bias)) % 3 - 1) / 4
    weight[9, -1] = bias[12] = torch.nan
    expected = ~(F.linear(features, weight, bias) <= -1).all(0)
    assert 0.3 < expected.float().mean() < 0.4
    found = kernel.active_columns(features.to(dtype), weight.to(weight_dtype), bias.to(weight_dtype))
    assert torch.equal(found, expected)


def one_nan_row_marks_every_column():
    head = problem(wide_tree(3), (20,), offset=-40)[:3]
    head[0][17, 1] = torch.nan
    assert kernel.active_columns(*head).all()


def equals_the_plain_loss(offset, internal_labels):
    case = problem(wide_tree(3, internal_labels), (39,), offset=offset)
    found = case.fused(impl="triton", reduction="none", sparse_grad=internal_labels)
    assert_close(found, case.plain(reduction="none"))
    with torch.autocast("cpu", torch.float16):
        assert_close(case.fused(impl="triton")[0], case.plain()[0])


if __name__ == "__main__":
    fused._CPU_BLOCK = 500
    # To choose among several tilings, Triton would need a GPU.
    kernel.mark_active.configs = [triton.Config({"TILE_COLUMNS": 16, "TILE_ROWS": 32})]
    finds_exactly_the_active_columns(70, 40, torch.float32, torch.float32)
    finds_exactly_the_active_columns(1, 128, torch.float16, torch.float16)
    finds_exactly_the_active_columns(32, 5, torch.float16, torch.float32)
    one_nan_row_marks_every_column()
    for number, offset in enumerate(OFFSETS):
        equals_the_plain_loss(offset, internal_labels=number % 2 == 0)
    empty = problem(wide_tree(3), (0,))
    assert_close(empty.fused(impl="triton"), empty.plain())
