"""The LightningModule."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from torch import Tensor, distributed, nn

from hierloss._classifier.model import Model, in_batches
from hierloss._classifier.parts import FORMAT, check_format, class_of, describe_method, key_of, rebuild_method
from hierloss._core.hierarchy import Hierarchy
from hierloss.encoders import _ENCODERS, TextEncoder
from hierloss.encoders._encoder import Encoder
from hierloss.methods import Method
from hierloss.metrics._summary import summarize
from hierloss.training._batches import Embedded, from_every_process, rank_and_world
from hierloss.training._datamodule import CorpusDataModule

_WARM_UP = 0.1  # the share of the steps over which the rate rises; it then falls to zero


class HierarchicalModule(L.LightningModule):
    """Trains an encoder and a method with AdamW, on batches of `(inputs, target)`.

    Each validation within `fit` tunes the method on the validation rows of all processes, and logs
    `val/tree_distance`. With a `TextDataModule`, training starts from the class means.

    Args:
        encoder: A `TextEncoder`, or any module from inputs to features `[rows, method.in_features]`.
        method: One of `hierloss.methods`.
        lr: The method's peak learning rate.
        encoder_lr: The encoder's.
        weight_decay: For the method's weights.
        encoder_weight_decay: For the encoder's.
    """

    def __init__(
        self,
        encoder: nn.Module,
        method: Method,
        *,
        lr: float = 3e-3,
        encoder_lr: float = 1e-4,
        weight_decay: float = 0.0,
        encoder_weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.encoder, self.method = encoder, method
        rates = {"lr": lr, "encoder_lr": encoder_lr}
        decays = {"weight_decay": weight_decay, "encoder_weight_decay": encoder_weight_decay}
        self.save_hyperparameters({name: float(value) for name, value in (rates | decays).items()})
        self.automatic_optimization = any(parameter.requires_grad for parameter in method.parameters())
        self._started = False
        self._losses: list[Tensor] = []
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._encoder_description: dict[str, Any] | None = None

    def forward(self, inputs: Any) -> Tensor:
        """The node id of each row."""
        return self.method.predict(self.encoder(inputs))

    def save_model(self, folder: str | PathLike[str], data: CorpusDataModule) -> None:
        """Calibrate on `data`'s validation rows, and write a new folder for `hierloss.Classifier.load`."""
        if rank_and_world()[0] == 0:
            if Path(folder).exists() and any(Path(folder).iterdir()):
                raise FileExistsError(f"{folder} is not empty; remove it or name another folder")
            self._model(data).save(Path(folder))

    def _model(self, data: CorpusDataModule) -> Model:
        if not isinstance(self.encoder, Encoder) or not key_of(self.encoder, _ENCODERS):
            raise ValueError(f"a model folder cannot hold a {type(self.encoder).__name__}; save a checkpoint")
        tuning, held_out = (data._rows(self.encoder, half) for half in ("tuning", "held_out"))
        return Model.fit(
            self.encoder, self.method, tuning, held_out, data._corpus.columns, data._corpus.trained_on
        )

    def configure_optimizers(self) -> Any:
        if not self.automatic_optimization:
            return None
        groups = []
        for part, prefix in ((self.method, ""), (self.encoder, "encoder_")):
            lr, decay = self.hparams[f"{prefix}lr"], self.hparams[f"{prefix}weight_decay"]
            trained = [parameter for parameter in part.parameters() if parameter.requires_grad]
            groups.append({"params": [p for p in trained if p.ndim > 1], "lr": lr, "weight_decay": decay})
            groups.append({"params": [p for p in trained if p.ndim < 2], "lr": lr, "weight_decay": 0.0})
        # Lightning cannot clip the scaled gradients of a fused optimizer.
        optimizer = torch.optim.AdamW(groups, fused=not self.trainer.gradient_clip_val)
        steps = max(self.trainer.estimated_stepping_batches, 1)

        def rate(step: int) -> float:
            return max(0, min(1, (step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP)))

        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, rate), "interval": "step"}
        ]

    def on_fit_start(self) -> None:
        self.train()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not self._started and isinstance(data, CorpusDataModule) and isinstance(self.encoder, Encoder):
            features, target = data._rows(self.encoder, "train", together=True)
            self.method.initialize(features.to(self.device), target.to(self.device))
            if rank_and_world()[1] > 1:  # sums on a GPU can differ in their last digits
                for tensor in self.method.state_dict().values():
                    distributed.broadcast(tensor, 0)
        if isinstance(self.encoder, TextEncoder):
            self.encoder.whitening.fitted.fill_(True)  # from here on the method depends on it as it is
        self._started = True

    def _features(self, batch: tuple[Any, Tensor]) -> Tensor:
        if not isinstance(batch, Embedded):
            return self.encoder(batch[0])
        return (
            self.encoder.dropout(batch.features) if isinstance(self.encoder, TextEncoder) else batch.features
        )

    def training_step(self, batch: tuple[Any, Tensor]) -> Tensor:
        loss = self.method.loss(self._features(batch), batch[1])
        self._losses.append(loss.detach())  # logged once an epoch: `log` would slow a short step
        return loss

    def on_train_epoch_end(self) -> None:
        if self._losses:
            loss, self._losses = torch.stack(self._losses).mean(), []
            self.log("train/loss", loss, prog_bar=True, sync_dist=True)

    def validation_step(self, batch: tuple[Any, Tensor]) -> None:
        self._seen.append((self._features(batch).float().cpu(), batch[1].cpu()))

    test_step = validation_step

    def predict_step(self, batch: tuple[Any, Tensor]) -> Tensor:
        return self.method.predict(self._features(batch))

    def on_validation_epoch_end(self) -> None:
        self._evaluate("val", tune=self.trainer.state.fn == "fit" and not self.trainer.sanity_checking)

    def on_test_epoch_end(self) -> None:
        self._evaluate("test", tune=False)

    def _evaluate(self, split: str, *, tune: bool) -> None:
        """Every process gets every row, and so finds the same thresholds and figures."""
        seen, self._seen = [batch for share in from_every_process(self._seen) for batch in share], []
        if not seen:
            return
        features, target = map(torch.cat, zip(*seen, strict=True))
        features, target = features[target != -100], target[target != -100]
        batches = in_batches(self.method, features, target)
        if tune:
            self.method.tune(batches)
        answers = torch.cat([self.method.predict(rows) for rows, _ in batches])
        for name, value in summarize(self.method.tree, answers, target).items():
            self.log(f"{split}/{name}", value, prog_bar=name == "tree_distance", sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        key = key_of(self.encoder, _ENCODERS)
        if key and isinstance(self.encoder, Encoder) and self._encoder_description is None:
            self._encoder_description = self.encoder._describe()
        checkpoint["hierloss"] = {
            "format": FORMAT,
            "tree": self.method.tree.to_dict(),
            "method": describe_method(self.method),
            "encoder": {"name": key, "description": self._encoder_description},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint.get("hierloss", {}).get("format"), "the checkpoint")
        self._started = True

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: Any = "cpu", **arguments: Any
    ) -> Self:
        """Open a checkpoint. An `encoder` or a `method` of a class of your own must be passed in."""
        checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
        saved = checkpoint.get("hierloss", {})
        check_format(saved.get("format"), checkpoint_path)
        if "method" not in arguments and saved["method"]["name"]:
            arguments["method"] = rebuild_method(saved["method"], Hierarchy.from_dict(saved["tree"]))
        if "encoder" not in arguments and (key := saved["encoder"]["name"]):
            arguments["encoder"] = class_of(key, _ENCODERS)._rebuild(saved["encoder"]["description"])
        module = cls(**checkpoint["hyper_parameters"] | arguments)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(map_location)
