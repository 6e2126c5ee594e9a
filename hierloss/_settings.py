"""Every setting of a run, with its type.

A setting that is None was not given. Where a run needs a value for it, `hierloss.training._plan` chooses
one. Hydra takes these classes as its structured configs and `hierloss.fit` fills them from its keywords, so
both mean the same. Nothing heavy is imported here.
"""

import glob
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")
SETTINGS_HEADING = "# The settings of a hierloss run"  # how a run's config.yaml starts
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SPLIT_OFF, _MOST_SPLIT_OFF = 0.1, 20_000  # the share of the rows that validate, or test, and their most
AUDIT_ROWS = 300  # in a review workbook
REQUEST_ROWS, REQUEST_BYTES = 1000, 2_000_000  # the most that the server takes at once
REQUEST_SECONDS = 10  # that it waits for a request's body
TAXONOMY_KINDS = ("paths", "levels", "edges", "parents", "codes", "json", "newick")


def as_list(things: Any) -> list[Any]:
    """A setting that may be None, one thing or a list."""
    if things is None:
        return []
    return list(things) if isinstance(things, list) else [things]


def shards(source: Any) -> list[Any]:
    """The files that a pattern such as `shards/*.parquet` stands for, in order; or else the source."""
    is_path = isinstance(source, str | os.PathLike)
    if not is_path or os.path.exists(name := os.path.expanduser(source)):  # noqa: PTH110, PTH111  (never raise)
        return [source]
    return sorted(glob.glob(name, recursive=True)) or [source]  # noqa: PTH207  (it may be absolute)


def _tuple_as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple | range) else value


def _at_least(least: float, group: str, settings: object, *names: str) -> None:
    """The settings that are there and not None must be `least` or more, and whole if that is an int."""
    kind, wanted = (Integral, "a whole number") if isinstance(least, int) else (Real, "a number")
    for name in names:
        value: Any = getattr(settings, name, None)
        if value is not None and not (isinstance(value, kind) and least <= float(value) < math.inf):
            raise ValueError(f"{group}{name} must be {wanted} from {least:g} up, got {value!r}")
        if value is not None:
            setattr(settings, name, type(least)(value))  # from NumPy's numbers, which some libraries refuse


def _one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(
            f"{name} is {value!r}; choose from {', '.join(repr(c) for c in choices if c is not None)}"
        )


def _check_text_options(settings: Any) -> None:
    _one_of("quoting", settings.quoting, None, "double", "spaced", "backslash", "none")
    try:
        b" ".decode(settings.encoding or "utf-8", "ignore")
    except LookupError:
        raise ValueError(f"encoding is {settings.encoding!r}; name one such as utf-8 or cp1252") from None


@dataclass
class TableOptions:
    """How to read a table of text. What is None is guessed."""

    encoding: str | None = None
    quoting: str | None = None

    def __post_init__(self) -> None:
        _check_text_options(self)


@dataclass
class TaxonomyOptions:
    """How to read a taxonomy file; see `hierloss.io.read_hierarchy`."""

    kind: str | None = None
    keep_parent: str | None = None
    sep: str | None = None
    columns: Any = None
    sheet: str | None = None
    lengths: bool = True
    format: str | None = None
    encoding: str | None = None
    language: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    split: str | None = None
    header: int | None = None
    skip: Any = None
    code: Any = None
    title: Any = None
    parent: Any = None
    level: Any = None

    @property
    def skipped_lines(self) -> list[int]:
        spans = [re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", str(item)) for item in as_list(self.skip)]
        if not all(spans):
            raise ValueError(f"skip is {self.skip!r}; give line numbers, or ranges such as 10-12")
        return [line for x in filter(None, spans) for line in range(int(x[1]), int(x[2] or x[1]) + 1)]

    def __post_init__(self) -> None:
        self.columns, self.skip = _tuple_as_list(self.columns), _tuple_as_list(self.skip)
        _check_text_options(self)
        _at_least(0, "", self, "header")
        formats = ("text", "json", "xml", "turtle", "rdfxml", "jsonld", "obo", "claml", "newick")
        _one_of("format", self.format, None, *formats)
        _one_of("split", self.split, None, "code", "spaces", "arrows", "colon", "outline", "none")
        if self.delimiter not in (None, "tab", "none") and (
            len(self.delimiter) != 1 or self.delimiter in '"\r\n'
        ):
            raise ValueError(f"delimiter is {self.delimiter!r}; give one character, or tab or none")
        _one_of("kind", self.kind, None, *TAXONOMY_KINDS)
        _one_of("keep_parent", self.keep_parent, None, "first", "last", "all")
        if self.sep is not None and not (isinstance(self.sep, str) and self.sep.strip()):
            raise ValueError(f"sep is {self.sep!r}; give the mark between the names of a path, such as '/'")


@dataclass
class DataSettings:
    """What every kind of data has."""

    kind: str
    val_fraction: float | None = None  # the share of the training rows that stands in for a missing `val`
    test_fraction: float | None = None  # and for a missing `test`
    split_seed: int = 0
    folds: int | None = None  # for out-of-fold validation; 0 for none
    batch_size: int | None = None  # per process
    num_workers: int = 0  # processes that prepare the training batches

    def __post_init__(self) -> None:
        _at_least(0.0, "data.", self, "val_fraction", "test_fraction")
        _at_least(0, "data.", self, "split_seed", "folds", "num_workers")
        if self.num_workers and not hasattr(os, "fork"):
            raise ValueError("data.num_workers needs a system that can fork a process, which Windows cannot")
        if self.folds == 1:
            raise ValueError("data.folds is 1; give 2 or more, or 0 to split validation rows off instead")
        _at_least(1, "data.", self, "batch_size")

    def shares(self, rows: int) -> tuple[float, float]:
        """Of so many training rows, those that stand in for a missing `val` and for a missing `test`."""
        usual = min(SPLIT_OFF, float(f"{_MOST_SPLIT_OFF / max(rows, 1):.1g}"))
        val, test = (usual if x is None else x for x in (self.val_fraction, self.test_fraction))
        return val, test

    @property
    def files(self) -> list[Any]:
        """All that is given to be read: paths, and from Python also tables."""
        splits = [f"{split}{part}" for split in ("train", "val", "test") for part in ("", "_labels")]
        keys = [*splits, "taxonomy", "concordance", "descriptions", "rulings"]
        given = [x for key in keys for x in as_list(getattr(self, key, None))]
        parts = [x for each in given for x in (each if isinstance(each, tuple) else [each])]
        return [file for part in parts for file in shards(part)]

    @property
    def has_sets(self) -> bool:
        """Whether a row's label is a set of nodes."""
        return bool(getattr(self, "label_sep", None) or getattr(self, "graph", False))


@dataclass
class DemoData(DataSettings):
    """ICD-10-CM inclusion terms of four chapters, labelled with their categories."""

    kind: str = "demo"
    label_names: bool = True


@dataclass
class FileData(DataSettings):
    """Rows of the user's. A split is one file or a list of them; from Python, also a DataFrame."""

    train: Any = None
    val: Any = None
    test: Any = None
    label: Any = None  # a column of paths, codes or names, or a list of one for each level
    taxonomy: Any = None  # None: the tree of the labels of all splits
    partial_labels: bool = False  # whether an inner node as a label means "somewhere below", not "exactly"
    taxonomy_options: TaxonomyOptions = field(default_factory=TaxonomyOptions)
    nest_codes: Any = False  # true nests the labels' codes by their digits, and [2, 4] at these lengths
    label_sep: str | None = None  # what parts the labels of a row that has a set of them
    graph: bool = False  # whether a row has one label, in a taxonomy whose nodes may have several parents
    concordance: Any = None  # a table from the codes of an earlier edition to those of `taxonomy`
    edition: Any = None  # old or new, for files whose codes are in both; or a list with one for each file
    skip_invalid: bool = False  # whether to leave out the rows with a bad label, rather than refuse them
    encoding: str | None = None  # of the tables, and so is `quoting`; None: guessed
    quoting: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_text_options(self)
        if not isinstance(self.nest_codes, bool):
            self.nest_codes = as_list(_tuple_as_list(self.nest_codes))
            if not all(isinstance(length, Integral) and int(length) > 0 for length in self.nest_codes):
                raise ValueError(
                    f"data.nest_codes is {self.nest_codes!r}; give true, or lengths such as [2,4]"
                )
        if self.label_sep is not None and self.label_sep in ("", ">", self.taxonomy_options.sep):
            raise ValueError(
                f"data.label_sep is {self.label_sep!r}; give the mark between a row's labels, such as |"
            )
        if self.taxonomy_options.keep_parent == "all" and not self.has_sets:
            raise ValueError("keep_parent=all makes a graph, which needs data.graph=true or data.label_sep")
        if self.concordance is not None and self.taxonomy is None:
            raise ValueError("data.concordance needs data.taxonomy, the edition that it leads to")
        self.edition = _tuple_as_list(self.edition)
        if self.edition is not None and self.concordance is None:
            raise ValueError("data.edition needs data.concordance, which links the two editions")
        if any(edition not in ("old", "new") for edition in as_list(self.edition)):
            raise ValueError(f"data.edition is {self.edition!r}; give old or new, or a list of those")
        if self.nest_codes and self.taxonomy is not None:
            raise ValueError("data.nest_codes makes the tree from the labels; leave out data.taxonomy, or it")
        for name in ("concordance", "nest_codes", "partial_labels", "rulings") if self.has_sets else ():
            if (value := getattr(self, name, None)) is not None and value is not False:
                raise not_for_sets(f"data.{name}")


@dataclass
class TextData(FileData):
    """Tables of texts."""

    kind: str = "text"
    text: Any = None  # a column, or a list of columns to join
    categories: Any = None  # other columns to learn from, whose cells are categories
    numbers: Any = None  # and those whose cells are numbers
    label_names: bool = True  # whether a label's name, and what the taxonomy says of it, are training rows
    descriptions: Any = None  # a table of labels with their definitions, examples or synonyms
    non_answers: Any = None  # texts that say nothing, such as "n/a"; a row with one is always flagged
    rulings: Any = None  # a table of texts with their labels, which overrule the model and the archive


@dataclass
class FeatureData(FileData):
    """Numeric tables, .npy arrays or svmlight files."""

    kind: str = "features"
    columns: Any = None  # None: all but the label's
    train_labels: Any = None  # for .npy: a table with the label column, row for row
    val_labels: Any = None
    test_labels: Any = None


@dataclass
class EncoderSettings:
    """What every kind of encoder has."""

    kind: str

    def __post_init__(self) -> None:
        _at_least(0.0, "encoder.", self, "lr", "weight_decay", "words", "dropout", "typos")
        _at_least(0, "encoder.", self, "spelling")
        if (getattr(self, "typos", None) or 0) > 1:
            raise ValueError(f"encoder.typos is a share from 0 to 1, got {vars(self)['typos']!r}")
        _at_least(1, "encoder.", self, "components", "width", "depth")


@dataclass
class SpellingSettings(EncoderSettings):
    """A text's characters alone."""

    kind: str = "spelling"
    spelling: int | None = None  # the width of their features; beside a Hugging Face model, 0 for none
    typos: float | None = None  # the share of the training rows that an epoch sees mistyped
    names: bool | None = None  # whether a text's likeness to each label's titles is evidence


@dataclass
class TextEncoderSettings(SpellingSettings):
    """A Hugging Face model beside the characters; see `hierloss.encoders.TextEncoder`."""

    kind: str = "text"
    name: str | None = None
    freeze: bool | None = None
    revision: str | None = None
    max_length: int | None = None
    pooling: str | None = None
    prompt: str | None = None
    words: float | None = None
    dropout: float | None = None
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class LinearEncoderSettings(EncoderSettings):
    """Scaled numeric features, which makes the method a linear model."""

    kind: str = "linear"
    components: int | None = None  # sparse rows with more used columns are projected on this many directions


@dataclass
class MlpEncoderSettings(LinearEncoderSettings):
    """Scaled numeric features through hidden layers."""

    kind: str = "mlp"
    width: int | None = None
    depth: int | None = None
    dropout: float | None = None
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class ModuleSettings(EncoderSettings):
    """Those of a module of the user's, and of a built-in encoder that has no options."""

    kind: str = "own"
    freeze: bool | None = None  # True freezes all of it, and otherwise it stays as it is
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class MethodSettings:
    """A method by its key, and the optimiser's settings for its weights."""

    name: str
    lr: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        _at_least(0.0, "method.", self, "lr", "weight_decay", "label_smoothing")
        _at_least(0, "method.", self, "shortlist")


@dataclass
class HeadedSettings(MethodSettings):
    """Those of the methods that take the options of cross-entropy, and can have a hidden layer."""

    hidden: int | None = None  # its width; 0 for no such layer
    label_smoothing: float | None = None
    weight: Any = None  # "balanced", a weight for each of `tree.labels`, or a mapping from labels to weights


@dataclass
class CascadeSettings(HeadedSettings):
    """Those of the default method."""

    margin: float | None = None
    cross_entropy: float | None = None  # its share of the loss; 0 leaves the hinge alone
    shortlist: int | None = None  # the labels that a batch trains against, beside its own; 0 for all


@dataclass
class TrainerSettings:
    """The arguments of Lightning's Trainer for which hierloss has defaults of its own."""

    max_epochs: int | None = None  # None: until the validation rows stop improving
    accelerator: Any = "auto"  # CUDA if there is such a GPU, else the CPU; Apple's is mps
    devices: Any = 1
    num_nodes: int = 1
    strategy: Any = "auto"
    precision: Any = "auto"  # mixed on a GPU, and to fine-tune on a CPU that has bfloat16

    def __post_init__(self) -> None:
        _at_least(1, "trainer.", self, "max_epochs", "num_nodes")
        _one_of("trainer.precision", self.precision, "auto", "32-true", 32, "bf16-mixed", "16-mixed")

    @property
    def one_process(self) -> bool:
        one_device = self.devices in (1, "1") or (isinstance(self.devices, list) and len(self.devices) == 1)
        return one_device and self.num_nodes == 1


@dataclass
class RunSettings:
    """The settings that belong to no group."""

    seed: int = 0
    output_dir: str | None = None
    overwrite: bool = False  # replace an earlier run in output_dir
    resume: bool = False  # go on from the last epoch that the run in output_dir finished
    start_from: str | None = None  # a model folder whose encoder and nodes' weights to start from
    cache_dir: str | None = None  # for a frozen text encoder's vectors; None: the user's cache folder
    cache_gb: float = 2.0  # the most that they may take; 0 turns the cache off

    def __post_init__(self) -> None:
        _at_least(0, "", self, "seed")
        _at_least(0.0, "", self, "cache_gb")
        if self.resume and self.output_dir is None:
            raise ValueError("resume=true needs the run's folder, as in output_dir=runs/1")


@dataclass(kw_only=True)
class Settings(RunSettings):
    """All that a run is made from."""

    data: DataSettings
    encoder: EncoderSettings
    method: MethodSettings
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    # A `_target_` and its arguments. That is a dotted name or, from Python, whatever can be called.
    optimizer: dict[str, Any] = field(default_factory=lambda: dict(OPTIMIZERS["adamw"]))
    scheduler: dict[str, Any] = field(default_factory=lambda: dict(SCHEDULERS["auto"]))
    own_method: dict[str, Any] = field(default_factory=dict)  # likewise, where `method.name` is "own"
    given_encoder: Any = None  # a module, in place of the one that `encoder` would build
    trainer_arguments: dict[str, Any] = field(default_factory=dict)  # any others, such as `callbacks`
    record: dict[str, Any] = field(default_factory=dict)  # all this as plain values, as it was given


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """How a model is to answer. `Classifier.predict` describes each."""

    precision: float | None = None
    confidence_level: float = 0.9
    min_level: int = 1
    leaves_only: bool = False
    top_k: int = 0
    non_answers: str | Sequence[str] = ()
    uses_within: bool = False  # whether the rows come with nodes to stay within

    def __post_init__(self) -> None:
        for name, value in (("precision", self.precision), ("confidence level", self.confidence_level)):
            if value is not None and not 0 < value < 1:
                raise ValueError(f"the {name} must be between 0 and 1, such as 0.95; got {value}")
        if self.top_k < 0:
            raise ValueError(f"top-k must not be negative, got {self.top_k}")

    def check_for_sets(self) -> None:
        if self.min_level > 1 or self.leaves_only:
            raise not_for_sets("leaves_only" if self.leaves_only else "min_level")
        if self.uses_within:
            raise not_for_sets("within")


_NOT_FOR_SETS = {
    "data.concordance": "a split code means one of its parts, which a set cannot say",
    "data.nest_codes": "it is for one code a row; give the codes' tree as data.taxonomy",
    "data.partial_labels": "an inner node in a set says that none of its children applies",
    "data.rulings": "a model of sets looks no text up",
    "leaves_only": "a set's nodes lie at many depths",
    "method.cross_entropy": "it belongs to the softmax over a tree's labels",
    "method.label_smoothing": "it belongs to the softmax over a tree's labels",
    "method.margin": "it belongs to the softmax over a tree's labels",
    "method.weight": "it weighs a row by its one label",
    "min_level": "a set's nodes lie at many depths",
    "summary": "it counts each row in one branch",
    "within": "a set's nodes lie in many branches",
}


def not_for_sets(name: str) -> ValueError:
    """The error for what has a meaning only where a row has one label in a tree."""
    return ValueError(f"{name} does not apply to sets of labels, as {_NOT_FOR_SETS[name]}")


def check_min_level(min_level: int, height: int) -> None:
    if not 0 <= min_level <= height:
        raise ValueError(f"the minimum level must be from 1 to the tree's height, {height}; got {min_level}")


@dataclass
class ComparisonSettings:
    """What `hierloss compare` adds."""

    methods: list[str] | None = None  # None: six for a tree, and all for sets
    seeds: int = 3

    def __post_init__(self) -> None:
        _at_least(1, "", self, "seeds")
        if self.methods == []:
            raise ValueError("methods is empty; write, for instance, 'methods=[cascade,softmax]'")


DATA_DEFAULTS = {data.kind: data for data in (DemoData(), TextData(), FeatureData())}
# Saved models name their encoder by its key here, so a key is never changed or removed. The classes are
# given by name, since they load torch.
ENCODER_CLASSES = {
    "text": "hierloss.encoders._text:TextEncoder",
    "views": "hierloss.encoders._views:Views",
    "linear": "hierloss.encoders._numeric:LinearEncoder",
    "mlp": "hierloss.encoders._numeric:MlpEncoder",
    "ranks": "hierloss.encoders._numeric:RankEncoder",
}
ENCODER_PRESETS = {
    "multilingual": TextEncoderSettings(name="ibm-granite/granite-embedding-107m-multilingual"),
    "large": TextEncoderSettings(name="sentence-transformers/all-mpnet-base-v2"),
}
METHOD_RATES = {  # AdamW's rate and weight decay for each, where they are not given
    "cascade": (3e-3, 0.0),
    "ova_cascade": (3e-3, 0.0),
    "softmax": (3e-3, 0.0),
    "root": (0.0, 0.0),
    "flat_ova": (2e-2, 0.1),
    "hsvm_margin": (2e-2, 0.1),
    "hsvm_slack": (1e-2, 0.1),
    "plug_in": (2e-2, 0.1),
    "cs_cascade": (1e-2, 0.1),
    "bep_cascade": (2e-2, 0.1),
    "top_down": (1e-2, 0.3),
    "all_vs_all": (1e-2, 0.1),
    "ranking": (2e-2, 0.1),
    "own": (3e-3, 0.0),
}
METHOD_DEFAULTS = {name: MethodSettings(name) for name in METHOD_RATES} | {
    "cascade": CascadeSettings("cascade"),
    "ova_cascade": HeadedSettings("ova_cascade"),
    "softmax": HeadedSettings("softmax"),
}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adamw": {"_target_": "torch.optim.AdamW"},
    "adam": {"_target_": "torch.optim.Adam"},
    "sgd": {"_target_": "torch.optim.SGD", "momentum": 0.9},
}
SCHEDULERS: dict[str, dict[str, Any]] = {
    "auto": {"_target_": None},
    "linear": {"_target_": "transformers.get_linear_schedule_with_warmup"},
    "cosine": {"_target_": "transformers.get_cosine_schedule_with_warmup"},
    "constant": {"_target_": "transformers.get_constant_schedule_with_warmup"},
}


def encoder_defaults() -> dict[str, EncoderSettings]:
    """The settings of each `encoder.kind`. A run builds `views` and `ranks` itself, where they suit."""
    plain = [ModuleSettings(key) for key in (*ENCODER_CLASSES, "own") if key not in ("views", "ranks")]
    with_options = TextEncoderSettings(), SpellingSettings(), LinearEncoderSettings(), MlpEncoderSettings()
    return {settings.kind: settings for settings in (*plain, *with_options)}


def as_given(record: dict[str, Any]) -> dict[str, Any]:
    """A run's config.yaml without its plan's choices, but for any that have been edited since."""
    given = {key: dict(value) if isinstance(value, dict) else value for key, value in record.items()}
    for key, chosen in given.pop("plan", {}).get("chosen", {}).items():
        group, name = key.split(".")
        if given[group].get(name) == chosen:
            given[group][name] = None
    return given


def flattened(record: dict[str, Any], group: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= flattened(value, f"{group}{key}.") if isinstance(value, dict) else {f"{group}{key}": value}
    return flat


def choose(group: str, choices: dict[str, T], key: object) -> T:
    """The entry of one of the dictionaries above."""
    _one_of(group, key, *choices)
    return choices[str(key)]


def changed(group: str, defaults: T, options: Any, also: tuple[str, ...] = ()) -> T:
    """`defaults` with a mapping of `options` in their place. An error names `also` among those there are."""
    known = [setting.name for setting in fields(defaults)]  # type: ignore[arg-type]
    for name, value in dict(options or {}).items():
        if name not in known:
            raise ValueError(f"{group} has no option {name!r}; it has {', '.join([*also, *known])}")
        if isinstance(getattr(defaults, name), bool) or (name in ("freeze", "names") and value is not None):
            _one_of(name, value, True, False)
    return replace(defaults, **options or {})  # type: ignore[type-var]


def taxonomy_settings(options: Any) -> TaxonomyOptions:
    """From keywords of `read_hierarchy`."""
    return changed("taxonomy_options", TaxonomyOptions(), options)
