"""Compilation, accelerators and imports."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from hierloss import CascadeDecoder, CascadeHead, CascadeHingeLoss
from hierloss.functional import cascade_hinge_loss
from tests.reference import random_tree

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Model(torch.nn.Module):
    def __init__(self, tree, kind):
        super().__init__()
        self.head = CascadeHead(6, tree, kind=kind)
        self.criterion, self.decoder = CascadeHingeLoss(tree), CascadeDecoder(tree)
        torch.nn.init.normal_(self.head.weight)

    def forward(self, features, target):
        scores = self.head(features)
        per_level = cascade_hinge_loss(self.head.tree.split_levels(scores), target, self.head.tree)
        return self.criterion(scores, target) + per_level, self.decoder(scores)


def step(model, features, target):
    loss, answers = model(features, target)
    return loss, answers, torch.autograd.grad(loss, list(model.parameters()))


@pytest.fixture(params=["independent", "coupled"])
def problem(request):
    ref = random_tree(5, internal_labels=True)
    target = ref.targets(8)
    target[0] = -100
    return Model(ref.tree, request.param), torch.randn(8, 6), target


def test_compiles_as_one_graph(problem):
    model, *batch = problem
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(step(compiled, *batch), step(model, *batch))


def test_the_compiled_loss_is_right_and_still_checks_its_target():
    ref = random_tree(5)
    criterion, target = CascadeHingeLoss(ref.tree), ref.targets(4)
    scores = torch.randn(4, ref.tree.num_scores, requires_grad=True)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert_close(compiled(scores, target), criterion(scores, target))
    with pytest.raises(RuntimeError, match="encode"):
        compiled(scores, 0 * target)


def test_no_value_is_read_back_from_an_accelerator(problem):
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    loss, answers, _ = step(*(part.to("meta") for part in problem))
    assert (loss.device.type, answers.shape) == ("meta", (8,))


@cuda
def test_cuda_equals_the_cpu_and_never_waits(problem):
    moved = [copy.deepcopy(part).cuda() for part in problem]
    step(*moved)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(*moved)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, step(*problem), check_device=False, atol=1e-4, rtol=1e-4)


@cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cuda_compiled_under_autocast(problem, dtype):
    model, *batch = (copy.deepcopy(part).cuda() for part in problem)
    with torch.autocast("cuda", dtype):
        loss = step(torch.compile(model, fullgraph=True), *batch)[0]
    assert_close(loss.cpu(), step(*problem)[0], rtol=0.05, atol=0)


def test_imports_are_lazy():
    script = """
import sys, hierloss
assert "torch" not in sys.modules
hierloss.CascadeHingeLoss, hierloss.CascadeHead, hierloss.CascadeDecoder, hierloss.functional
print(*{"pandas", "lightning", "torchmetrics", "transformers", "scipy", "hydra"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
