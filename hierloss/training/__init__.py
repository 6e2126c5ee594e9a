"""Training with Lightning. Nothing here needs Hydra."""

from hierloss.training._datamodule import TextDataModule
from hierloss.training._fit import build_module
from hierloss.training._module import HierarchicalModule

__all__ = ["HierarchicalModule", "TextDataModule", "build_module"]
