"""The Triton kernel: a matrix product that keeps one bit per column, whether any score is above −1.

At a few hundred features a tile's product is so short that every further operation on the tile shows.
So the kernel takes a maximum and no more; the few columns that it finds are computed again afterwards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton times these once for each shape, and skips any that needs more shared memory than the GPU has.
TILINGS = [
    triton.Config({"TILE_COLUMNS": 128, "TILE_ROWS": 128}, num_warps=4, num_stages=3),
    triton.Config({"TILE_COLUMNS": 128, "TILE_ROWS": 256}, num_warps=8, num_stages=3),
    triton.Config({"TILE_COLUMNS": 256, "TILE_ROWS": 128}, num_warps=8, num_stages=3),
    triton.Config({"TILE_COLUMNS": 128, "TILE_ROWS": 64}, num_warps=4, num_stages=3),
]


@triton.jit
def _max_or_nan(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.autotune(TILINGS, key=["row_bits", "num_columns", "DEPTH", "PRECISION"])
@triton.jit(do_not_specialize=["num_rows", "row_bits", "num_columns"])
def mark_active(  # type: ignore[no-untyped-def]
    features,
    weight,
    bias,
    active,
    num_rows,
    row_bits,  # only for the tuner: batches of about one size share a tiling
    num_columns,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    # Neighbouring programs share their columns, so that a weight comes from memory once and then from L2.
    row_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
    tile = tl.program_id(0).to(tl.int64)
    # A tile that overhangs repeats the last row or column, which changes no maximum and needs no mask.
    columns = tl.minimum(tile // row_tiles * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), num_columns - 1)
    rows = tl.minimum(tile % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS), num_rows - 1)
    k = tl.arange(0, TILE_DEPTH)
    w_at, x_at = weight + columns[:, None] * DEPTH + k[None, :], features + rows[None, :] * DEPTH + k[:, None]
    dtype = features.dtype.element_ty
    products = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH == 0:
            w, x = tl.load(w_at + start), tl.load(x_at + start)
        else:
            w = tl.load(w_at + start, k[None, :] < DEPTH - start, 0.0)
            x = tl.load(x_at + start, k[:, None] < DEPTH - start, 0.0)
        products = tl.dot(w.to(dtype), x, products, input_precision=PRECISION)
    best = tl.reduce(products, 1, _max_or_nan) + tl.load(bias + columns).to(dtype).to(tl.float32)
    tl.store(active + columns, 1, mask=~(best <= -1))


def constants(features: Tensor, weight: Tensor) -> dict[str, int | str]:
    """The kernel's compile-time arguments. It uses TF32 where PyTorch's own products do."""
    return {
        "DEPTH": weight.shape[1],
        "PRECISION": "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        "TILE_DEPTH": 128 // max(features.itemsize, weight.itemsize),  # one cache line
    }


def check_supported(features: Tensor) -> None:
    """Refuse features that the kernel cannot take."""
    if features.dtype == torch.float64 or not (features.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(
            f"impl='triton' needs CUDA tensors of float32 or half precision, got {features.dtype} on "
            f"{features.device}; use impl='auto'"
        )


@torch.library.custom_op("hierloss::active_columns", mutates_args=())
def active_columns(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Whether each column of `F.linear(features, weight, bias)` has a score above −1, or a NaN."""
    active = torch.zeros(len(weight), dtype=torch.uint8, device=weight.device)
    rows, columns = len(features), len(weight)

    def grid(tiling: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(columns, tiling["TILE_COLUMNS"]) * triton.cdiv(rows, tiling["TILE_ROWS"]),)

    operands = features.contiguous(), weight.contiguous(), bias.contiguous()
    with torch.cuda.device_of(weight):
        mark_active[grid](*operands, active, rows, rows.bit_length(), columns, **constants(features, weight))
    return active.view(torch.bool)


@active_columns.register_fake
def _(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return weight.new_empty(len(weight), dtype=torch.bool)
