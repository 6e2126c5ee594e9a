"""A second device that computes on the CPU, but is as strict as CUDA and MPS together.

It refuses to mix its tensors with the CPU's, to give them to NumPy, and to hold float64. Importing this
module registers the device for the whole process.
"""

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
TRANSFERS = {aten._to_copy, aten.copy_, aten._copy_from}
INDEXING = {
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
}  # the indices may be on the CPU


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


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
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"Away({self.held})"


def run(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    checked = [args[0], *args[2:3]] if operator.overloadpacket in INDEXING else tensors
    if operator.overloadpacket not in TRANSFERS and (
        any(not isinstance(tensor, Away) and tensor.ndim for tensor in checked)
        or (operator._schema.is_mutable and tensors[0].is_cpu and "out" not in kwargs)
    ):
        raise RuntimeError(f"{operator} got tensors on two devices: {[str(t.device) for t in tensors]}")
    if operator is aten._assert_async.msg and len(args[1].encode()) >= 250:  # CUDA's limit is 255
        raise RuntimeError("Message length must be smaller than 250")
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
    "_copy_from", lambda source, to, non_blocking=False: run(aten.copy_.default, to, source), "PrivateUse1"
)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    return {"accelerator": Accelerator(), "strategy": SingleDeviceStrategy(DEVICE)}
