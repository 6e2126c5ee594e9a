"""Between Hydra and the settings: their dataclasses as its configs, a composed config back into them, and
overrides as people type them into its grammar, which would trip over most file and column names.
"""

import os
import re
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hierloss._data.columns import Columns, as_names, open_rows
from hierloss._settings import (
    DATA_DEFAULTS,
    ENCODER_PRESETS,
    METHOD_DEFAULTS,
    OPTIMIZERS,
    SCHEDULERS,
    SETTINGS_HEADING,
    ComparisonSettings,
    RunSettings,
    Settings,
    TableOptions,
    TextData,
    TrainerSettings,
    as_list,
    choose,
    encoder_defaults,
    shards,
)
from hierloss._upgrade import given_settings

T = TypeVar("T")
# The keys whose values are the user's own words: those that can be a list, and those that cannot.
_LISTS = re.compile(
    r"data\.((train|val|test)(_labels)?|text|label|columns|categories|numbers|descriptions|non_answers|edition)"
    r"|data\.taxonomy_options\.(columns|skip)"
)
_NAMES = re.compile(
    r"output_dir|start_from|cache_dir|encoder\.(name|revision|prompt)|data\.(taxonomy|concordance|rulings|label_sep)"
    r"|data\.taxonomy_options\.(sep|sheet|delimiter|code|title|parent|level)"
)
_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|\[[^\]]*\]|[^,]+?)\s*(?:,|$)""")


def register() -> None:
    """Store the dataclasses; as plain dictionaries where the user may add keys of their own."""
    store = ConfigStore.instance().store
    store("run", asdict(RunSettings()), "schema")
    store("comparison", asdict(ComparisonSettings()), "schema")
    store("default", asdict(TrainerSettings()), "trainer")
    for name, data in DATA_DEFAULTS.items():
        store(name, data, "schema" if name == "features" else "data")  # see conf/data/features.yaml
    for name, encoder in (encoder_defaults() | ENCODER_PRESETS).items():
        store(name, {"_target_": "???", **asdict(encoder)} if name == "own" else encoder, "encoder")
    for name, method in METHOD_DEFAULTS.items():
        store(name, {"_target_": "???", **asdict(method)} if name == "own" else method, "method")
    for group, choices in (("optimizer", OPTIMIZERS), ("scheduler", SCHEDULERS)):
        for name, config in choices.items():
            store(name, config, group)


def primary_config(arguments: Namespace) -> str:
    """The name of the config to compose. A run's own config.yaml is laid over the defaults."""
    ours = "config" if arguments.command == "train" else "compare"
    name = (arguments.config_name or ours).removesuffix(".yaml")
    if not (arguments.config_dir and (file := arguments.config_dir / f"{name}.yaml").is_file()):
        return name
    if not (text := file.read_text(encoding="utf-8", errors="replace")).startswith(SETTINGS_HEADING):
        if arguments.config_name and name in ("config", "compare"):
            raise ValueError(f"hierloss's own {name}.yaml hides {file}; rename it, and give --config-name")
        return name
    anew = {key_of(override): override.partition("=")[2] for override in arguments.overrides}
    given = given_settings(text, yaml.safe_load(text), {})
    saved = _as_written({key: x for key, x in given.items() if key not in anew and x not in (None, {})})
    saved["output_dir"] = escaped(str(arguments.config_dir))  # which may have been moved
    if isinstance(saved.get("logger"), dict) and given.get("output_dir"):
        saved["logger"] = _following_output_dir(saved["logger"], escaped(given["output_dir"]))
    keys = {"data": "kind", "encoder": "kind", "method": "name"}
    groups = [{f"override {g}": saved[g].get(key, "own")} for g, key in keys.items() if g in saved]
    if "method" in anew:  # it keeps the options that were given, if it has them
        methods = [METHOD_DEFAULTS.get(name) for name in anew["method"].split(",")]
        kept = (key for key, x in given["method"].items() if key != "name" and x is not None)
        saved["method"] = {key: given["method"][key] for key in kept if all(hasattr(x, key) for x in methods)}
    ConfigStore.instance().store("saved_run", {"defaults": [ours, "_self_", *groups], **saved})
    return "saved_run"


def _following_output_dir(config: dict[str, Any], earlier: str) -> dict[str, Any]:
    """A logger's config, with the run's folder in place of the `earlier` one."""
    followed = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = _following_output_dir(value, earlier)
        elif isinstance(value, str) and key.endswith(("_dir", "_uri")):
            value = re.sub(rf"(^|:///){re.escape(earlier)}(?=/|$)", r"\1${output_dir}", value)
        followed[key] = value
    return followed


def to_settings(config: DictConfig, *, build: bool = True) -> Settings:
    """Typed and checked settings. With `build`, whatever has a `_target_` is instantiated too."""
    record: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    keys = {"encoder": record["encoder"].get("kind", "own"), "method": record["method"].get("name", "own")}
    groups: dict[str, Any] = {}
    for group, choices in (("encoder", encoder_defaults()), ("method", METHOD_DEFAULTS)):
        if (keys[group] == "own") != ("_target_" in record[group]):
            raise ValueError(f"for your own {group}, write {group}=own {group}._target_=MODULE.CLASS")
        defaults = choose(group, dict[str, Any](choices), keys[group])
        groups[group] = typed(defaults, record[group], group, others=keys[group] == "own")
        record[group] = vars(groups[group]) | record[group]
    settings = Settings(
        **vars(typed(RunSettings(), record, others=True)),
        **groups,
        data=typed(choose("data.kind", DATA_DEFAULTS, record["data"].get("kind")), record["data"], "data"),
        trainer=typed(TrainerSettings(), record["trainer"], "trainer", others=True),
        optimizer=record["optimizer"],
        scheduler=record["scheduler"],
        own_method=_beyond(groups["method"], record["method"]),
        record=record,
    )
    if build:
        _check_files(settings)
        _add_objects(settings)
    return settings


def typed(defaults: T, values: dict[str, Any], group: str = "run", *, others: bool = False) -> T:
    """`defaults` with `values`, whose keys and types OmegaConf checks. With `others`, unknown keys pass."""
    values = {key: value for key, value in values.items() if not others or hasattr(defaults, key)}
    try:
        return OmegaConf.to_object(OmegaConf.merge(defaults, _as_written(values)))  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        key = f"{group}.{error.full_key}".removeprefix("run.")
        raise ValueError(f"{key}: {str(error).splitlines()[0]}") from error


def _check_files(settings: Settings) -> None:
    """That a run's files are there and, for tables of texts, that they have its columns."""
    data, files = settings.data, dict[Path, str]()
    for key in ("train", "val", "test", "taxonomy", "concordance", "rulings"):
        names = [x for x in as_list(getattr(data, key, None)) if isinstance(x, str)]
        files |= {Path(shards(x)[0]).expanduser(): key for x in names}
    for file, key in files.items():
        if not file.exists():
            raise FileNotFoundError(f"there is no file {'that matches ' * ('*' in str(file))}{file}")
        is_table = key in ("train", "val", "test") and file.is_file()  # a pipe can be read only once
        if is_table and isinstance(data, TextData) and not settings.start_from:  # whose columns may serve
            columns = Columns(as_names(data.text or "text"), as_names(data.label or "label"), "text")
            open_rows(file, columns, TableOptions(data.encoding, data.quoting), labelled=True)


def _add_objects(settings: Settings) -> None:
    """Build the user's encoder, loggers and callbacks, and the trainer's other arguments."""
    import torch

    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # so that a `_target_` can be in a file of the working folder
    record = settings.record
    if settings.encoder.kind == "own":
        torch.manual_seed(settings.seed)
        settings.given_encoder = _built(_beyond(settings.encoder, record["encoder"]))
    arguments = _beyond(settings.trainer, record["trainer"])
    for key in ("logger", "callbacks"):
        if configs := _each([record.get(key), arguments.get(key)]):
            arguments[key] = configs
    settings.trainer_arguments = _built(arguments)
    settings.trainer.strategy = _built([settings.trainer.strategy])[0]


def _beyond(settings: object, values: dict[str, Any]) -> dict[str, Any]:
    """The values that are no fields of `settings`."""
    return {key: value for key, value in values.items() if not hasattr(settings, key)}


def _each(configs: Any) -> list[Any]:
    """The configs with a `_target_` in any nesting of lists and named entries."""
    if isinstance(configs, dict) and "_target_" not in configs:
        configs = list(configs.values())
    if isinstance(configs, list):
        return [config for entry in configs for config in _each(entry)]
    if isinstance(configs, dict | bool | None):  # `trainer.logger` may be true or false
        return [configs] if isinstance(configs, dict) else []
    raise ValueError(f"a logger or a callback needs a _target_, but there is none beside {configs!r}")


def _built(config: Any) -> Any:
    return instantiate(_as_written(config), _convert_="all")


def _as_written(value: Any) -> Any:
    """Values that are already resolved, kept from being resolved again."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    return escaped(value) if isinstance(value, str) else value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(override: str, *, sweep: bool) -> str:
    """The override with any names in quotes. In a sweep, commas separate choices unless they name a file.

    >>> quoted("data.train=[2024 (final).csv, 2025.csv]", sweep=False)
    "data.train=['2024 (final).csv','2025.csv']"
    >>> quoted("data.text=Größe,[a,b]", sweep=True)
    "data.text='Größe',['a','b']"
    """
    (written, equals, value), key = override.partition("="), key_of(override)
    if not equals and not override.startswith("~"):
        raise ValueError(f"{override!r} is not KEY=VALUE; put a value with spaces in quotes")
    if (
        not equals
        or not (_LISTS.fullmatch(key) or _NAMES.fullmatch(key))
        or (sweep and value.startswith("choice("))
    ):
        return override
    several = sweep and key != "output_dir" and value.strip(",") and not _exists(value)
    choices = _ITEM.findall(value) if several else [value]
    return f"{written}={','.join(_value(choice, lists=bool(_LISTS.fullmatch(key))) for choice in choices)}"


def literal(text: str) -> str:
    """`text` as a value that Hydra takes as it is, even if it looks like an interpolation."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _value(text: str, *, lists: bool) -> str:
    if text == "null" or _in_quotes(text):
        return text
    if lists and text.startswith("[") and text.endswith("]") and not _exists(text):
        return f"[{','.join(literal(x[1:-1] if _in_quotes(x) else x) for x in _ITEM.findall(text[1:-1]))}]"
    return literal(text)


def _in_quotes(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  (these never raise)
