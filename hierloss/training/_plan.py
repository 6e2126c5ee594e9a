"""The recipe: every choice that a run makes where the user has given no value.

`choose_folds` says how to validate, since the split depends on that, and `make_plan` then says all else.
No later step chooses a setting. A value that the user gave is used, or else refused.
"""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging
from lightning.pytorch.plugins import Precision
from scipy import sparse
from torch import nn

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.tasks import Task, task_of
from hierloss._data.columns import Kind
from hierloss._data.corpus import Corpus
from hierloss._data.gather import Gathered
from hierloss._data.inputs import SAMPLE_ROWS
from hierloss._data.rows import given_labels
from hierloss._data.targets import encode_labels
from hierloss._settings import (
    ENCODER_PRESETS,
    METHOD_RATES,
    SCHEDULERS,
    TEXT_MODEL,
    HeadedSettings,
    Settings,
    as_list,
    not_for_sets,
)
from hierloss.encoders._encoder import Encoder, cpu_has_bfloat16, fast_dtype, is_frozen
from hierloss.encoders._own import as_encoder, encoder_class, encoder_key
from hierloss.encoders._pretrained import open_tokenizer, unknown_script
from hierloss.methods import Cascade
from hierloss.methods._keys import build_own_method
from hierloss.training._callbacks import Scheduler

_Rates = dict[str, tuple[float, float]]  # AdamW's rate and weight decay, for the method or the encoder
# The `encoder.*` settings that are no arguments of an encoder.
RUN_OPTIONS = ("kind", "lr", "weight_decay", "freeze", "spelling", "typos", "names")
_ENCODER_RATES = {"text": (1e-4, 0.01), "mlp": (3e-3, 0.1)}  # AdamW's rate and weight decay
_LARGE_RATE, _FROM_SCRATCH_RATE = 4e-5, 1e-3
_MULTILINGUAL = ENCODER_PRESETS["multilingual"].name
_SGD_FACTOR = 100  # on AdamW's rates. The decays are divided by it, so that weights fade as fast
_SMALL_TABLE = 10_000  # rows, up to which an MLP for sets trains for a fixed number of epochs
_FEW_ROWS_A_LABEL = 20  # on average, below which fine-tuning has a slower head
_MANY_ROWS = 8000  # from here on there are fewer folds, to save time
_NO_FOLDS = 100_000  # and from here on none: there are rows to spare
_MANY_LABELS, _SHORTLIST = 5000, 1024  # from which a batch trains against a shortlist, and its length
_TRAINER_SETTINGS = ("accelerator", "devices", "num_nodes", "strategy", "precision")
# The Trainer's other arguments that need no validation rows.
_PASSED_TO_FOLDS = (
    "accumulate_grad_batches",
    "benchmark",
    "deterministic",
    "gradient_clip_algorithm",
    "gradient_clip_val",
)
# Those that cut a run or its validation short, so that it could not be compared with a frozen one.
_CUTTING = (
    "check_val_every_n_epoch",
    "fast_dev_run",
    "limit_train_batches",
    "limit_val_batches",
    "max_steps",
    "max_time",
    "overfit_batches",
)
_FINAL_MODEL_ONLY = (
    "callbacks",
    "default_root_dir",
    "enable_checkpointing",
    "enable_progress_bar",
    "log_every_n_steps",
    "logger",
)


class Stopping(NamedTuple):
    """When a run has stalled; see `UntilStalled`."""

    gain: float
    patience: int
    cools: bool = True


_UNTIL_STALLED = Stopping(0.005, 40)
# An epoch is dear, and must earn more, in fine-tuning and where every fold will repeat it.
_FINE_TUNING, _FIRST_OF_FOLDS = Stopping(0.02, 20), Stopping(0.02, 40, cools=False)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a run does once its rows are split. Each fold has a plan of its own."""

    seed: int
    task: Task
    encoder_name: str
    method_name: str
    body: Callable[[], Any]  # builds the encoder's body, or gives None where the spelling is all
    freeze: bool | None  # None leaves the body as it is
    views: dict[str, Any] | None  # the arguments of the `Views` around the body, if there are any
    method: Callable[[int, int], Any]  # builds it for features of this width, with so many matches
    starts_from_means: bool  # whether the body's features mean something before training
    rates: dict[str, float]  # the arguments of `HierarchicalModule`
    optimizer: partial[torch.optim.Optimizer]
    scheduler: Scheduler | None  # None where `stopping` sets the rate
    batch_size: int
    workers: int
    epochs: int  # with `stopping`, the limit
    stopping: Stopping | None
    keeps_best: bool  # or else the last epoch
    trainer: dict[str, Any]  # the arguments of Lightning's
    one_process: bool
    frozen: "Plan | None" = None  # of the model that fine-tuning has to beat
    first_fold: "Plan | None" = None  # finds how long the last model trains
    fold_models: int = 0  # how many of the folds get a model
    is_for_script: bool = False  # whether the encoder was chosen for the texts' script
    record: dict[str, Any]  # the settings as they are used, for config.yaml and the loggers

    def for_fold(self, **changes: Any) -> "Plan":
        """A fold's plan: this one without the user's loggers and callbacks.

        A fold keeps its last epoch, as the final model does. An earlier one has smaller features and logits,
        so its temperature and its limits of familiar rows would not fit that model.
        """
        trainer = _for_earlier_stage(self.trainer)
        return replace(self, trainer=trainer, record={}, first_fold=None, keeps_best=False, **changes)

    def as_built(self, encoder: Encoder) -> "Plan":
        """With what only the built encoder can say in its record, such as its model's own `max_length`."""
        record = deepcopy(self.record)
        for key, value in encoder.built_with().items() if encoder_key(encoder) != "own" else ():
            if value is not None and record["encoder"].get(key, False) is None:
                record["encoder"][key] = record["plan"]["chosen"][f"encoder.{key}"] = value
        return replace(self, record=record)

    def describe(self) -> str:
        encoder = f"{self.encoder_name}, frozen," if self.freeze else self.encoder_name
        optimizer = self.record["optimizer"]["_target_"].rpartition(".")[2]
        rates = f"{self.rates['lr']:g}"
        if "lr" in self.record["encoder"] and not self.freeze:
            rates += f", and {self.rates['encoder_lr']:g} for the encoder"
        lines = [
            f"Plan: the encoder {encoder} and the method {self.method_name}.",
            f"{optimizer} at a rate of {rates}, in batches of {self.batch_size}.",
        ]
        if self.is_for_script:
            lines.append("That encoder is multilingual, as the default does not know these texts' script.")
        if shortlist := self.record["method"].get("shortlist"):
            lines.append(f"A batch trains against its own labels and a shortlist of {shortlist:,} others.")
        if self.record["scheduler"]["_target_"]:
            lines.append(f"The rate follows {self.record['plan']['schedule']}.")
        return "\n  ".join([*lines, *self.record["plan"]["stages"]])


def _for_earlier_stage(trainer: dict[str, Any], *more: str) -> dict[str, Any]:
    """Those of the Trainer's arguments that a fold or the frozen stage gets too."""
    return {key: x for key, x in trainer.items() if key in (*_TRAINER_SETTINGS, *_PASSED_TO_FOLDS, *more)}


def input_kind(settings: Settings) -> Kind:
    """What the encoder takes; an error if the data has no such thing."""
    data, encoder = settings.data.kind, settings.encoder.kind
    if encoder == "own":
        return "text" if data != "features" and reads_text(settings.given_encoder) else "own"
    if (data == "features") == reads_text(encoder):
        fitting = "linear or encoder=mlp" if data == "features" else "text, or data=features"
        raise ValueError(f"encoder={encoder} cannot read data={data}; use encoder={fitting}")
    return "text" if data != "features" else "numbers"


def reads_text(encoder: str | nn.Module) -> bool:
    """Of a module, or of an `encoder.kind`."""
    if isinstance(encoder, str):
        return encoder == "spelling" or encoder_class(encoder).reads_text
    return getattr(encoder, "reads_text", False)


def usual_batch_size(*, cheap: bool) -> int:
    """`cheap` says whether a row costs little, as it does unless a large encoder is trained."""
    return 256 if cheap else 64


def choose_folds(
    settings: Settings, source: Gathered, *, warm: bool = False, any_size: bool = False
) -> tuple[int, str | None]:
    """How many folds a run is to have, or 0 to split validation rows off; and a note on why it has none.

    `warm` says whether it starts from a model's weights, and `any_size` whether very many rows have folds.
    """
    data, is_fixed_mlp, has_val = settings.data, _is_fixed_mlp(settings, source), "val" in source.splits
    obstacle = _obstacle_to_folds(settings, has_val=has_val, warm=warm)
    if data.folds:
        if not (_is_frozen(settings) or is_fixed_mlp):
            obstacle = "an encoder that is not frozen"
        if obstacle:
            raise ValueError(f"data.folds={data.folds} does not go with {obstacle}; leave one out")
        return data.folds, None
    if data.has_sets:
        wants_folds = is_fixed_mlp and not has_val
    else:
        rows = len(source.splits["train"].keys) if "train" in source.splits else 0
        wants_folds = _is_frozen(settings) and rows > 0 and (any_size or rows < _NO_FOLDS)
    if data.folds == 0 or not wants_folds:
        return 0, None
    if obstacle:
        return 0, f"There are no folds, because of {obstacle}."
    if is_fixed_mlp:
        return 10, None  # only the first gets a model, which calibrates
    if has_val:
        return 5, None  # only the first gets a model, which finds the length and tunes
    if settings.trainer.max_epochs or settings.scheduler["_target_"]:
        return 2, None  # a fixed length is usually longer than one that the run finds
    return 3 if len(source.splits["train"].keys) > _MANY_ROWS else 5, None


def _obstacle_to_folds(settings: Settings, *, has_val: bool, warm: bool) -> str | None:
    """What, if anything, needs validation rows apart from training. `data.folds` overrules the Trainer."""
    if not settings.trainer.one_process:
        return "several devices"
    for name, value in settings.trainer_arguments.items() if settings.data.folds is None else ():
        if value and name not in _PASSED_TO_FOLDS + _FINAL_MODEL_ONLY:
            return f"the trainer's {name}"
    if settings.data.val_fraction is not None and not has_val:
        return "data.val_fraction"
    return "a model to start from that has seen the rows" if warm else None


def _is_frozen(settings: Settings) -> bool:
    if settings.encoder.kind in ("spelling", "linear") or getattr(settings.encoder, "freeze", None):
        return True
    thaws = settings.encoder.kind == "text" and getattr(settings.encoder, "freeze", None) is False
    return settings.given_encoder is not None and is_frozen(settings.given_encoder) and not thaws


def _is_dense_sets(settings: Settings, source: Gathered) -> bool:
    is_numeric = settings.encoder.kind in ("linear", "mlp")
    return settings.data.has_sets and is_numeric and not sparse.issparse(source.splits["train"].inputs)


def _is_fixed_mlp(settings: Settings, source: Gathered) -> bool:
    """Whether it is an MLP for sets that trains for a set number of epochs, and keeps the last."""
    if settings.encoder.kind != "mlp" or not _is_dense_sets(settings, source):
        return False
    return bool(settings.trainer.max_epochs) or len(source.splits["train"].keys) <= _SMALL_TABLE


class _Choices:
    """The groups of settings as they are used, and which of their values the plan chose."""

    def __init__(self, settings: Settings) -> None:
        names = ("data", "encoder", "method", "trainer")
        self.groups = {name: dict(vars(getattr(settings, name))) for name in names}
        self.chosen: dict[str, Any] = {}

    def suggest(self, group: str, **values: Any) -> None:
        """Use these where the group has such a setting, and it has no value yet."""
        for key, value in values.items():
            if value is not None and self.groups[group].get(key, False) is None:
                self.groups[group][key] = self.chosen[f"{group}.{key}"] = value

    def inherit(self, group: str, values: Mapping[str, Any], source: str) -> None:
        """Use the values that some weights depend on, and refuse any others."""
        for key, value in values.items():
            if value is not None and self.groups[group].get(key) not in (None, value):
                raise ValueError(
                    f"{group}.{key} is {self.groups[group][key]!r}, but {source} has {value!r}; leave it out"
                )
        self.suggest(group, **values)


def make_plan(
    settings: Settings,
    corpus: Corpus,
    earlier: Classifier | None = None,
    *,
    warm: bool = False,
    frozen_first: bool = True,
) -> Plan:
    """`earlier` is the model to start from: with `warm` from all its weights, and otherwise from its body.

    `frozen_first` says whether fine-tuning may begin with a frozen stage.
    """
    if settings.data.folds and not corpus.fold_count:
        raise ValueError(
            f"there are too few distinct rows for {settings.data.folds} folds; use fewer, or add rows"
        )
    choices, task, kind = _Choices(settings), task_of(corpus.tree), settings.encoder.kind
    encoder, method = choices.groups["encoder"], choices.groups["method"]
    given = earlier.encoder.get_body() if earlier else settings.given_encoder
    _choose_inherited(choices, settings, earlier, given, warm=warm)
    _choose_for_data(choices, settings, corpus)
    if is_for_script := kind == "text" and encoder["name"] is None and _needs_multilingual(corpus):
        choices.suggest("encoder", name=_MULTILINGUAL)
    if kind not in ("own", "spelling"):
        choices.suggest("encoder", **_defaults_of(encoder_class(kind)))
    choices.suggest("encoder", spelling=256, typos=0.3, freeze=False)
    frozen = _is_frozen(settings) or bool(encoder.get("freeze"))
    fine_tunes = kind == "text" and not frozen
    choices.suggest("method", hidden=512 if kind == "text" and frozen else 0)
    _choose_for_labels(choices, corpus)
    if not corpus.columns.sets:
        choices.suggest("method", **_defaults_of(Cascade))
    optimizer = _optimizer(settings.optimizer)
    factor = _SGD_FACTOR if optimizer.func is torch.optim.SGD else 1
    frozen_first = frozen_first and fine_tunes and not warm and _allows_frozen_stage(settings, corpus)
    _choose_rates(
        choices, given, _special_rates(settings, corpus, encoder, after_frozen=frozen_first), factor
    )

    views = _views(encoder, method, corpus)
    if views and kind == "text" and "hidden" in method:
        method = method | {"hidden": 0}  # the views have that layer, since in the method it would mix them
    choices.suggest("data", batch_size=usual_batch_size(cheap=frozen or kind == "mlp"))
    is_fixed_mlp = _is_fixed_mlp(settings, corpus.source)
    plan = Plan(
        seed=settings.seed,
        task=task,
        method_name=settings.method.name,
        encoder_name=_encoder_name(settings, encoder),
        body=_body(settings, corpus, encoder, given),
        freeze=encoder.get("freeze") if kind == "text" else encoder.get("freeze") or None,
        views=views,
        method=_method(settings, corpus, task, method),
        starts_from_means=not (kind == "mlp" and corpus.columns.sets),
        rates={key: method[key] for key in ("lr", "weight_decay")}
        | {f"encoder_{key}": encoder.get(key, 0.0) for key in ("lr", "weight_decay")},
        optimizer=optimizer,
        batch_size=choices.groups["data"]["batch_size"],
        workers=settings.data.num_workers,
        **_length(choices, settings, corpus, fine_tunes=fine_tunes),
        keeps_best=not is_fixed_mlp,  # its decay keeps it from overfitting, so few rows would only add noise
        trainer=_trainer(settings, fine_tunes=fine_tunes),
        one_process=settings.trainer.one_process,
        is_for_script=is_for_script,
        record={},
    )
    plan.method(1, 0)  # so that its options are refused before an encoder is loaded
    if corpus.fold_count:
        plan = _with_folds(plan, corpus, is_fixed_mlp=is_fixed_mlp)
    if frozen_first:
        plan = replace(plan, frozen=_frozen_plan(settings, corpus, earlier, choices))
    return replace(plan, record=_record(settings, corpus, choices, plan))


def _allows_frozen_stage(settings: Settings, corpus: Corpus) -> bool:
    """The frozen features of very many rows could fill a disk, and a spawned stage reports no score."""
    spawns = any(word in str(settings.trainer.strategy) for word in ("spawn", "fork", "notebook"))
    given, usual = settings.trainer_arguments, _defaults_of(Trainer)
    is_cut = any(given.get(name, usual[name]) != usual[name] for name in _CUTTING)
    return corpus.has_tuning_rows and corpus.rows["train"] <= SAMPLE_ROWS and not (is_cut or spawns)


def _frozen_plan(settings: Settings, corpus: Corpus, earlier: Classifier | None, choices: _Choices) -> Plan:
    """That of the same run with a frozen encoder, and with layers that take the same weights."""
    encoder = _changed(settings.encoder, freeze=True, name=choices.groups["encoder"]["name"])
    method = _changed(settings.method, hidden=choices.groups["method"].get("hidden"))
    frozen = replace(settings, encoder=encoder, method=method, scheduler=SCHEDULERS["auto"])
    plan = make_plan(frozen, corpus, earlier)
    trainer = _for_earlier_stage(plan.trainer, "plugins")
    return replace(plan, trainer=trainer | {"strategy": deepcopy(trainer["strategy"])}, record={})


def _changed(group: Any, **values: Any) -> Any:
    """A group of settings with those of these values that it has a place for."""
    return replace(group, **{key: x for key, x in values.items() if hasattr(group, key)})


def _needs_multilingual(corpus: Corpus) -> bool:
    return bool(unknown_script(open_tokenizer(TEXT_MODEL), corpus.splits["train"].inputs))


def _encoder_name(settings: Settings, encoder: dict[str, Any]) -> str:
    if settings.start_from is not None:
        return f"of {settings.start_from}"
    if encoder["kind"] == "own":
        return type(settings.given_encoder).__name__
    return encoder.get("name", encoder["kind"])


def _choose_inherited(
    choices: _Choices, settings: Settings, earlier: Classifier | None, given: Any, *, warm: bool
) -> None:
    """What a module of the user's, or the model to start from, has settled."""
    source = "the model to start from" if earlier else "the encoder that was given"
    if given is not None and encoder_key(given) != "own":
        of_body = {key: x for key, x in given.built_with().items() if key not in RUN_OPTIONS}
        choices.inherit("encoder", of_body, source)
        if not earlier and is_frozen(given):
            choices.suggest("encoder", freeze=True)
    if earlier and warm:
        built, options = earlier.encoder.built_with(), earlier.method.options
        choices.inherit("encoder", {key: built.get(key) for key in ("spelling", "typos", "names")}, source)
        hidden = built.get("hidden") or options.get("hidden")
        choices.inherit("method", {"hidden": hidden, "margin": options.get("margin")}, source)
        if earlier.columns.sets and "shortlist" in choices.groups["method"]:  # its logits mean another thing
            choices.inherit("method", {"shortlist": options.get("shortlist", 0)}, source)
    if earlier and settings.encoder.kind == "text":
        choices.suggest("encoder", name=f"{settings.start_from}/encoder")


def _choose_for_data(choices: _Choices, settings: Settings, corpus: Corpus) -> None:
    """The special cases. docs/training.md has the figures that each must show for itself."""
    rows, columns = corpus.rows["train"], corpus.columns
    choices.suggest("data", folds=corpus.fold_count, label=_one_or_all(columns.label))
    choices.suggest("data", text=_one_or_all(columns.inputs), categories=list(columns.categories) or None)
    choices.suggest("data", numbers=list(columns.numbers) or None)
    val_share, test_share = settings.data.shares(len(corpus.source.splits["train"].keys) if rows else 0)
    choices.suggest("data", test_fraction=test_share)
    if not (corpus.fold_count or corpus.was_given("held_out")):
        choices.suggest("data", val_fraction=val_share)
    if not rows and settings.encoder.kind == "text":
        # A model that strays further from what the encoder knows forgets more than a few titles teach it.
        choices.suggest("encoder", freeze=True, words=0.0)
        choices.suggest("method", hidden=0)
    if settings.encoder.kind == "mlp" and _is_dense_sets(settings, corpus.source):
        choices.suggest("encoder", dropout=0.7)
        if _is_fixed_mlp(settings, corpus.source):
            choices.suggest("trainer", max_epochs=100)


def _choose_for_labels(choices: _Choices, corpus: Corpus) -> None:
    """Whether to keep to a shortlist, and whether the labels' names are evidence."""
    encoder, method = choices.groups["encoder"], choices.groups["method"]
    is_large = _label_count(corpus) > _MANY_LABELS and not corpus.columns.partial_labels
    choices.suggest("method", shortlist=_SHORTLIST if is_large else 0)
    takes_names = method["name"] in ("cascade", "softmax") and bool(encoder.get("spelling"))
    has_titles = bool((corpus.splits["train"].places[:, 0] < 0).any())
    choices.suggest("encoder", names=takes_names and (has_titles or bool(method.get("shortlist"))))
    if encoder.get("names") and not takes_names:
        raise ValueError("encoder.names needs the spelling, and method=cascade or method=softmax")


def _label_count(corpus: Corpus) -> int:
    return len(corpus.tree) - 1 if corpus.columns.sets else len(corpus.tree.labels)


def _special_rates(
    settings: Settings, corpus: Corpus, encoder: dict[str, Any], *, after_frozen: bool
) -> _Rates:
    """Those that are not the usual ones."""
    rows, is_headed = corpus.rows["train"], isinstance(settings.method, HeadedSettings)
    if not rows and settings.encoder.kind == "text" and is_headed:
        return {"method": (1e-3, 0.0)}
    if after_frozen and is_headed and rows < _FEW_ROWS_A_LABEL * _label_count(corpus):
        # A head soon knows a few rows by heart, and would leave the encoder nothing to learn.
        return {"method": (7e-4, 0.0)} | ({"encoder": (2e-4, 0.01)} if encoder["name"] == TEXT_MODEL else {})
    if settings.encoder.kind == "mlp" and _is_dense_sets(settings, corpus.source):
        # Weights fade over about 16 epochs, and faster in a table that is wide for its length.
        width = corpus.splits["train"].inputs.shape[1]
        return dict.fromkeys(
            ("method", "encoder"), (1e-2, min(1, 1600 / rows) * (1 + 3 * min(width / rows, 1.5)))
        )
    return {}


def _choose_rates(choices: _Choices, given: Any, special: _Rates, factor: float) -> None:
    """`factor` suits AdamW's rates to the optimiser."""
    encoder = choices.groups["encoder"]
    rate, decay = _ENCODER_RATES.get(encoder["kind"], (_FROM_SCRATCH_RATE, 0.01))
    if encoder.get("name") == ENCODER_PRESETS["large"].name:
        rate = _LARGE_RATE
    elif given is not None and any(
        hasattr(x, "from_pretrained") and hasattr(x, "config") for x in given.modules()
    ):
        rate = _ENCODER_RATES["text"][0]
    usual = {"encoder": (rate, decay), "method": METHOD_RATES[choices.groups["method"]["name"]]}
    for group, (rate, decay) in (usual | special).items():
        choices.suggest(group, lr=float(f"{rate * factor:.6g}"), weight_decay=float(f"{decay / factor:.6g}"))


def _defaults_of(cls: type) -> dict[str, Any]:
    """Those of a class's own arguments, and of its bases'."""
    constructors = [vars(base)["__init__"] for base in reversed(cls.__mro__) if "__init__" in vars(base)]
    parameters = [x for each in constructors for x in inspect.signature(each).parameters.values()]
    return {x.name: x.default for x in parameters if x.default is not x.empty}


def _body(settings: Settings, corpus: Corpus, encoder: dict[str, Any], given: Any) -> Callable[[], Any]:
    if given is not None:
        return lambda: as_encoder(deepcopy(given))
    if encoder["kind"] == "spelling":
        return lambda: None
    options = {key: value for key, value in encoder.items() if key not in RUN_OPTIONS}
    if _is_dense_sets(settings, corpus.source):  # such tables tend to be skewed and to have gaps
        return partial(
            encoder_class("ranks"), **{key: x for key, x in options.items() if key != "components"}
        )
    return partial(encoder_class(encoder["kind"]), **options)


def _views(encoder: dict[str, Any], method: dict[str, Any], corpus: Corpus) -> dict[str, Any] | None:
    if encoder["kind"] == "spelling" and not encoder["spelling"]:
        raise ValueError("encoder=spelling needs an encoder.spelling from 1 up")
    if "spelling" not in encoder or not (encoder["spelling"] or encoder["typos"] or corpus.columns.others):
        return None
    return {
        "hidden": method.get("hidden", 0),
        "spelling": {"width": encoder["spelling"], "longest": None} if encoder["spelling"] else None,
        "columns": {} if corpus.columns.others else None,
        "names": {"labels": _label_count(corpus), "means": bool(method.get("shortlist"))}
        if encoder["names"]
        else None,
        "typos": encoder["typos"],
    }


def _method(
    settings: Settings, corpus: Corpus, task: Task, values: dict[str, Any]
) -> Callable[[int, int], Any]:
    name, tree = values["name"], corpus.tree
    options = {
        key: x for key, x in values.items() if key not in ("name", "lr", "weight_decay") and x is not None
    }
    if corpus.columns.sets:
        if name not in task.methods:
            raise ValueError(
                f"method={name} gives one label a row; for sets of labels use {', '.join(task.methods)}"
            )
        if others := options.keys() - {"hidden", "shortlist"}:
            raise not_for_sets(f"method.{min(others)}")
    if name == "own":
        cls, options = resolved("method", settings.own_method)
    else:
        cls = task.methods[name]
        options |= _class_weights(options["weight"], corpus) if "weight" in options else {}
    if corpus.columns.partial_labels:
        if not (
            isinstance(settings.method, HeadedSettings)
            or "partial_labels" in inspect.signature(cls).parameters
        ):
            raise ValueError(f"method={name} takes no partial labels; cascade, ova_cascade and softmax do")
        options["partial_labels"] = True
    if name == "own":
        return lambda width, _: build_own_method(cls, width, tree, options)
    return lambda width, matches: cls(width, tree, **options, **{"matches": matches} if matches else {})


def _class_weights(weight: Any, corpus: Corpus) -> dict[str, Any]:
    """`method.weight` as a method's arguments."""
    tree = corpus.tree
    if isinstance(weight, Mapping):
        nodes = encode_labels(given_labels(list(weight), "method.weight", corpus.columns.sep), tree)
        if not (known := torch.isin(nodes, tree.labels)).all():
            raise ValueError(f"method.weight names {tree.decode(nodes[~known])[0]!r}, which is no label")
        weights = torch.ones(len(tree)).index_put_((nodes,), torch.tensor(list(map(float, weight.values()))))
        return {"weight": weights[tree.labels], "classes": tree.labels}
    if not isinstance(weight, str):
        return {"weight": weight}
    if weight != "balanced":
        raise ValueError(
            f"method.weight is {weight!r}; give balanced, a list, or a mapping from labels to weights"
        )
    counts = corpus.splits["train"].target.bincount(minlength=len(tree))[tree.labels]
    weights = counts.sum() / (counts.count_nonzero() * counts.clamp_min(1))
    return {"weight": weights.where(counts > 0, 1), "classes": tree.labels}


def resolved(group: str, config: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What a `_target_` names, and the other keys."""
    target, options = (
        config["_target_"],
        {key: x for key, x in config.items() if key not in ("_target_", "_partial_")},
    )
    try:
        target = pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{group}._target_ is {target!r}, which cannot be imported: {error}") from error
    if not callable(target) or isinstance(target, nn.Module):
        raise ValueError(f"{group} must be a key or a class, which the run builds; got {target!r:.80}")
    try:
        inspect.signature(target).bind_partial(**options)
    except TypeError as error:
        raise ValueError(f"{group}: {getattr(target, '__name__', target)} {error}") from None
    return target, options


def _optimizer(config: Mapping[str, Any]) -> partial[torch.optim.Optimizer]:
    if key := next((key for key in ("lr", "weight_decay") if key in config), None):
        raise ValueError(f"the method and the encoder each have a {key}; set method.{key} or encoder.{key}")
    target, options = resolved("optimizer", config)
    if not isinstance(target, type):  # a function's own rate would be overruled by those of the groups
        raise ValueError("optimizer must be a key or a class; give its arguments as optimizer_options")
    return partial(target, **options)


def _scheduler(config: Mapping[str, Any]) -> Scheduler:
    interval = config.get("interval")
    if interval not in (None, "step", "epoch"):
        raise ValueError(f"scheduler.interval is {interval!r}; choose step or epoch")
    if "max_lr" in config:
        raise ValueError("a scheduler's max_lr is the run's rate; set method.lr or encoder.lr")
    target, options = resolved("scheduler", {key: x for key, x in config.items() if key != "interval"})
    scheduler = Scheduler(partial(target, **options), interval)
    try:  # so that a missing argument is found before any training
        scheduler.for_lightning(torch.optim.SGD([torch.zeros(1)], momentum=0.9), 100, 10, "")
    except TypeError as error:
        raise ValueError(
            f"scheduler: {error}; add +scheduler.NAME=VALUE, or scheduler_options in fit"
        ) from None
    return scheduler


def _length(choices: _Choices, settings: Settings, corpus: Corpus, *, fine_tunes: bool) -> dict[str, Any]:
    """The plan's `epochs`, `stopping` and `scheduler`."""
    scheduler = settings.scheduler if settings.scheduler["_target_"] else None
    if scheduler is None and len(settings.scheduler) > 1:
        raise ValueError("scheduler=auto has no options; choose another, such as scheduler=cosine")
    if not (corpus.has_tuning_rows or corpus.fold_count):
        choices.suggest("trainer", max_epochs=15)
    if scheduler:  # which needs to know how long the run is
        choices.suggest("trainer", max_epochs=5 if fine_tunes else 30)
    if epochs := choices.groups["trainer"]["max_epochs"]:
        return {
            "epochs": epochs,
            "stopping": None,
            "scheduler": _scheduler(scheduler or SCHEDULERS["linear"]),
        }
    epochs, stopping = (12, _FINE_TUNING) if fine_tunes else (150, _UNTIL_STALLED)
    return {"epochs": epochs, "stopping": stopping, "scheduler": None}


def _trainer(settings: Settings, *, fine_tunes: bool) -> dict[str, Any]:
    options = {key: getattr(settings.trainer, key) for key in _TRAINER_SETTINGS} | settings.trainer_arguments
    if options["accelerator"] == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if options["precision"] == "auto" and any(
        isinstance(x, Precision) for x in as_list(options.get("plugins"))
    ):
        options["precision"] = None
    elif options["precision"] == "auto":
        options["precision"] = "32-true"
        if options["accelerator"] in ("cuda", "gpu") and torch.cuda.is_available():
            options["precision"] = (
                "bf16-mixed" if fast_dtype(torch.device("cuda")) == torch.bfloat16 else "16-mixed"
            )
        elif options["accelerator"] == "cpu" and fine_tunes and cpu_has_bfloat16():
            options["precision"] = "bf16-mixed"
    return options


def _with_folds(plan: Plan, corpus: Corpus, *, is_fixed_mlp: bool) -> Plan:
    """Where the user's validation rows back the promise, the folds only tune, and one model is enough."""
    only_tunes = corpus.was_given("held_out")
    # If more folds follow, the first stops as soon as it stalls, without lowering the rate, to save time.
    first = plan.for_fold(stopping=plan.stopping and (_UNTIL_STALLED if only_tunes else _FIRST_OF_FOLDS))
    if is_fixed_mlp:
        first = replace(first, epochs=math.ceil(0.4 * plan.epochs))
    callbacks = as_list(plan.trainer.get("callbacks"))
    shaping = [deepcopy(x) for x in callbacks if isinstance(x, EarlyStopping | WeightAveraging)]
    others = [x for x in callbacks if not isinstance(x, EarlyStopping)]
    return replace(
        plan,
        trainer=plan.trainer | {"callbacks": others},
        first_fold=replace(first, trainer=first.trainer | {"callbacks": shaping}),
        fold_models=1 if only_tunes or is_fixed_mlp else corpus.fold_count,
    )


def _one_or_all(names: list[str] | None) -> Any:
    return names[0] if names and len(names) == 1 else names


def _record(settings: Settings, corpus: Corpus, choices: _Choices, plan: Plan) -> dict[str, Any]:
    record = deepcopy(settings.record)
    for key, value in choices.chosen.items():
        group, name = key.split(".")
        record.setdefault(group, {})[name] = value
    length = f"for {plan.epochs} epochs" if plan.epochs > 1 else "for one epoch"
    if plan.stopping:
        until = (
            "as long as the first fold did" if plan.first_fold else "until the validation rows stop improving"
        )
        length = f"{until}, for at most {plan.epochs} epochs"
    stages = [f"It trains {length}."]
    if plan.frozen:
        stages = [
            "It trains the frozen model first, and keeps that unless it is beaten.",
            f"It fine-tunes {length}.",
        ]
    if plan.first_fold:
        stages = [
            f"It validates on {plan.fold_models} of {corpus.fold_count} folds.",
            f"The last model trains on all rows, {length}.",
        ]
    device = {key: str(plan.trainer[key]) for key in ("accelerator", "precision")}
    rate = "held, then lowered to zero"
    if plan.scheduler:
        rate = settings.record.get("scheduler", {}).get("_target_") or SCHEDULERS["linear"]["_target_"]
    return record | {"plan": {"stages": stages, "schedule": rate, **device, "chosen": choices.chosen}}
