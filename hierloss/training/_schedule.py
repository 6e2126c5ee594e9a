"""How long a run trains, and at what rate, when no number of epochs is given."""

import math
from typing import Any

import lightning as L

_COOLING = 1.5  # a run ends after this many times the steps that it took to stall
_WARM_UP_STEPS = 40


class UntilStalled(L.Callback):
    """Holds the rate while the validation rows improve, then lowers it to zero over half as many epochs.

    Args:
        figure: The logged figure to watch.
        gain: The share by which it must fall for an epoch to count as better.
        patience: The least number of steps to wait for that. It also waits a quarter of the epochs so far.
        cools: Whether to lower the rate once they stall, or just to stop.
    """

    def __init__(self, figure: str, gain: float, patience: int, *, cools: bool = True) -> None:
        self._figure, self._gain, self._patience, self._validated = figure, gain, patience, False
        self._cools = cools
        self._state: dict[str, float] = {}
        self._forget()

    def _forget(self) -> None:
        self._state = {"best": math.inf, "best_step": 0, "stalled": math.inf, "end": math.inf}

    def rate(self, step: int, most_steps: int) -> float:
        """The share of the peak rate. It reaches zero by the Trainer's own limit, too."""
        start = min(self._state["stalled"], most_steps / _COOLING)
        end = min(self._state["end"], most_steps)
        warm_up = min(_WARM_UP_STEPS, most_steps / 10)
        return max(0, min(1, (step + 1) / warm_up, (end - step) / (end - start)))

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        """Resuming a run that has ended must train no further."""
        if trainer.ckpt_path:
            trainer.should_stop |= bool(self._state.get("ended"))
        elif not trainer.global_step:
            self._forget()

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self._validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        state, step, epoch = self._state, trainer.global_step, trainer.current_epoch + 1
        validated, self._validated, steps_per_epoch = self._validated, False, step / epoch
        if validated and state["stalled"] == math.inf:
            if (score := float(trainer.callback_metrics[self._figure])) < (1 - self._gain) * state["best"]:
                state |= {"best": score, "best_step": step}
            elif step - state["best_step"] >= max(self._patience, epoch // 4 * steps_per_epoch):
                last = max(math.ceil(_COOLING * epoch), trainer.min_epochs or 0)
                state |= {"stalled": step, "end": round(last * steps_per_epoch)}
                trainer.should_stop |= not self._cools
        if step >= state["end"] or not module.automatic_optimization:
            state["ended"] = trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)
