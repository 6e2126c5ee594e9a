"""The base of every module that is built on a tree."""

from typing import Any

import torch
from torch import Tensor, nn

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import Tables


class TreeModule(nn.Module):
    """A module with a tree's tables as non-persistent buffers.

    With `fingerprint`, its state names the tree and does not load into a module built on another.
    """

    def __init__(self, tree: Hierarchy, *, fingerprint: bool = False) -> None:
        super().__init__()
        check_tree(tree)
        self.tree = tree
        for name, table in tables_of(tree)._asdict().items():
            self.register_buffer(f"_{name}", table, persistent=False)
        if fingerprint:
            self.register_buffer("fingerprint", torch.tensor(list(tree.fingerprint), dtype=torch.uint8))
            self.register_load_state_dict_pre_hook(_refuse_another_tree)

    def _tables(self, device: torch.device) -> Tables:
        """The buffers, or the tree's own copy if this module was not moved to `device`."""
        tables = Tables(*[getattr(self, f"_{name}") for name in Tables._fields])
        return tables if tables.parents.device == device else tables_of(self.tree, device)


def check_tree(tree: object) -> None:
    if not isinstance(tree, Hierarchy):
        raise TypeError(f"expected a Hierarchy, got a {type(tree).__name__}")


def _refuse_another_tree(module: TreeModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    saved = state.get(prefix + "fingerprint")
    if saved is not None and saved.tolist() != list(module.tree.fingerprint):
        raise RuntimeError(
            f"this state was saved from a {type(module).__name__} on another tree (its fingerprint differs "
            f"from that of {module.tree!r}); build the module on the tree that it was trained with"
        )
