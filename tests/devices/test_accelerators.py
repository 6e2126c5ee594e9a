"""Compilation, accelerators and imports."""

import copy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

from benchmarks.speed import operations
from hierloss import Cascade, CascadeDecoder, CascadeHead, CascadeHingeLoss, Classifier, Hierarchy, fit
from hierloss.encoders import TextEncoder, _encoder
from hierloss.functional import cascade_hinge_loss
from hierloss.training import TextDataModule
from hierloss.training._features import FeatureStore
from tests.devices.modules import CASES, outcome
from tests.reference import random_tree
from tests.toy import toy_features, toy_rows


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


@pytest.mark.cuda
def test_cuda_equals_the_cpu_and_never_waits(problem):
    moved = [copy.deepcopy(part).cuda() for part in problem]
    step(*moved)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(*moved)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, step(*problem), check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cuda_compiled_under_autocast(problem, dtype):
    model, *batch = (copy.deepcopy(part).cuda() for part in problem)
    with torch.autocast("cuda", dtype):
        loss = step(torch.compile(model, fullgraph=True), *batch)[0]
    assert_close(loss.cpu(), step(*problem)[0], rtol=0.05, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_every_module_gives_on_cuda_what_it_gives_on_the_cpu(name):
    model = CASES[name]().trained()
    assert_close(
        outcome(copy.deepcopy(model).cuda()), outcome(model), check_device=False, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_fine_tuning_in_mixed_precision(tiny_encoder, tmp_path, device, precision):
    test, trainer = toy_rows(200, 1), {"accelerator": device, "precision": precision}
    options = {"max_epochs": 2, "batch_size": 32, "trainer_options": trainer, "verbose": False}
    model = fit(toy_rows(400), test=test, encoder=TextEncoder(tiny_encoder), **options)
    model.save(tmp_path / "model")
    for place in {"cpu", device}:
        distance = Classifier.load(tmp_path / "model", device=place).evaluate(test)["tree_distance"]
        assert distance == pytest.approx(model.metrics["test/tree_distance"], abs=0.05)
        assert distance < 0.9


def tree_of_height(height):
    return Hierarchy.from_classes([("a",) * level + (name,) for level in range(height) for name in "bc"])


def test_a_step_takes_few_operations_however_high_the_tree():
    low, high = (operations.in_a_step(Cascade(8, tree_of_height(height))) for height in (5, 17))
    assert low == high <= 125


def test_nor_do_its_answers_take_more_in_a_higher_tree():
    counts = []
    for height in (5, 17):
        head, features = Cascade(8, tree_of_height(height)).to("meta"), torch.empty(4, 8, device="meta")
        with operations.Counter() as counter:
            head.outputs(features)
        counts.append(counter.count)
    assert counts[0] == counts[1]


def test_a_run_names_its_device_and_a_gpu_that_torch_cannot_use(capsys, monkeypatch):
    def lines(**options):
        fit(
            toy_features(60),
            encoder="linear",
            max_epochs=1,
            trainer_options={"accelerator": "cpu", **options},
        )
        return capsys.readouterr().out

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "Device: CPU. Precision: mixed bfloat16.\nTraining." in lines(precision="bf16-mixed")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert "Device: CPU. Precision: float32.\nThis machine has NVIDIA's driver, but torch" in lines()


def test_on_a_simulated_device():
    tests = Path(__file__).with_name("on_simulated.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests], check=True)


def test_imports_are_lazy():
    script = """
import sys, hierloss
assert "torch" not in sys.modules
hierloss.CascadeHingeLoss, hierloss.Cascade, hierloss.CascadeDecoder, hierloss.functional
print(*{"pandas", "lightning", "torchmetrics", "transformers", "scipy", "hydra"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_half_precision_is_for_embedding_on_cuda_and_has_its_own_cache(tiny_encoder, monkeypatch):
    encoder, texts = TextEncoder(tiny_encoder, freeze=True), ["owl night", "dog"]
    data, exact = FeatureStore(TextDataModule(toy_rows(100)).corpus, cache_gb=1), encoder.embed(texts)
    assert encoder.embedding_dtype == torch.float32
    cache = data._cache(encoder)
    with monkeypatch.context() as patch:
        patch.setattr(_encoder, "device_of", lambda module: torch.device("cuda"))
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        assert encoder.embedding_dtype == torch.bfloat16
        assert data._cache(encoder)._model != cache._model
        encoder.mixed_precision = False
        assert data._cache(encoder) is cache
    monkeypatch.setattr(TextEncoder, "embedding_dtype", torch.float16)
    assert 0 < (encoder.embed(texts) - exact).abs().max() < 0.05
    encoder.model.encoder.layer[0].intermediate.dense.weight *= 1e8  # which float16 cannot hold
    assert encoder.embed(texts).isfinite().all()


def test_a_run_keeps_the_fast_kernels(tiny_encoder):
    seen = []

    def look(trainer, module):
        seen.extend([trainer.optimizers[0].defaults["fused"], torch.are_deterministic_algorithms_enabled()])

    options = {"gradient_clip_val": 1.0, "callbacks": [LambdaCallback(on_train_start=look)]}
    fit(
        toy_rows(100), encoder=TextEncoder(tiny_encoder), max_epochs=1, trainer_options=options, verbose=False
    )
    assert seen == [None, False]
