"""Every public module survives what people do to models."""

import copy
import pickle
import shutil
from datetime import timedelta

import pytest
import torch
import transformers as hf
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.testing import assert_close

import hierloss
from tests.devices.modules import CASES, FEATURES, TARGET, TREE, outcome

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(params=CASES)
def build(request):
    return CASES[request.param]


@pytest.fixture
def model(build):
    return build().trained()


def test_every_public_module_is_under_contract():
    public = [getattr(package, name) for package in (hierloss, hierloss.methods) for name in package.__all__]
    modules = {cls for cls in public if isinstance(cls, type) and issubclass(cls, nn.Module)}
    tested = {type(part) for build in CASES.values() for part in build().modules()}
    assert modules - tested == {hierloss.methods.Method}


def test_deepcopy_and_pickle(model):
    expected = outcome(model)
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(outcome(again), expected)


def test_built_while_the_default_dtype_is_half(build, model):
    """As `from_pretrained` builds a model whose weights are saved in bfloat16."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        built = build()
    finally:
        torch.set_default_dtype(torch.float32)
    built.float().load_state_dict(model.state_dict())
    assert_close(outcome(built), outcome(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_and_back(build, model, dtype):
    rounded = build()
    state = model.state_dict()
    rounded.load_state_dict({k: v.to(dtype) if v.is_floating_point() else v for k, v in state.items()})
    loss = outcome(model.to(dtype))[0]
    assert_close(outcome(model.float()), outcome(rounded))
    assert_close(loss.float(), outcome(rounded)[0], atol=0.05, rtol=0.05)


@pytest.mark.parametrize("assign", [False, True])
def test_built_on_the_meta_device(build, model, assign):
    with torch.device("meta"):
        empty = build()
    if not assign:
        for tensor in (*empty.to_empty(device="cpu").parameters(), *empty.buffers()):
            tensor.data.fill_(7)
    empty.load_state_dict(model.state_dict(), assign=assign)
    assert_close(outcome(empty), outcome(model))


def test_a_head_that_was_never_filled_in_says_so():
    with torch.device("meta"):
        head = hierloss.Cascade(8, TREE)
    for buffer in head.to_empty(device="cpu").buffers():
        buffer.zero_()
    with pytest.raises(RuntimeError, match="reset_parameters"):
        head.loss(FEATURES, TARGET)
    head.reset_parameters()
    assert_close(
        head.loss(FEATURES, TARGET), hierloss.Cascade(8, TREE).loss(FEATURES, TARGET), atol=0.2, rtol=0
    )


@pytest.mark.parametrize("name", ["coupled head", "cascade with options", "sets in a graph"])
def test_inside_a_pretrained_model(name, tmp_path):
    class Theirs(hf.PreTrainedModel):
        config_class = hf.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.inner = CASES[name]()
            self.post_init()

    model = Theirs(hf.PreTrainedConfig())
    model.inner.trained()
    model.save_pretrained(tmp_path)
    assert_close(outcome(Theirs.from_pretrained(tmp_path).inner), outcome(model.inner))


@pytest.mark.parametrize(
    "rule", [{}, {"avg_fn": get_ema_avg_fn(0.9)}, {"multi_avg_fn": get_ema_multi_avg_fn()}]
)
def test_weight_averaging(build, model, rule):
    expected, average = outcome(model), AveragedModel(model, use_buffers=True, **rule)
    for _ in range(5):
        average.update_parameters(model)
    again = build()
    again.load_state_dict(average.module.state_dict())
    for each in (average.module, again, model):
        assert_close(outcome(each), expected, **CLOSE)


def test_compile_as_one_graph_and_export(model, request):
    backend = (
        "inductor" if request.node.name.endswith("[cascade]") and shutil.which("g++") else "eager"
    )  # which is quick
    torch.compiler.reset()
    expected = outcome(model)
    assert_close(outcome(model, torch.compile(model, fullgraph=True, backend=backend)), expected, **CLOSE)
    program = torch.export.export(model, (FEATURES, TARGET))
    assert_close(program.module()(FEATURES, TARGET), expected[:2], **CLOSE)
    assert_close(outcome(model), expected)


def test_torch_func(model):
    weights = dict(model.named_parameters())

    def loss(weights, features, target):
        return torch.func.functional_call(model, weights, (features, target))[0]

    assert_close(tuple(torch.func.grad(loss)(weights, FEATURES, TARGET).values()), outcome(model)[2], **CLOSE)
    rows = FEATURES[:3, None], TARGET[:3, None]
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *rows)
    alone = torch.autograd.grad(loss(weights, rows[0][2], rows[1][2]), list(weights.values()))
    assert_close(tuple(grad[2] for grad in each.values()), alone, **CLOSE)

    def penalty(features):
        return torch.func.grad(loss, 1)(weights, features, TARGET).square().sum()

    features = FEATURES.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss(weights, features, TARGET), features, create_graph=True)
    if slope.requires_grad:  # which that of a constant does not
        second = torch.autograd.grad(slope.square().sum(), features, materialize_grads=True)[0]
        assert_close(second, torch.func.grad(penalty)(FEATURES), **CLOSE)


def _in_two_processes(rank, file):
    distributed.init_process_group("gloo", f"file://{file}", timedelta(seconds=60), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for name, build in CASES.items():
        torch.manual_seed(0)
        model = build().trained()
        halves = list(zip(FEATURES.chunk(2), TARGET.chunk(2), strict=True))
        expected = torch.autograd.grad(sum(model(*half)[0] for half in halves) / 2, list(model.parameters()))
        sharded = copy.deepcopy(model)
        if "cascade" in name:  # as a unit of its own, which is entered through `loss`
            register_fsdp_forward_method(fully_shard(sharded.method, mesh=mesh), "loss")
        for wrapped in (nn.parallel.DistributedDataParallel(model), fully_shard(sharded, mesh=mesh)):
            for _ in range(2):
                wrapped.zero_grad()
                wrapped(*halves[rank])[0].backward()
            grads = [weight.grad for weight in wrapped.parameters()]
            whole = tuple(grad.full_tensor() if wrapped is sharded else grad for grad in grads)
            assert_close(whole, expected, msg=lambda text, name=name: f"{name}: {text}", **CLOSE)
    distributed.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path, loopback):
    torch.multiprocessing.spawn(_in_two_processes, (tmp_path / "store",), 2)
