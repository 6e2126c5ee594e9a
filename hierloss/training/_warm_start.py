"""Starting from a model of an earlier version of the taxonomy."""

import lightning as L
import torch

from hierloss._core.head import CascadeHead
from hierloss._data.concordance import Concordance
from hierloss._data.revision import Revision
from hierloss.methods import Method
from hierloss.methods._method import HiddenLayer


class WarmStart(L.Callback):
    """Before the first step, gives the nodes that stayed or moved their weights from `old`."""

    def __init__(self, old: Method, new: Method, concordance: Concordance | None = None) -> None:
        self.old, self.new = old, new
        self.sources = Revision(old.tree, new.tree, concordance).sources

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.global_step == 0:
            self.copy_weights()

    def copy_weights(self) -> None:
        if self.old.tree == self.new.tree:
            self.new.load_state_dict(self.old.state_dict())
            return
        for new, old in zip(self.new.children(), self.old.children(), strict=True):
            if isinstance(new, CascadeHead) and isinstance(old, CascadeHead):
                new.copy_nodes(old, torch.tensor(self.sources))
            elif isinstance(new, HiddenLayer):
                new.load_state_dict(old.state_dict())
