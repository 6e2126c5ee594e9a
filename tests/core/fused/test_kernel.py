"""The Triton kernel: interpreted and compiled everywhere, and run where there is a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from hierloss import CascadeDecoder
from hierloss._core import fused
from hierloss.functional import blocked_proposals
from tests.core.fused.problems import OFFSETS, assert_as_accurate, problem, wide_tree

POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


def test_in_the_interpreter():
    pytest.importorskip("triton")
    command, env = (
        [sys.executable, "-m", "tests.core.fused.interpreted"],
        os.environ | {"TRITON_INTERPRET": "1"},
    )
    subprocess.run(command, env=env, cwd=Path(__file__).parents[3], check=True)


def compiled(capability, tiling, dtype, weight_dtype, depth):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from hierloss._core import kernel

    config = kernel.TILINGS[tiling]
    operands = torch.empty(1, depth, dtype=dtype), torch.empty(1, depth, dtype=weight_dtype)
    constants = kernel.constants(*operands) | config.kwargs
    types = [POINTERS[dtype], POINTERS[weight_dtype], POINTERS[weight_dtype], "*u8", "i32", "i32", "i32"]
    signature = dict(zip(kernel.mark_active.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(pointer,): [["tt.divisibility", 16]] for pointer in range(4)}
    source = triton.compiler.ASTSource(kernel.mark_active.fn, signature, constants, aligned)
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
@pytest.mark.parametrize(
    ("tiling", "dtype", "weight_dtype", "depth"),
    [
        (0, torch.bfloat16, torch.bfloat16, 384),
        (1, torch.bfloat16, torch.bfloat16, 384),
        (2, torch.float16, torch.float32, 384),
        (3, torch.float32, torch.float32, 80),
    ],
)
def test_compiles_to_pipelined_tensor_core_code(capability, instruction, tiling, dtype, weight_dtype, depth):
    binary = compiled(capability, tiling, dtype, weight_dtype, depth)
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= SHARED_MEMORY[capability]
    assert "cp.async" in binary.asm["ptx"]
    assert (instruction in binary.asm["ptx"]) == (dtype != torch.float32)  # TF32 only on request


def test_triton_is_optional_and_imported_only_when_used(monkeypatch):
    script = "import sys, hierloss.functional; assert not {'triton', 'torch._dynamo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setattr(fused, "find_spec", lambda name: None)
    monkeypatch.setattr(fused, "_triton_starts", lambda: False)
    case = problem(wide_tree()).to("cuda" if torch.cuda.is_available() else "cpu")
    assert_close(case.fused(), case.plain())
    with pytest.raises(ValueError, match="pip install triton"):
        case.fused(impl="triton")


@pytest.mark.parametrize("has_compiler", [True, False])
def test_auto_takes_triton_only_if_its_driver_can_be_built(monkeypatch, has_compiler):
    def build_driver(config):
        if not has_compiler:
            raise RuntimeError("Failed to find C compiler")
        return mock.Mock()

    monkeypatch.setattr(type(pytest.importorskip("triton.runtime").driver), "active", property(build_driver))
    monkeypatch.setattr(fused, "_triton_starts", fused._triton_starts.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    chosen = fused.choose_search("auto", mock.Mock(is_cuda=True, dtype=torch.float32))
    assert chosen is (fused._triton_search if has_compiler else fused._blocked_search)


@pytest.mark.cuda
@pytest.mark.parametrize("impl", ["triton", "blocked"])
@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 300])
def test_cuda_equals_the_plain_loss(impl, offset, sparse_grad, rows):
    case = problem(wide_tree(12, sparse_grad), (rows,), offset=offset).to("cuda")
    assert_close(
        case.fused(impl=impl, sparse_grad=sparse_grad, reduction="none"), case.plain(reduction="none")
    )
    case.weight[200, 0] = torch.nan
    assert case.fused(impl=impl)[0].isnan() == (rows > 0)


@pytest.mark.cuda
@pytest.mark.parametrize("offset", [8, -80])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_cuda_in_half_precision(offset, dtype, autocast):
    case = problem(wide_tree(12), (300,), offset=offset, depth=384).to("cuda")
    exact = case.to(torch.float64).plain()
    case = case if autocast else case.to(dtype)
    with torch.autocast("cuda", dtype, enabled=autocast):
        assert_as_accurate(case.fused(impl="triton", sparse_grad=True), case.plain(), exact)


@pytest.mark.cuda
def test_cuda_proposals():
    *head, _, tree = problem(wide_tree(12, True)).to("cuda")
    assert_close(blocked_proposals(*head, tree), CascadeDecoder(tree)._propose(F.linear(*head)))
