"""The base of every module that is built on a tree or a graph."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import Tables
from hierloss._core.tensors import to_device


class Constant:
    """A tensor that follows from a module's arguments, such as a table of indices.

    It is no buffer, because people cast, average and empty a model's buffers. It stays on the CPU, and is
    copied once to each other device.
    """

    def __init__(self, values: Tensor) -> None:
        with torch.inference_mode(False):
            self.cpu, self._copies = values.detach().to("cpu", copy=True), dict[torch.device, Tensor]()

    def on(self, device: torch.device) -> Tensor:
        if device.type == "cpu":
            return self.cpu
        if device not in self._copies:
            if torch.compiler.is_compiling():
                return self.cpu.to(device)
            with torch.inference_mode(False):
                self._copies[device] = to_device(self.cpu, device)
        return self._copies[device]

    def __getstate__(self) -> dict[str, Any]:
        return {"cpu": self.cpu, "_copies": {}}


class LabelModule(nn.Module):
    """A module on some labels, a tree or a graph, whose `Constant`s move with it.

    With `fingerprint`, its state names the labels and does not load into a module built on others.
    """

    def __init__(self, labels: Any, *, fingerprint: bool) -> None:
        super().__init__()
        self._built_on, self._starting_values, self._unchecked = labels, dict[str, Constant](), False
        if fingerprint:
            # Floats, since an average of equal integers can be rounded down.
            self._add_buffer("fingerprint", torch.tensor(list(labels.fingerprint), device="cpu").float())
            self.register_load_state_dict_pre_hook(_refuse_another_tree)
            self._unchecked = torch.get_default_device().type == "meta"

    def reset_parameters(self) -> None:
        """Start afresh, as after building the module on the meta device and calling `to_empty`."""
        with torch.no_grad():
            for name, values in self._starting_values.items():
                self.get_buffer(name).copy_(values.cpu)
        for child in self.children():
            getattr(child, "reset_parameters", lambda: None)()

    def _add_buffer(self, name: str, values: Tensor) -> None:
        """Register state that `reset_parameters` sets back to `values`, which are on the CPU."""
        self._starting_values[name] = Constant(values)
        self.register_buffer(name, values.to(torch.get_default_device(), copy=True))

    def _check_filled(self) -> None:
        """Loaders that build on the meta device, such as `from_pretrained`, run no hook of ours."""
        if not self._unchecked or torch.compiler.is_compiling():
            return
        if (fingerprint := self.get_buffer("fingerprint")).is_meta:
            return
        if not _names(fingerprint, self._built_on):
            raise RuntimeError(
                f"this {type(self).__name__} holds no weights, or those of another tree than "
                f"{self._built_on!r}. Load a state that was saved on this tree or, for a new head, "
                "call its reset_parameters()"
            )
        self._unchecked = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move takes the constants along, so that a compiled graph need not copy them in each step."""
        device = fn(torch.empty(0, dtype=torch.long, device="cpu")).device
        if isinstance(self._built_on, Hierarchy):
            tables_of(self._built_on, device)
        for constant in vars(self).values():
            if isinstance(constant, Constant):
                constant.on(device)
        return super()._apply(fn, recurse)


class TreeModule(LabelModule):
    """A module with a tree, whose tables it finds on any device."""

    def __init__(self, tree: Hierarchy, *, fingerprint: bool = False) -> None:
        check_tree(tree)
        super().__init__(tree, fingerprint=fingerprint)
        self.tree = tree

    def _tables(self, device: torch.device) -> Tables:
        self._check_filled()
        return tables_of(self.tree, device)


def check_tree(tree: object) -> None:
    if not isinstance(tree, Hierarchy):
        raise TypeError(f"expected a Hierarchy, got a {type(tree).__name__}")


def _names(fingerprint: Tensor, labels: Any) -> bool:
    return fingerprint.float().round().tolist() == list(labels.fingerprint)


def _refuse_another_tree(module: LabelModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    saved = state.get(prefix + "fingerprint")
    if saved is None or saved.is_meta:
        return
    if not _names(saved, labels := module._built_on):  # noqa: SLF001
        raise RuntimeError(
            f"this state was saved from a {type(module).__name__} on another tree (its fingerprint differs "
            f"from that of {labels!r}); build the module on the tree that it was trained with"
        )
    state[prefix + "fingerprint"] = saved.float()  # `assign=True` would keep any other type
