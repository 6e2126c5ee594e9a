"""Every setting of a run, with its type and its default.

Hydra takes these classes as its structured configs and `hierloss.fit` fills them from its keywords, so
both have the same defaults. Nothing heavy is imported here.
"""

import math
import re
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")
SETTINGS_HEADING = "# The settings of a hierloss run"  # how a run's config.yaml starts
AUDIT_ROWS = 300  # in a review workbook
REQUEST_ROWS, REQUEST_BYTES = 1000, 2_000_000  # the most that the server takes at once
TAXONOMY_KINDS = ("paths", "levels", "edges", "parents", "codes", "json", "newick")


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
        self.columns, self.skip = (
            list(x) if isinstance(x, tuple | range) else x for x in (self.columns, self.skip)
        )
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
    val_fraction: float = 0.1  # the share of the training rows that stands in for a missing `val`
    test_fraction: float = 0.1  # and for a missing `test`
    split_seed: int = 0
    folds: int | None = None  # for out-of-fold validation; None: where the encoder is frozen; 0: never
    batch_size: int | None = None  # per process; None: 64 for fine-tuning, else 256

    def __post_init__(self) -> None:
        _at_least(0.0, "data.", self, "val_fraction", "test_fraction")
        _at_least(0, "data.", self, "split_seed", "folds")
        if self.folds == 1:
            raise ValueError("data.folds is 1; give 2 or more, or 0 to split validation rows off instead")
        _at_least(1, "data.", self, "batch_size")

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
    label: Any = "label"  # a column of paths, codes or names, or a list of one for each level
    taxonomy: Any = None  # None: the tree of the labels of all splits
    partial_labels: bool = False  # whether an inner node as a label means "somewhere below", not "exactly"
    taxonomy_options: TaxonomyOptions = field(default_factory=TaxonomyOptions)
    nest_codes: Any = False  # true nests the labels' codes by their digits, and [2, 4] at these lengths
    label_sep: str | None = None  # what parts the labels of a row that has a set of them
    graph: bool = (
        False  # whether the taxonomy may have several parents, and answers are sets, for one label a row
    )
    concordance: Any = None  # a table from the codes of an earlier edition to those of `taxonomy`
    skip_invalid: bool = False  # whether to leave out the rows with a bad label, rather than refuse them
    encoding: str | None = None  # of the tables, and so is `quoting`; None: guessed
    quoting: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_text_options(self)
        if not isinstance(self.nest_codes, bool):
            self.nest_codes = (
                list(self.nest_codes) if isinstance(self.nest_codes, tuple) else as_list(self.nest_codes)
            )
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
        if self.nest_codes and self.taxonomy is not None:
            raise ValueError("data.nest_codes makes the tree from the labels; leave out data.taxonomy, or it")


@dataclass
class TextData(FileData):
    """Tables of texts."""

    kind: str = "text"
    text: Any = "text"  # a column, or a list of columns to join
    categories: Any = None  # other columns to learn from, whose cells are categories
    numbers: Any = None  # and those whose cells are numbers
    label_names: bool = True  # whether a label's name, and what the taxonomy says of it, are training rows
    descriptions: Any = None  # a table of labels with their definitions, examples or synonyms
    non_answers: Any = None  # texts that say nothing, such as "n/a"; a row with one is always flagged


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
        if getattr(self, "typos", 0) > 1:
            raise ValueError(f"encoder.typos is a share from 0 to 1, got {vars(self)['typos']!r}")
        _at_least(1, "encoder.", self, "components", "width", "depth")


@dataclass
class SpellingSettings(EncoderSettings):
    """A text's characters alone."""

    kind: str = "spelling"
    spelling: int = 256  # the width of their features; beside a Hugging Face model, 0 leaves them out
    typos: float = 0.3  # the share of the training rows that an epoch sees mistyped


@dataclass
class TextEncoderSettings(SpellingSettings):
    """A Hugging Face model beside the characters; see `hierloss.encoders.TextEncoder`."""

    kind: str = "text"
    name: str = "sentence-transformers/all-MiniLM-L6-v2"
    freeze: bool = False
    revision: str | None = None
    max_length: int | None = None
    pooling: str = "auto"
    prompt: str | None = None
    words: float = 0.7
    dropout: float = 0.2
    lr: float = 1e-4
    weight_decay: float = 0.01


@dataclass
class LinearEncoderSettings(EncoderSettings):
    """Scaled numeric features, which makes the method a linear model."""

    kind: str = "linear"
    components: int = 1024  # sparse rows with more used columns are projected on this many directions


@dataclass
class MlpEncoderSettings(LinearEncoderSettings):
    """Scaled numeric features through hidden layers."""

    kind: str = "mlp"
    width: int = 512
    depth: int = 2
    dropout: float = 0.2
    lr: float = 3e-3
    weight_decay: float = 0.1


@dataclass
class OwnEncoderSettings(EncoderSettings):
    """A module of the user's; see `hierloss.encoders.Encoder`."""

    kind: str = "own"
    freeze: bool = False  # True freezes all of it, and False leaves it as it is
    lr: float | None = None  # None: 1e-4 if it holds a Hugging Face model, else 1e-3
    weight_decay: float = 0.01


@dataclass
class MethodSettings:
    """A method by its key, and AdamW's settings for it."""

    name: str
    lr: float = 3e-3
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _at_least(0.0, "method.", self, "lr", "weight_decay")


@dataclass
class HiddenMethodSettings(MethodSettings):
    """Those of a method that can have a hidden layer."""

    hidden: int | None = None  # its width; None: 512 on a frozen text encoder, else 0 for no such layer


@dataclass
class CascadeSettings(HiddenMethodSettings):
    """Those of the default method."""

    margin: float = 2.0
    cross_entropy: float = 0.5  # its share of the loss; 0 leaves the hinge alone


@dataclass
class TrainerSettings:
    """The arguments of Lightning's Trainer for which hierloss has defaults of its own."""

    max_epochs: int | None = None  # None: until the validation rows stop improving
    accelerator: Any = "auto"  # CUDA if there is such a GPU, else the CPU; Apple's is mps
    devices: Any = 1
    num_nodes: int = 1
    strategy: Any = "auto"
    precision: Any = "auto"  # mixed on a GPU, else 32-true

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
    given_encoder: Any = None  # a module, in place of the one that `encoder` would build
    trainer_arguments: dict[str, Any] = field(default_factory=dict)  # any others, such as `callbacks`
    record: dict[str, Any] = field(default_factory=dict)  # all this as plain values, for config.yaml


def check_answer_options(precision: float | None, confidence_level: float, top_k: int = 0) -> None:
    """Refuse those options of `predict` that no model could take."""
    for name, value in (("precision", precision), ("confidence level", confidence_level)):
        if value is not None and not 0 < value < 1:
            raise ValueError(f"the {name} must be between 0 and 1, such as 0.95; got {value}")
    if top_k < 0:
        raise ValueError(f"top-k must not be negative, got {top_k}")


def check_min_level(min_level: int, height: int) -> None:
    if not 0 <= min_level <= height:
        raise ValueError(f"the minimum level must be from 1 to the tree's height, {height}; got {min_level}")


@dataclass
class ComparisonSettings:
    """What `hierloss compare` adds."""

    methods: list[str] = field(
        default_factory=lambda: ["cascade", "ova_cascade", "softmax", "flat_ova", "plug_in", "top_down"]
    )
    seeds: int = 3

    def __post_init__(self) -> None:
        _at_least(1, "", self, "seeds")
        if not self.methods:
            raise ValueError("methods is empty; write, for instance, 'methods=[cascade,softmax]'")


DATA_DEFAULTS = {data.kind: data for data in (DemoData(), TextData(), FeatureData())}
ENCODER_DEFAULTS = {
    encoder.kind: encoder
    for encoder in (
        TextEncoderSettings(),
        SpellingSettings(),
        LinearEncoderSettings(),
        MlpEncoderSettings(),
        OwnEncoderSettings(),
    )
}
ENCODER_PRESETS = {
    "multilingual": TextEncoderSettings(name="ibm-granite/granite-embedding-107m-multilingual"),
    "large": TextEncoderSettings(name="sentence-transformers/all-mpnet-base-v2", lr=4e-5),
}
METHOD_DEFAULTS = {
    method.name: method
    for method in (
        CascadeSettings("cascade"),
        HiddenMethodSettings("ova_cascade"),
        HiddenMethodSettings("softmax"),
        MethodSettings("root", lr=0.0),
        MethodSettings("flat_ova", lr=2e-2, weight_decay=0.1),
        MethodSettings("hsvm_margin", lr=2e-2, weight_decay=0.1),
        MethodSettings("hsvm_slack", lr=1e-2, weight_decay=0.1),
        MethodSettings("plug_in", lr=2e-2, weight_decay=0.1),
        MethodSettings("cs_cascade", lr=1e-2, weight_decay=0.1),
        MethodSettings("bep_cascade", lr=2e-2, weight_decay=0.1),
        MethodSettings("top_down", lr=1e-2, weight_decay=0.3),
        MethodSettings("all_vs_all", lr=1e-2, weight_decay=0.1),
        MethodSettings("ranking", lr=2e-2, weight_decay=0.1),
    )
}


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
        if isinstance(getattr(defaults, name), bool):
            _one_of(name, value, True, False)
    return replace(defaults, **options or {})  # type: ignore[type-var]


def taxonomy_settings(options: Any) -> TaxonomyOptions:
    """From keywords of `read_hierarchy`. Whether inner nodes are labels is for the rows to say."""
    options = {key: value for key, value in dict(options or {}).items() if key != "internal_labels"}
    return changed("taxonomy_options", TaxonomyOptions(), options)


def as_list(things: Any) -> list[Any]:
    """A setting that may be None, one thing or a list."""
    if things is None:
        return []
    return list(things) if isinstance(things, list) else [things]
