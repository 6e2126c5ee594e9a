"""A second device that computes on the CPU, but is as strict as CUDA and MPS together.

It refuses to mix its tensors with the CPU's, to give them to NumPy, to hold float64, to multiply matrices of
integers and to assert with a long message. It has CUDA's autocast, and `watched` tells what would make a host
wait for CUDA. Importing this module registers the device for the whole process.
"""

import re
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
TRANSFERS = {aten._to_copy, aten.copy_, aten._copy_from}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # indices may be on the CPU
PRODUCTS = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.mv,
    aten.addmv,
    aten.addmv_,
    aten.dot,
}  # cuBLAS has no integers
# These read a value on the host, or need one for the shape of their result.
READING = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten.repeat_interleave, aten.isin),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive),
}


@dataclass
class Log:
    """What the device was asked to do."""

    operations: list = field(default_factory=list)  # but for views, which launch nothing
    waits: list = field(default_factory=list)  # each with the line of Python that caused it
    bytes_read: int = 0


_logs = []


@contextmanager
def watched():
    _logs.append(log := Log())
    try:
        yield log
    finally:
        _logs.pop()


def _note_wait(cause, bytes_read=0):
    for log in _logs:
        frames = (
            x
            for x in reversed(traceback.extract_stack())
            if not re.search(r"/torch/|/simulated\.py", x.filename)
        )
        log.waits.append(f"{cause} at {(frame := next(frames)).filename}:{frame.lineno}")
        log.bytes_read += bytes_read


class Backend(_DummyBackendModule):
    has_bfloat16 = True

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def is_bf16_supported(self, including_emulation=True):
        return self.has_bfloat16

    def get_device_name(self, device=None):
        return "Simulated"


_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("the simulated device has no float64")
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
            )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})

    def tolist(self):
        _note_wait("tolist", self.nbytes)
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"Away({self.held})"


def check(operator, args, kwargs, tensors):
    """Refuse what CUDA or MPS would."""
    checked = [args[0], *args[2:3]] if operator.overloadpacket in INDEXING else tensors
    if operator.overloadpacket not in TRANSFERS and (
        any(not isinstance(tensor, Away) and tensor.ndim for tensor in checked)
        or (operator._schema.is_mutable and tensors[0].is_cpu and "out" not in kwargs)
    ):
        raise RuntimeError(f"{operator} got tensors on two devices: {[str(t.device) for t in tensors]}")
    if operator is aten._assert_async.msg and len(args[1].encode()) >= 250:  # CUDA's limit is 255
        raise RuntimeError("Message length must be smaller than 250")
    if operator.overloadpacket in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{operator} is not implemented for {tensors[0].dtype}")


def note(operator, args, kwargs, tensors):
    """A copy to the device waits too, unless it is `non_blocking`."""
    for log in _logs if not operator.is_view else ():
        log.operations.append(operator)
    packet = operator.overloadpacket
    if packet is aten._to_copy and (kwargs.get("device") or DEVICE).type == "cpu":
        _note_wait("a copy to the CPU", args[0].nbytes)
    elif packet is aten.copy_ and args[0].is_cpu:
        _note_wait("a copy to the CPU", args[1].nbytes)
    elif packet is aten.copy_ and args[1].is_cpu and args[1].ndim and not any(args[2:]):
        _note_wait("a blocking copy to the device")
    elif packet in INDEXING and any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1]):
        _note_wait("a mask or the CPU's indices")
    elif packet in READING:
        _note_wait(packet)


def run(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    check(operator, args, kwargs, tensors)
    note(operator, args, kwargs, tensors)
    stays = (kwargs.get("device") or DEVICE).type == "sim"
    given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map_only(Away, lambda tensor: tensor.held, (args, kwargs))
    result = operator(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def wrap(values):
        if operator._schema.is_mutable and (tensor := given.get(id(values))) is not None:
            return tensor if tensor.shape == values.shape else Away(values)
        return Away(values) if stays else values

    return tree_map_only(torch.Tensor, wrap, result)


_library = torch.library.Library("aten", "IMPL")
for _operator in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
):
    _library.impl(
        _operator, lambda *args, _operator=_operator, **kwargs: run(_operator, *args, **kwargs), "PrivateUse1"
    )
_library.impl(
    "_copy_from",
    lambda source, to, non_blocking=False: run(aten.copy_.default, to, source, non_blocking),
    "PrivateUse1",
)


def _cuda_autocast(policy):
    """The operators under one of CUDA's policies, from the installed torch's own header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    listed = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
    return [
        getattr(getattr(aten, name), overload or "default")
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed)
    ]


def _autocasting(operator, choose_dtype):
    def call(*args, **kwargs):
        floats = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Away) and x.is_floating_point()]
        dtype = floats and choose_dtype(floats)
        with torch.autocast("sim", enabled=False):
            if floats:
                args, kwargs = tree_map_only(
                    Away, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
                )
            return operator(*args, **kwargs)

    return call


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _policy, _choose in {
    "LOWER_PRECISION_FP": lambda floats: torch.get_autocast_dtype("sim"),
    "FP32": lambda floats: torch.float32,
    "FP32_SET_OPT_DTYPE": lambda floats: torch.float32,
    "PROMOTE": lambda floats: max((x.dtype for x in floats), key=lambda dtype: dtype.itemsize),
}.items():
    for _operator in _cuda_autocast(_policy):
        _library.impl(_operator, _autocasting(_operator, _choose), "AutocastPrivateUse1")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options(precision=None):
    """Lightning's own choice of a plugin for mixed precision knows only the CPU and CUDA."""
    options = {"accelerator": Accelerator(), "strategy": SingleDeviceStrategy(DEVICE)}
    if precision:
        scaler = torch.amp.GradScaler("sim") if precision == "16-mixed" else None
        options["plugins"] = [MixedPrecision(precision, "sim", scaler)]
    return options
