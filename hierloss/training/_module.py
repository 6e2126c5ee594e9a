"""The LightningModule."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LambdaLR
from transformers.optimization import get_linear_schedule_with_warmup

from hierloss._classifier.archive import Archive
from hierloss._classifier.cases import Cases, in_batches
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.decider import Unseen
from hierloss._classifier.tasks import task_of
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tree_module import Constant
from hierloss._upgrade import FORMAT, upgrade_checkpoint
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import is_frozen
from hierloss.encoders._own import describe_encoder, encoder_key, rebuild_encoder
from hierloss.methods import Method
from hierloss.methods._keys import describe_method, rebuild_method
from hierloss.training._batches import from_every_process, rank_and_world
from hierloss.training._callbacks import (
    BestEpoch,
    Checkpoints,
    Scheduler,
    SeedEachEpoch,
    UntilStalled,
    allow_averaging,
    seed_all,
)
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._features import FeatureStore
from hierloss.training._plan import Plan
from hierloss.training._sparse import RowSteps

_RANDOM_NORM = 5.0  # of the head's weights on features that start at zero; else neither would get a gradient
_SOFTER = 2  # below, the hinge turns a slight lead into a certainty, and one label takes its whole set


class HierarchicalModule(L.LightningModule):
    """Trains an encoder and a method, on batches of `(inputs, target)`.

    Each validation within `fit` tunes the method on the validation rows of all processes, and logs
    `val/tree_distance`, or for sets `val/set_distance`, and its steadier relative, `val/brier`. With a
    `TextDataModule`, training starts from the class means. It uses AdamW, at a rate that falls to zero.
    `build_module` makes one with the whole recipe of `hierloss.fit`, and any optimiser.

    Args:
        encoder: A `TextEncoder`, or any module from inputs to features `[rows, method.in_features]`.
        method: One of `hierloss.methods`.
        lr: The method's peak learning rate.
        encoder_lr: The encoder's.
        weight_decay: For the method's weights.
        encoder_weight_decay: For the encoder's.

    Attributes:
        epochs: From `build_module`, the recipe's limit on epochs, for the Trainer's `max_epochs`.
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
        self.encoder, self.method, self.task = encoder, method, task_of(method.tree)
        rates = {"lr": lr, "encoder_lr": encoder_lr}
        decays = {"weight_decay": weight_decay, "encoder_weight_decay": encoder_weight_decay}
        self.save_hyperparameters({name: float(value) for name, value in (rates | decays).items()})
        self.epochs: int | None = None
        self.best = BestEpoch(None, f"val/{self.task.distance}")  # a callback only where there is a plan
        # What `planned` sets. The plan itself holds closures, and so could not go to a spawned process.
        self._optimizer: partial[Any] = partial(torch.optim.AdamW)
        self._scheduler = Scheduler(partial(get_linear_schedule_with_warmup))
        self._record: dict[str, Any] = {}
        self._starts_from_means = True
        self._callbacks: list[L.Callback] = []
        self._until: UntilStalled | None = None
        self._started = self._is_planned = self._refits_whitening = False
        self._data_digest: str | None = None
        self._split_codes: _SplitCodes | None = None
        self.tuned = set[str]()  # the names of the buffers that `tune` has changed
        self._losses: list[Tensor] = []
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._encoder_description: dict[str, Any] | None = None
        self._row_steps = RowSteps([])

    @classmethod
    def planned(
        cls, plan: Plan, encoder: Encoder, *callbacks: L.Callback, refits_whitening: bool = False
    ) -> Self:
        """One with the plan's method, rates and callbacks, which keeps its best epoch. It is not public."""
        seed_all(plan.seed)
        module = cls(encoder, plan.method(encoder.out_features, encoder.matches), **plan.rates)
        figure = "val/brier" if plan.task.follows_probabilities(module.method) else module.best.distance_key
        module.epochs, module.best.figure = plan.epochs, figure if plan.keeps_best else None
        module._until = UntilStalled(figure, *plan.stopping) if plan.stopping else None
        module._callbacks = [
            module.best,
            SeedEachEpoch(plan.seed),
            *filter(None, [module._until]),
            *callbacks,
        ]
        module._is_planned = True
        module._optimizer, module._record = plan.optimizer, plan.record
        module._scheduler = plan.scheduler or module._scheduler
        module._starts_from_means, module._refits_whitening = plan.starts_from_means, refits_whitening
        return module

    def forward(self, inputs: Any) -> Tensor:
        """The node id of each row, or its set."""
        return self.method.predict(self.encoder(inputs))

    def classifier(self, data: CorpusDataModule) -> Classifier:
        """The model, tuned and calibrated on `data`'s validation rows. It shares this module's weights."""
        self._match(data)
        if not isinstance(self.encoder, Encoder):
            name = type(self.encoder).__name__
            raise ValueError(f"a {name} is no hierloss.encoders.Encoder; use build_module")
        return calibrated(self.encoder, self.method, data.store)

    def save_model(self, folder: str | PathLike[str], data: CorpusDataModule) -> None:
        """Write `classifier(data)` to a new folder, in the first process alone."""
        if rank_and_world()[0] == 0:
            if any(Path(folder).glob("[!.]*")):
                raise FileExistsError(f"{folder} is not empty; remove it or name another folder")
            self.classifier(data).save(folder)

    @property
    def _encoder(self) -> Encoder:
        """`encoder` behind the contract."""
        return self.encoder if isinstance(self.encoder, Encoder) else _Plain(self.encoder)

    # Before training

    def setup(self, stage: str) -> None:
        self.automatic_optimization = not is_frozen(self)
        self._find_sparse_weights()
        if data := self._data():
            self._match(data)

    def _find_sparse_weights(self) -> None:
        self._row_steps = RowSteps(self.method.sparse_parameters())
        sparse = [name for name, x in self.named_parameters() if x in set(self._row_steps.weights)]
        # DDP would send the titles in every step, although every process computes the same.
        self._ddp_params_and_buffers_to_ignore = [*sparse, *self._titles()]

    def _titles(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.named_buffers() if name.endswith("names.titles")}

    def _data(self) -> CorpusDataModule | None:
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, CorpusDataModule) else None

    def _match(self, data: CorpusDataModule) -> None:
        """Refuse data on another tree, and have it split as for the checkpoint that was loaded, if any."""
        if _numbering(self.method.tree) != _numbering(data.tree):
            raise ValueError(
                f"the method is built on another tree than the data ({self.method.tree!r}, {data.tree!r}), "
                "so their node ids differ; build it on data.tree, or give the data its tree as taxonomy="
            )
        if data.corpus.columns.others and self._encoder.known_columns([]) is None:
            raise ValueError(
                "this encoder would ignore the categories and numbers; they need encoder=text or "
                "encoder=spelling, and from a TextDataModule hierloss.training.build_module"
            )
        if self._data_digest:
            data.follow_checkpoint(self._data_digest)

    def configure_callbacks(self) -> list[L.Callback]:
        return self._callbacks

    def configure_optimizers(self) -> Any:
        if not self.automatic_optimization:
            return None
        groups, body = [], list((self._encoder.get_body() or nn.Module()).parameters())
        in_body = set(body)
        rest = [p for p in chain(self.method.parameters(), self.encoder.parameters()) if p not in in_body]
        for part, prefix in ((rest, ""), (body, "encoder_")):
            lr, decay = self.hparams[f"{prefix}lr"], self.hparams[f"{prefix}weight_decay"]
            trained = [parameter for parameter in part if parameter.requires_grad]
            groups.append({"params": [p for p in trained if p.ndim > 1], "lr": lr, "weight_decay": decay})
            groups.append({"params": [p for p in trained if p.ndim < 2], "lr": lr, "weight_decay": 0.0})
        build = self._optimizer
        # Lightning cannot clip for a fused optimizer. `fused=False` would turn `foreach` off as well.
        fuses = build.func in (torch.optim.AdamW, torch.optim.Adam) and not self.trainer.gradient_clip_val
        is_open = not build.keywords.keys() & {"fused", "foreach", "differentiable"}
        optimizer = build(groups, fused=True) if fuses and is_open else build(groups)
        if not 0 <= (steps := self.trainer.estimated_stepping_batches) < math.inf:  # -1 for a stream
            raise ValueError(
                "the learning rate falls to zero over the run, so the run needs a length: give the Trainer "
                "max_steps, or max_epochs and a loader that has a len()"
            )
        steps = max(int(steps), 1)
        if until := self._until:
            schedule = {
                "scheduler": LambdaLR(optimizer, lambda step: until.rate(step, steps)),
                "interval": "step",
            }
        else:
            figure = self.best.figure or self.best.distance_key
            schedule = self._scheduler.for_lightning(optimizer, steps, self.trainer.max_epochs or 1, figure)
        return [optimizer], [schedule]

    def on_fit_start(self) -> None:
        self.train()
        allow_averaging(self.trainer, self._end_validation)
        data, body = self._data(), self._encoder.get_body()
        if body:
            body.use_mixed_precision("mixed" in self.trainer.precision)
        if data and isinstance(self.encoder, Encoder):
            self.start(data.store)
            data.embed_frozen(self.encoder)
            if body and body.frozen:
                self._fit_titles()
        if rank_and_world()[1] > 1:  # sums on a GPU can differ in their last digits
            for tensor in self.method.state_dict().values():
                distributed.broadcast(tensor, 0)
        if body:
            body.settle()
        self._started = True

    def start(self, store: FeatureStore) -> None:
        """Start the method from the class means, once, unless only the encoder trains. It is not public."""
        if choices := store.corpus.source.choices:
            self._split_codes = _SplitCodes(store.corpus.tree, choices)
        if self._started:
            return
        body, target = self._encoder.get_body(), store.corpus.splits["train"].target[store.sample]
        if body is None:
            features = torch.zeros(len(target), 0)
        elif body.is_settled() and not self._refits_whitening:
            features = store.of_training_rows(body, store.sample)
        else:
            if not self._is_planned:  # or it has been done, since the method needed the encoder's width
                store.fit_statistics(body)
            features = store.fit_whitening(body)
        if not is_frozen(self.method) or is_frozen(self.encoder):
            self._initialize(features, store.corpus.truth(target))
        self._started = True

    def _fit_titles(self) -> None:
        if (data := self._data()) and (body := self._encoder.get_body()):
            self._encoder.fit_titles(lambda: data.store.title_directions(body))

    def _initialize(self, features: Tensor, target: Tensor) -> None:
        """`features` are the body's. Those of any views around it start at zero."""
        width, others = features.shape[1], self.method.in_features - features.shape[1]
        features, target = F.pad(features, (0, others)).to(self.device), target.to(self.device)
        if not self._starts_from_means:
            features = torch.zeros_like(features)
        if self._split_codes:
            target = self._split_codes.draw_first(self.method, features, target)
        self.method.initialize(features, target)
        for part in self.method.modules() if others > 2 * self._encoder.matches else ():
            if randomize := getattr(part, "randomize", None):
                randomize(width, _RANDOM_NORM)

    def on_train_start(self) -> None:
        for logger in self.loggers if self._record else ():
            logger.log_hyperparams(self._record)

    # The steps

    def _features(self, batch: tuple[Any, Tensor]) -> Tensor:
        if not isinstance(batch, tuple | list):
            raise TypeError(f"a batch must be a pair (inputs, target), not a {type(batch).__name__}")
        return self._encoder.unweighted(batch[0])

    def training_step(self, batch: tuple[Any, Tensor]) -> Tensor:
        features, target = self._features(batch), batch[1]
        if self._split_codes:
            target = self._split_codes.draw(self.method, features, target)
        loss = self.method.loss_of_blocks(*self._encoder.view_by_view(features, target))
        self._losses.append(loss.detach())  # logged once an epoch: `log` would slow a short step
        return loss

    def on_after_backward(self) -> None:
        self._row_steps.share()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self._row_steps.narrow(optimizer)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        try:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        finally:
            self._row_steps.widen(optimizer)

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

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit" and (body := self._encoder.get_body()) and not body.frozen:
            self._fit_titles()

    def validation_step(self, batch: tuple[Any, Tensor]) -> None:
        self._seen.append((self._features(batch).float().cpu(), batch[1].cpu()))

    test_step = validation_step

    def predict_step(self, batch: Any) -> Tensor:
        """A batch is the inputs, alone or first in a tuple or list."""
        features = self._encoder.unweighted(batch[0] if isinstance(batch, tuple | list) else batch)
        return self.method.predict(self._encoder.weighted_by_trust(features))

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
        counted = target.view(len(target), -1)[:, 0] != -100
        features, target = features[counted], target[counted]
        if tune:
            self.tune(features, target)
        batches = in_batches(self.method, self._encoder.weighted_by_trust(features), target)
        for name, value in self.task.validate(self.method, batches).items():
            self.log(f"{split}/{name}", value, prog_bar=name == self.task.distance, sync_dist=True)

    @torch.no_grad()
    def tune(self, unweighted: Tensor, target: Tensor) -> None:
        """Fit the trust in each view and the method's decision rule to validation rows. It is not public."""
        large = set((self._encoder.get_body() or nn.Module()).buffers()) | set(self._titles().values())
        before = {name: x.clone() for name, x in self.named_buffers() if x not in large}
        self._encoder.fit_trust(self.method, unweighted, target, self.task)
        self.method.tune(in_batches(self.method, self._encoder.weighted_by_trust(unweighted), target))
        self.tuned |= {name for name, x in before.items() if not x.equal(self.get_buffer(name))}

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        key = encoder_key(self.encoder)
        self._encoder_description = self._encoder_description or describe_encoder(self.encoder)
        checkpoint["hierloss"] = {
            "format": FORMAT,
            "tree": self.method.tree.to_dict(),
            "method": describe_method(self.method),
            "encoder": {"name": key, "description": self._encoder_description},
            "merged_encoder": None if key == "own" else self._encoder.rebuilt_state(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, "the checkpoint")
        if self._is_planned:
            self._follow(checkpoint["hierloss"])
        self._started = True
        saved = checkpoint.get("TextDataModule") or checkpoint.get("CorpusDataModule", {})
        self._data_digest = saved.get("digest")
        if data := self._data():
            self._match(data)

    def _follow(self, saved: dict[str, Any]) -> None:
        """Go on without the names and the shortlist that the plan chose, if a checkpoint has neither."""
        if self._encoder.matches or self.method.has_shortlist:
            options = saved["method"]["options"]
            if not (options.get("matches") or options.get("shortlist")):
                self.method = rebuild_method(saved["method"], saved["tree"])
                self._encoder.drop_names()
                self._find_sparse_weights()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: Any = "cpu", **arguments: Any
    ) -> Self:
        """Open a checkpoint. Pass in an `encoder` or a `method` of your own, as to `Classifier.load`."""
        checkpoint = Checkpoints().load_checkpoint(checkpoint_path)
        upgrade_checkpoint(checkpoint, checkpoint_path)
        saved, state = checkpoint["hierloss"], checkpoint["state_dict"]
        if not isinstance(arguments.get("method"), nn.Module):
            arguments["method"] = rebuild_method(saved["method"], saved["tree"], arguments.get("method"))
        key, description = saved["encoder"]["name"], saved["encoder"]["description"]
        if "encoder" not in arguments and (merged := saved.get("merged_encoder")):
            state = {name: value for name, value in state.items() if not name.startswith("encoder.")}
            state |= {f"encoder.{name}": value for name, value in merged.items()}
        if key == "own" or "encoder" not in arguments:
            arguments["encoder"] = rebuild_encoder(key, description, arguments.get("encoder"))
        module = cls(**checkpoint["hyper_parameters"] | arguments)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(state)
        return module.to(map_location)


@torch.no_grad()
def calibrated(
    encoder: Encoder,
    method: Any,
    store: FeatureStore,
    unseen: Unseen | None = None,
    earlier: Archive | None = None,
    test: Cases | None = None,
) -> Classifier:
    """A trained encoder and method as a model, tuned and calibrated on the validation rows.

    Args:
        unseen: The training rows out of fold, if those are to serve instead.
        earlier: The archive of the model that the run started from.
        test: The cases of the test rows, if they are at hand.
    """
    corpus = store.corpus
    decider = task_of(corpus.tree).decider.untuned(method, corpus, earlier)
    model = Classifier(encoder, decider, corpus.columns, corpus.trained_on)
    model.origin = corpus.source.origin
    if unseen is None and corpus.has_tuning_rows:
        unseen = Unseen(method, store.cases(encoder, "tuning"), corpus.splits["tuning"])
    if unseen is not None:
        held_out = store.cases(encoder, "held_out") if len(corpus.splits["held_out"].keys) else None
        test = test or (store.cases(encoder, "test") if corpus.rows["test"] else None)
        decider.fit(unseen._replace(held_out=held_out, test=test), corpus)
    return model


class _Plain(Encoder):
    """Any module, with the defaults of the contract."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Any) -> Tensor:
        return self.module(batch)


class _SplitCodes:
    """Targets that mean "one of these labels": `len(tree) + i` means one of the i-th of `sets`.

    Each step draws one label of a row's set by the method's own probabilities, softened. So the labels'
    titles and other rows tell the parts apart, and any method can learn from a set.
    """

    def __init__(self, tree: Hierarchy, sets: Sequence[Sequence[int]]) -> None:
        self._first = len(tree)
        columns = [torch.searchsorted(tree.labels, torch.tensor(nodes)) for nodes in sets]
        self._columns = Constant(pad_sequence(columns, batch_first=True, padding_value=-1))

    def draw_first(self, method: Method, features: Tensor, target: Tensor) -> Tensor:
        """`draw` before any training, by the class means of the other rows."""
        method.initialize(features, target.masked_fill(target >= self._first, -100))
        return torch.cat([self.draw(method, *batch) for batch in in_batches(method, features, target)])

    @torch.no_grad()
    def draw(self, method: Method, features: Tensor, target: Tensor) -> Tensor:
        """`target` with a label in place of each set."""
        columns = self._columns.on(target.device)[(target - self._first).clamp_min(0)]
        logits = method.label_logits(features).float().gather(1, columns.clamp_min(0))
        chances = (logits / _SOFTER).masked_fill(columns < 0, -torch.inf).softmax(1)
        drawn = columns.gather(1, chances.multinomial(1))[:, 0]
        return torch.where(target >= self._first, tables_of(method.tree, target.device).labels[drawn], target)


def _numbering(tree: Any) -> object:
    """What each id of a tree or a graph stands for."""
    if not isinstance(tree, Hierarchy):
        return tree
    keys = list(tree.codes or tree.names)
    keys[tree.root] = ""
    return tree.parents.tolist(), keys
