"""The dataclasses of the settings as Hydra's configs, and a composed config back into those dataclasses."""

import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra.core.config_store import ConfigStore
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hierloss._cli.inputs import check_training_files
from hierloss._cli.overrides import escaped, key_of
from hierloss._settings import (
    DATA_DEFAULTS,
    ENCODER_DEFAULTS,
    ENCODER_PRESETS,
    METHOD_DEFAULTS,
    SETTINGS_HEADING,
    ComparisonSettings,
    RunSettings,
    Settings,
    TrainerSettings,
    choose,
)

T = TypeVar("T")


def register() -> None:
    """Store the dataclasses; as plain dictionaries where the user may add keys of their own."""
    store = ConfigStore.instance().store
    store("run", asdict(RunSettings()), "schema")
    store("comparison", asdict(ComparisonSettings()), "schema")
    store("default", asdict(TrainerSettings()), "trainer")
    for name, data in DATA_DEFAULTS.items():
        store(name, data, "schema" if name == "features" else "data")  # see conf/data/features.yaml
    for name, encoder in (ENCODER_DEFAULTS | ENCODER_PRESETS).items():
        store(name, {"_target_": "???", **asdict(encoder)} if name == "own" else encoder, "encoder")
    for name, method in METHOD_DEFAULTS.items():
        store(name, method, "method")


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
    chosen_anew = {key_of(override) for override in arguments.overrides}
    saved = {key: value for key, value in yaml.safe_load(text).items() if key not in chosen_anew and value}
    keys = {"data": "kind", "encoder": "kind", "method": "name"}
    groups = [{f"override {g}": saved[g].get(key, "own")} for g, key in keys.items() if g in saved]
    ConfigStore.instance().store("saved_run", {"defaults": [ours, "_self_", *groups], **_as_written(saved)})
    return "saved_run"


def to_settings(config: DictConfig, *, build: bool = True) -> Settings:
    """Typed and checked settings. With `build`, whatever has a `_target_` is instantiated too."""
    record: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    kind = record["encoder"].get("kind", "own")
    if (kind == "own") != ("_target_" in record["encoder"]):
        raise ValueError("for an encoder of your own, write encoder=own encoder._target_=MODULE.CLASS")
    settings = Settings(
        **vars(typed(RunSettings(), record, others=True)),
        data=typed(choose("data.kind", DATA_DEFAULTS, record["data"].get("kind")), record["data"], "data"),
        encoder=typed(
            choose("encoder.kind", ENCODER_DEFAULTS, kind), record["encoder"], "encoder", others=kind == "own"
        ),
        method=typed(
            choose("method.name", METHOD_DEFAULTS, record["method"].get("name")), record["method"], "method"
        ),
        trainer=typed(TrainerSettings(), record["trainer"], "trainer", others=True),
        record=record,
    )
    if build:
        check_training_files(settings.data)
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
