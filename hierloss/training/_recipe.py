"""The training recipe: from settings to an encoder, a method and the module that trains them."""

import inspect
import math
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import lightning as L

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.parts import ENCODERS, encoder_key, method_key
from hierloss._data.corpus import Corpus
from hierloss._data.rows import Kind
from hierloss._settings import MethodSettings, Settings, TextEncoderSettings
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._own import as_encoder
from hierloss.methods import _METHODS, Method
from hierloss.training._callbacks import BestEpoch, SeedEachEpoch, seed_all
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._module import HierarchicalModule
from hierloss.training._warm_start import WarmStart


class RecipeModule(HierarchicalModule):
    """A module with the recipe's method, rates and callbacks, which keeps its best epoch.

    Attributes:
        epochs: The recipe's number of epochs on one device, for the Trainer's `max_epochs`.
    """

    def __init__(
        self, settings: Settings, data: CorpusDataModule, encoder: Encoder, earlier: Classifier | None = None
    ) -> None:
        seed_all(settings.seed)
        if earlier:
            method = _method_like(earlier, settings.method, data.corpus)
        else:
            wide = isinstance(encoder, TextEncoder) and encoder.frozen
            method = _build_method(
                settings.method, encoder.out_features, data.corpus, hidden=512 if wide else 0
            )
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
        self.best, self.epochs = BestEpoch(), default_epochs(data, encoder)
        self.warm_start = WarmStart(earlier.method, self.method) if earlier else None
        self._seed, self._record = settings.seed, settings.record

    # A checkpoint holds no recipe, so it opens as the plain class.
    load_from_checkpoint = HierarchicalModule.load_from_checkpoint  # type: ignore[assignment]

    def _fit_statistics(self, data: CorpusDataModule, encoder: Encoder) -> None:
        """Nothing: `build_encoder` has done it, since the method needed the encoder's width."""

    def on_train_start(self) -> None:
        for logger in self.loggers if self._record else ():
            logger.log_hyperparams(self._record)

    def configure_callbacks(self) -> list[L.Callback]:
        return [self.best, SeedEachEpoch(self._seed), *filter(None, [self.warm_start])]


def input_kind(settings: Settings) -> Kind:
    """What the encoder takes; an error if the data has no such thing."""
    data, encoder = settings.data.kind, settings.encoder.kind
    if encoder == "own":
        return (
            "text" if data != "features" and getattr(settings.given_encoder, "reads_text", False) else "own"
        )
    if (data == "features") == (encoder == "text"):
        fitting = "linear or encoder=mlp" if data == "features" else "text"
        raise ValueError(f"encoder={encoder} cannot read data={data}; use encoder={fitting}")
    return "text" if encoder == "text" else "numbers"


def build_encoder(settings: Settings, data: CorpusDataModule, earlier: Classifier | None = None) -> Encoder:
    """A new encoder with the statistics of the training rows, or the `earlier` model's as it is."""
    seed_all(settings.seed)
    if earlier:
        encoder = earlier.encoder
        if (kind := encoder_key(encoder)) != settings.encoder.kind:
            raise ValueError(f"start_from holds a model with encoder={kind}; set the same")
        if earlier.columns.kind == "numbers" and earlier.columns.inputs != data.corpus.columns.inputs:
            raise ValueError(
                f"start_from needs its own feature columns, in their order: {earlier.columns.inputs}"
            )
    elif settings.given_encoder is not None:
        encoder = as_encoder(deepcopy(settings.given_encoder))
    else:
        encoder = ENCODERS[settings.encoder.kind](**_options(settings.encoder))
    freeze = getattr(settings.encoder, "freeze", False)
    if freeze or (settings.encoder.kind == "text" and encoder.frozen):
        encoder.requires_grad_(not freeze)
    if not earlier:
        data.fit_statistics(encoder)
    return encoder


def check_method(settings: MethodSettings, corpus: Corpus) -> None:
    """Refuse options or a tree that the method cannot take, without waiting for an encoder to load."""
    _build_method(settings, 1, corpus, hidden=0)


def default_epochs(data: CorpusDataModule, encoder: Any, batches_per_step: int = 1) -> int:
    """For text, a few epochs, or more where so few rows would give too few steps."""
    if not isinstance(encoder, TextEncoder):
        return 40
    least, steps, most = (10, 200, 30) if encoder.frozen else (3, 160, 10)
    rows_per_step = data.rows_per_batch(encoder) * batches_per_step
    return min(max(least, math.ceil(steps * rows_per_step / len(data.corpus.splits["train"].target))), most)


def _build_method(settings: MethodSettings, in_features: int, corpus: Corpus, *, hidden: int) -> Method:
    """`hidden` is the width for a method whose settings leave it open."""
    options = _options(settings)
    if options.get("hidden", 0) is None:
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
    if (name := method_key(earlier.method)) != settings.name:
        raise ValueError(f"start_from holds a model with method={name}; set the same")
    shape = {key: value for key, value in earlier.method.options.items() if key in ("hidden", "margin")}
    return _build_method(replace(settings, **shape), earlier.method.in_features, corpus, hidden=0)


def _options(settings: Any) -> dict[str, Any]:
    """The settings of an encoder or a method that are arguments of its class."""
    key = "name" if isinstance(settings, MethodSettings) else "kind"
    return {
        name: value for name, value in asdict(settings).items() if name not in (key, "lr", "weight_decay")
    }
