"""The LightningModule."""

import math
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LRScheduler
from transformers.optimization import get_linear_schedule_with_warmup

from hierloss._calibration.calibrator import brier_score
from hierloss._classifier import parts
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.folder import FORMAT, check_format
from hierloss._classifier.judge import in_batches
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._settings import MethodSettings, TextEncoderSettings
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import is_frozen
from hierloss.encoders._views import Views, body_of
from hierloss.encoders._whitening import WhitenedEncoder, features_of
from hierloss.methods import Method
from hierloss.methods._rivals import Affine
from hierloss.metrics._answers import summarize
from hierloss.training._averaging import allow_averaging
from hierloss.training._batches import from_every_process, rank_and_world
from hierloss.training._calibrate import calibrated
from hierloss.training._callbacks import Checkpoints
from hierloss.training._choices import Choices
from hierloss.training._datamodule import CorpusDataModule

_WARM_UP = 0.1  # the share of the steps over which the rate rises; it then falls to zero
_RANDOM_NORM = 5.0  # of the head's weights on features that start at zero; else neither would get a gradient


class HierarchicalModule(L.LightningModule):
    """Trains an encoder and a method with AdamW, on batches of `(inputs, target)`.

    Each validation within `fit` tunes the method on the validation rows of all processes, and logs
    `val/tree_distance` and its steadier relative, `val/brier`. With a `TextDataModule`, training starts
    from the class means. `build_module` makes one with the whole recipe of `hierloss.fit`.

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
        lr: float = MethodSettings.lr,
        encoder_lr: float = TextEncoderSettings.lr,
        weight_decay: float = MethodSettings.weight_decay,
        encoder_weight_decay: float = TextEncoderSettings.weight_decay,
    ) -> None:
        super().__init__()
        self.encoder, self.method = encoder, method
        rates = {"lr": lr, "encoder_lr": encoder_lr}
        decays = {"weight_decay": weight_decay, "encoder_weight_decay": encoder_weight_decay}
        self.save_hyperparameters({name: float(value) for name, value in (rates | decays).items()})
        self._started = False
        self._data_digest: str | None = None
        self._choices: Choices | None = None
        self._losses: list[Tensor] = []
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._encoder_description: dict[str, Any] | None = None

    def forward(self, inputs: Any) -> Tensor:
        """The node id of each row."""
        return self.method.predict(self.encoder(inputs))

    @torch.no_grad()
    def classifier(self, data: CorpusDataModule) -> Classifier:
        """The model, tuned and calibrated on `data`'s validation rows. It shares this module's weights."""
        self._match(data)
        if not isinstance(self.encoder, Encoder):
            raise ValueError(
                f"a {type(self.encoder).__name__} is no hierloss.encoders.Encoder; use build_module"
            )
        return calibrated(self.encoder, self.method, data)

    def save_model(self, folder: str | PathLike[str], data: CorpusDataModule) -> None:
        """Write `classifier(data)` to a new folder, in the first process alone."""
        if rank_and_world()[0] == 0:
            if Path(folder).exists() and any(Path(folder).iterdir()):
                raise FileExistsError(f"{folder} is not empty; remove it or name another folder")
            self.classifier(data).save(folder)

    def setup(self, stage: str) -> None:
        self.automatic_optimization = not is_frozen(self)
        self._match_data()

    def _match_data(self) -> None:
        if isinstance(data := self.trainer.datamodule, CorpusDataModule):  # type: ignore[attr-defined]
            self._match(data)

    def _match(self, data: CorpusDataModule) -> None:
        """Refuse data on another tree, and have it split as for the checkpoint that was loaded, if any."""
        if not isinstance(self.method.tree, Hierarchy):
            raise ValueError("this is a module for sets of labels, which only a run can train or calibrate")
        if _numbering(self.method.tree) != _numbering(data.tree):
            raise ValueError(
                f"the method is built on another tree than the data ({self.method.tree!r}, {data.tree!r}), "
                "so their node ids differ; build it on data.tree, or give the data its tree as taxonomy="
            )
        self._check_columns(data)
        data.follow_checkpoint(self._data_digest)

    def _check_columns(self, data: CorpusDataModule) -> None:
        if data.corpus.columns.others and not (isinstance(self.encoder, Views) and self.encoder.columns):
            raise ValueError(
                "this encoder would ignore the categories and numbers; they need encoder=text or "
                "encoder=spelling, and from a TextDataModule hierloss.training.build_module"
            )

    def configure_optimizers(self) -> Any:
        if not self.automatic_optimization:
            return None
        groups, body = [], list((body_of(self.encoder) or nn.Module()).parameters())
        in_body = set(body)
        rest = [p for p in chain(self.method.parameters(), self.encoder.parameters()) if p not in in_body]
        for part, prefix in ((rest, ""), (body, "encoder_")):
            lr, decay = self.hparams[f"{prefix}lr"], self.hparams[f"{prefix}weight_decay"]
            trained = [parameter for parameter in part if parameter.requires_grad]
            groups.append({"params": [p for p in trained if p.ndim > 1], "lr": lr, "weight_decay": decay})
            groups.append({"params": [p for p in trained if p.ndim < 2], "lr": lr, "weight_decay": 0.0})
        # Lightning cannot clip for a fused optimizer. `fused=False` would turn `foreach` off as well.
        optimizer = torch.optim.AdamW(groups, fused=None if self.trainer.gradient_clip_val else True)
        if not 0 <= (steps := self.trainer.estimated_stepping_batches) < math.inf:  # -1 for a stream
            raise ValueError(
                "the learning rate falls to zero over the run, so the run needs a length: give the Trainer "
                "max_steps, or max_epochs and a loader that has a len()"
            )
        return [optimizer], [{"scheduler": self._schedule(optimizer, max(int(steps), 1)), "interval": "step"}]

    def _schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler:
        return get_linear_schedule_with_warmup(optimizer, int(_WARM_UP * steps), steps)

    def on_fit_start(self) -> None:
        self.train()
        data, body = self.trainer.datamodule, body_of(self.encoder)  # type: ignore[attr-defined]
        allow_averaging(self.trainer, self._end_validation)
        if isinstance(body, WhitenedEncoder):
            body.mixed_precision = "mixed" in self.trainer.precision
        if isinstance(data, CorpusDataModule) and isinstance(self.encoder, Encoder):
            if choices := data.corpus.source.choices:
                self._choices = Choices(data.tree, choices)
            if not self._started:
                target = data.corpus.splits["train"].target
                if body:
                    self._fit_statistics(data, body)
                self._start_from(data.fit_whitening(body) if body else torch.zeros(len(target), 0), target)
            data.embed_frozen(self.encoder)
        if isinstance(body, WhitenedEncoder):
            body.whitening.fitted.fill_(True)  # from here on the method depends on it as it is
        self._started = True

    def _fit_statistics(self, data: CorpusDataModule, encoder: Encoder) -> None:
        """Unless the encoder has been trained with before, and another method may depend on them."""
        if not (isinstance(encoder, WhitenedEncoder) and encoder.whitening.fitted):
            data.fit_statistics(encoder)

    def _start_from(self, features: Tensor, target: Tensor) -> None:
        """Start the method from the class means, unless it is frozen and the encoder is to fit it.

        `features` are the body's. The others of `Views` start at zero.
        """
        others = self.encoder.out_features - features.shape[1] if isinstance(self.encoder, Views) else 0
        if not is_frozen(self.method) or is_frozen(self.encoder):
            self._initialize(features, target, others)
        if rank_and_world()[1] > 1:  # sums on a GPU can differ in their last digits
            for tensor in self.method.state_dict().values():
                distributed.broadcast(tensor, 0)

    def _initialize(self, features: Tensor, target: Tensor, others: int) -> None:
        """Start the method from the body's `features`, which `others` more of `Views` follow."""
        width = features.shape[1]
        features, target = F.pad(features, (0, others)).to(self.device), target.to(self.device)
        if self._choices:
            target = self._choices.draw_first(self.method, features, target)
        self.method.initialize(features, target)
        for head in self.method.modules() if others else ():
            if isinstance(head, CascadeHead | Affine):
                head.randomize(width, _RANDOM_NORM)

    def _features(self, batch: tuple[Any, Tensor]) -> Tensor:
        """Those of `Views` are yet to be weighted by its trust."""
        if not isinstance(batch, tuple | list):
            raise TypeError(f"a batch must be a pair (inputs, target), not a {type(batch).__name__}")
        if isinstance(self.encoder, Views):
            return self.encoder.unweighted(batch[0])
        return features_of(self.encoder, batch[0])

    def training_step(self, batch: tuple[Any, Tensor]) -> Tensor:
        features, target = self._features(batch), batch[1]
        if self._choices:
            target = self._choices.draw(self.method, features, target)
        if isinstance(self.encoder, Views):
            views = self.encoder.one_at_a_time(features)
            features, target = views.flatten(0, 1), target.repeat(len(views))
        loss = self._loss(features, target)
        self._losses.append(loss.detach())  # logged once an epoch: `log` would slow a short step
        return loss

    def _loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.method.loss(features, target)

    def on_train_epoch_end(self) -> None:
        self._check_stream_lasts()
        if self._losses:
            loss, self._losses = torch.stack(self._losses).mean(), []
            self.log("train/loss", loss, prog_bar=True, sync_dist=True)

    def _check_stream_lasts(self) -> None:
        """The rates were planned for `max_steps`. A stream's first epoch shows how many it will take."""
        trainer, epochs = self.trainer, self.trainer.max_epochs or -1
        if trainer.num_training_batches == math.inf and trainer.current_epoch == 0 and epochs > 0:
            steps = trainer.global_step * epochs
            if steps < trainer.max_steps / 2 and not trainer.should_stop:
                raise ValueError(
                    f"max_epochs={epochs} ends this stream after {steps} steps, but the learning rate was "
                    f"planned for max_steps={trainer.max_steps}; give max_steps={steps}"
                )

    def validation_step(self, batch: tuple[Any, Tensor]) -> None:
        self._seen.append((self._features(batch).float().cpu(), batch[1].cpu()))

    test_step = validation_step

    def predict_step(self, batch: Any) -> Tensor:
        """A batch is the inputs, alone or first in a tuple or list."""
        return self.method.predict(
            features_of(self.encoder, batch[0] if isinstance(batch, tuple | list) else batch)
        )

    def on_validation_epoch_end(self) -> None:
        self._end_validation()

    def _end_validation(self) -> None:
        self._evaluate("val", tune=self.trainer.state.fn == "fit" and not self.trainer.sanity_checking)

    def on_test_epoch_end(self) -> None:
        self._evaluate("test", tune=False)

    def _evaluate(self, split: str, *, tune: bool) -> None:
        """Every process gets every row, and so finds the same thresholds and figures."""
        seen, self._seen = [batch for share in from_every_process(self._seen) for batch in share], []
        if not seen:
            return
        features, target = map(torch.cat, zip(*seen, strict=True))
        self._score(split, features[target != -100], target[target != -100], tune=tune)

    def _score(self, split: str, features: Tensor, target: Tensor, *, tune: bool) -> None:
        if isinstance(self.encoder, Views):
            if tune:
                self.encoder.fit_trust(self.method, features, target)
            features = self.encoder.weighted_by_trust(features)
        batches = in_batches(self.method, features, target)
        if tune:
            self.method.tune(batches)
        if split == "val":
            self.log(
                "val/brier", brier_score(self.method.tree, self.method.label_logits, batches), sync_dist=True
            )
        answers = torch.cat([self.method.predict(rows) for rows, _ in batches])
        for name, value in summarize(self.method.tree, answers, target).items():
            self.log(f"{split}/{name}", value, prog_bar=name == "tree_distance", sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._encoder_description = self._encoder_description or parts.describe_encoder(self.encoder)
        checkpoint["hierloss"] = {
            "format": FORMAT,
            "tree": self.method.tree.to_dict(),
            "method": parts.describe_method(self.method),
            "encoder": {"name": parts.encoder_key(self.encoder), "description": self._encoder_description},
            "merged_encoder": parts.merged_state(self.encoder),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint.get("hierloss", {}).get("format"), "the checkpoint")
        self._started = True
        data = checkpoint.get("TextDataModule") or checkpoint.get("CorpusDataModule", {})
        self._data_digest = data.get("digest")
        if self._trainer:
            self._match_data()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: Any = "cpu", **arguments: Any
    ) -> Self:
        """Open a checkpoint. An `encoder` or a `method` of a class of your own must be passed in."""
        checkpoint = Checkpoints().load_checkpoint(checkpoint_path)
        saved = checkpoint.get("hierloss", {})
        check_format(saved.get("format"), checkpoint_path)
        if "method" not in arguments and saved["method"]["name"]:
            arguments["method"] = parts.rebuild_method(saved["method"], saved["tree"])
        key, description = saved["encoder"]["name"], saved["encoder"]["description"]
        state = checkpoint["state_dict"]
        if "encoder" not in arguments and (merged := saved.get("merged_encoder")):
            state = {name: value for name, value in state.items() if not name.startswith("encoder.")}
            state |= {f"encoder.{name}": value for name, value in merged.items()}
        if key == "own" or (key and "encoder" not in arguments):  # format 1 has no key for the user's own
            arguments["encoder"] = parts.rebuild_encoder(key, description, arguments.get("encoder"))
        module = cls(**checkpoint["hyper_parameters"] | arguments)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(state)
        return module.to(map_location)


def _numbering(tree: Hierarchy) -> tuple[list[int], list[str]]:
    """What each id of a tree stands for."""
    keys = list(tree.codes or tree.names)
    keys[tree.root] = ""
    return tree.parents.tolist(), keys
