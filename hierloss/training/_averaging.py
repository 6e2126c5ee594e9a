"""What a run needs so that Lightning's `WeightAveraging` callbacks do what they say."""

from collections.abc import Callable
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_swa_avg_fn

from hierloss.training._callbacks import BestEpoch


def allow_averaging(trainer: Any, end_validation: Callable[[], None]) -> None:
    """Have a validation tune, score and keep the averaged weights, and have no table of integers averaged.

    Such a callback swaps its weights in for a validation, and out again before the module's own last hook.
    So `end_validation` and then `BestEpoch` go ahead of all other callbacks.
    """
    others = [callback for callback in trainer.callbacks if not isinstance(callback, _EndValidation)]
    others.sort(key=lambda callback: not isinstance(callback, BestEpoch))
    trainer.callbacks = [_EndValidation(end_validation), *others]
    for callback in others:
        if isinstance(callback, WeightAveraging):
            _average_floats_alone(callback._average_model)  # noqa: SLF001  (it has no public name)


class _EndValidation(L.Callback):
    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def on_validation_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._end()


def _average_floats_alone(model: Any) -> None:
    """The mean of equal integers, such as BERT's position ids, can be rounded down."""
    several, one = model.multi_avg_fn, model.avg_fn or get_swa_avg_fn()

    def average(mean: Tensor, new: Tensor, count: Tensor) -> Tensor:
        if not new.is_floating_point():
            return new
        if several:
            several([mean], [new], count)
        return mean if several else one(mean, new, count)

    model.multi_avg_fn, model.avg_fn = None, average
