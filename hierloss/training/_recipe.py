"""The training recipe: from settings to an encoder, a method and the module that trains them."""

import inspect
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import lightning as L
import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.parts import ENCODERS, encoder_kind, method_key
from hierloss._data.columns import Columns, Kind
from hierloss._data.corpus import Corpus
from hierloss._settings import (
    EncoderSettings,
    HiddenMethodSettings,
    MethodSettings,
    Settings,
    SpellingSettings,
    TextEncoderSettings,
)
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._own import as_encoder
from hierloss.encoders._spelling import Spelling
from hierloss.encoders._views import Views, body_of, is_fine_tuned
from hierloss.methods import _METHODS, Cascade, Method, Softmax
from hierloss.training._callbacks import BestEpoch, SeedEachEpoch, seed_all
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._module import HierarchicalModule
from hierloss.training._schedule import UntilStalled
from hierloss.training._warm_start import WarmStart


class RecipeModule(HierarchicalModule):
    """A module with the recipe's method, rates and callbacks, which keeps its best epoch.

    Attributes:
        epochs: The recipe's limit on epochs, for the Trainer's `max_epochs`. It stops sooner by itself.
            A run with folds gives it as an argument, for a module that has no validation rows.
    """

    _patience = 40  # steps without a gain, after which a run that fine-tunes no text encoder has stalled

    def __init__(
        self,
        settings: Settings,
        data: CorpusDataModule,
        encoder: Encoder,
        earlier: Classifier | None = None,
        *,
        epochs: int | None = None,
        cools: bool = True,
    ) -> None:
        seed_all(settings.seed)
        if earlier:
            method = _method_like(earlier, settings.method, data.corpus)
        else:
            hidden = (
                0 if isinstance(encoder, Views) and encoder.text else _hidden_width(settings.method, encoder)
            )
            method = self._new_method(settings, data.corpus, encoder.out_features, hidden)
        if (encoder_lr := getattr(settings.encoder, "lr", 0.0)) is None:
            pretrained = any(
                hasattr(part, "from_pretrained") and hasattr(part, "config") for part in encoder.modules()
            )
            encoder_lr = TextEncoderSettings.lr if pretrained else 1e-3
        super().__init__(
            encoder,
            method,
            lr=settings.method.lr,
            weight_decay=settings.method.weight_decay,
            encoder_lr=encoder_lr,
            encoder_weight_decay=getattr(settings.encoder, "weight_decay", 0.0),
        )
        figure, distance = self._figures()
        self.best, self.epochs = BestEpoch(figure, distance), epochs or _most_epochs(data.corpus, encoder)
        self._until: UntilStalled | None = None
        if settings.trainer.max_epochs is None and (epochs or data.corpus.has_tuning_rows):
            # An epoch is dear, and must earn more, in fine-tuning and where every fold will repeat it.
            gain, patience = (0.02, 20) if tunes_text(encoder) else (0.005 if cools else 0.02, self._patience)
            self._until = UntilStalled(figure, gain, patience, cools=cools)
            self.best.shows_limit = bool(epochs)
        self.warm_start = (
            WarmStart(earlier.method, self.method, data.corpus.source.concordance) if earlier else None
        )
        self._seed, self._record = settings.seed, settings.record

    # A checkpoint holds no recipe, so it opens as the plain class.
    load_from_checkpoint = HierarchicalModule.load_from_checkpoint  # type: ignore[assignment]

    def continue_from(self, other: "RecipeModule") -> None:
        """Start from the weights that `other` kept, which an epoch then has to beat."""
        self.method.load_state_dict(other.method.state_dict())
        self.best.start_with(other.best, self)
        self._started = True

    def _new_method(self, settings: Settings, corpus: Corpus, in_features: int, hidden: int) -> Any:
        return _build_method(settings.method, in_features, corpus, hidden=hidden)

    def _figures(self) -> tuple[str, str]:
        """The logged figure that judges an epoch, and the distance to show."""
        # The Brier score is steadier, but speaks only for answers that follow the labels' probabilities.
        follows = isinstance(self.method, Cascade | Softmax)
        return "val/brier" if follows else "val/tree_distance", "val/tree_distance"

    def _fit_statistics(self, data: CorpusDataModule, encoder: Encoder) -> None:
        """Nothing: `build_encoder` has done it, since the method needed the encoder's width."""

    def _schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler:
        if (until := self._until) is None:
            return super()._schedule(optimizer, steps)
        return LambdaLR(optimizer, lambda step: until.rate(step, steps))

    def on_train_start(self) -> None:
        for logger in self.loggers if self._record else ():
            logger.log_hyperparams(self._record)

    def configure_callbacks(self) -> list[L.Callback]:
        return [self.best, SeedEachEpoch(self._seed), *filter(None, [self._until, self.warm_start])]


def input_kind(settings: Settings) -> Kind:
    """What the encoder takes; an error if the data has no such thing."""
    data, encoder = settings.data.kind, settings.encoder.kind
    if encoder == "own":
        return (
            "text" if data != "features" and getattr(settings.given_encoder, "reads_text", False) else "own"
        )
    reads_text = encoder in ("text", "spelling")
    if (data == "features") == reads_text:
        fitting = "linear or encoder=mlp" if data == "features" else "text, or data=features"
        raise ValueError(f"encoder={encoder} cannot read data={data}; use encoder={fitting}")
    return "text" if reads_text else "numbers"


def for_taxonomy_alone(corpus: Corpus, settings: Settings) -> Settings:
    """With no coded rows, freeze the encoder, and turn the defaults into words=0, hidden=0 and lr=1e-3.

    A model that strays further from what the encoder knows forgets more than a few titles teach it.
    """
    encoder, method = settings.encoder, settings.method
    if corpus.rows["train"] or not isinstance(encoder, TextEncoderSettings):
        return settings
    encoder = replace(
        encoder, freeze=True, words=0 if encoder.words == TextEncoderSettings.words else encoder.words
    )
    if isinstance(method, HiddenMethodSettings):
        lr = 1e-3 if method.lr == MethodSettings.lr else method.lr
        method = replace(method, hidden=method.hidden or 0, lr=lr)
    return replace(settings, encoder=encoder, method=method)


def build_encoder(settings: Settings, data: CorpusDataModule, earlier: Classifier | None = None) -> Encoder:
    """A new encoder with the statistics of the training rows, or the `earlier` model's as it is."""
    if not earlier:
        return with_views(build_body(settings, data), settings, data.corpus)
    if body := body_of(earlier.encoder):
        _set_frozen(body, settings.encoder)
    return earlier.encoder


def check_start(settings: Settings, earlier: Classifier, new: Columns) -> None:
    """Refuse a model to start from that has another encoder, other columns or another method."""
    old = earlier.columns
    needed = [f"encoder={kind}"] if (kind := encoder_kind(earlier.encoder)) != settings.encoder.kind else []
    if (name := method_key(earlier.method)) != settings.method.name:
        needed.append(f"method={name}")
    for key in ("categories", "numbers"):
        if (names := list(getattr(old, key))) != list(getattr(new, key)):
            needed.append(f"data.{key}={names}")
    if needed:
        raise ValueError(f"start_from holds a model with {' and '.join(needed)}; set the same")
    if old.kind == "numbers" and old.inputs != new.inputs:
        raise ValueError(f"start_from needs its own feature columns, in their order: {old.inputs}")


def build_body(settings: Settings, data: CorpusDataModule) -> Encoder | None:
    """The encoder without the views that go beside a `TextEncoder`. If it is frozen, runs can share it."""
    seed_all(settings.seed)
    if settings.encoder.kind == "spelling":
        return None
    if settings.given_encoder is not None:
        body = as_encoder(deepcopy(settings.given_encoder))
    else:
        body = ENCODERS[settings.encoder.kind](**_options(settings.encoder))
    _set_frozen(body, settings.encoder)
    data.fit_statistics(body)
    return body


def with_views(body: Any, settings: Settings, corpus: Corpus) -> Encoder:
    """`body` with the spelling, the other columns and the typos that the settings ask for, if any."""
    wanted = settings.encoder
    if not isinstance(wanted, SpellingSettings):
        return body
    if body is None and not wanted.spelling:
        raise ValueError("encoder=spelling needs an encoder.spelling from 1 up")
    if not (wanted.spelling or wanted.typos or corpus.columns.others):
        return body
    seed_all(settings.seed)
    views = Views(
        body,
        hidden=_hidden_width(settings.method, body),  # in the method it would mix the views
        spelling={"width": wanted.spelling} if wanted.spelling else None,
        columns={} if corpus.columns.others else None,
        typos=wanted.typos,
    )
    views.fit_statistics(*corpus.splits["train"][:2])
    return views


def remarks_on(encoder: Encoder | None, corpus: Corpus) -> list[str]:
    """What the user should know about how the encoder reads the training rows."""
    views = (body_of(encoder), getattr(encoder, "spelling", None))
    texts = corpus.splits["train"].inputs
    return [
        note for view in views if isinstance(view, TextEncoder | Spelling) for note in view.remarks(texts)
    ]


def _set_frozen(body: Encoder, settings: EncoderSettings) -> None:
    freeze = getattr(settings, "freeze", False)
    if freeze or (settings.kind == "text" and body.frozen):
        body.requires_grad_(not freeze)


def _hidden_width(settings: MethodSettings, body: Encoder | None) -> int:
    if (hidden := getattr(settings, "hidden", 0)) is None:
        return 512 if isinstance(body, TextEncoder) and body.frozen else 0
    return hidden


def tunes_text(encoder: Encoder) -> bool:
    return isinstance(body_of(encoder), TextEncoder) and is_fine_tuned(encoder)


def check_method(settings: MethodSettings, corpus: Corpus) -> None:
    """Refuse options or a tree that the method cannot take, without waiting for an encoder to load."""
    _build_method(settings, 1, corpus, hidden=_hidden_width(settings, None))


def _most_epochs(corpus: Corpus, encoder: Encoder) -> int:
    """The limit on a run that stops by itself; or, without validation rows to say when, its whole length."""
    if not corpus.has_tuning_rows:
        return 15
    return 12 if tunes_text(encoder) else 150


def _build_method(settings: MethodSettings, in_features: int, corpus: Corpus, *, hidden: int) -> Method:
    """`hidden` is the width of its hidden layer, if it can have one."""
    options = _options(settings)
    if "hidden" in options:
        options["hidden"] = hidden
    if corpus.columns.partial_labels:
        if "partial_labels" not in inspect.signature(_METHODS[settings.name]).parameters:
            raise ValueError(
                f"method={settings.name} takes no partial labels; cascade, ova_cascade and softmax do"
            )
        options["partial_labels"] = True
    return _METHODS[settings.name](in_features, corpus.tree, **options)


def _method_like(earlier: Classifier, settings: MethodSettings, corpus: Corpus) -> Method:
    """With those of the earlier model's options that its weights depend on."""
    shape = {key: value for key, value in earlier.method.options.items() if key in ("hidden", "margin")}
    return _build_method(
        replace(settings, **shape), earlier.method.in_features, corpus, hidden=shape.get("hidden", 0)
    )


def _options(settings: Any) -> dict[str, Any]:
    """The settings of an encoder or a method that are arguments of its class."""
    key = "name" if isinstance(settings, MethodSettings) else "kind"
    others = (key, "lr", "weight_decay", "spelling", "typos")
    return {name: value for name, value in asdict(settings).items() if name not in others}
