"""Hydra overrides, as people type them, into checked settings."""

import math
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

_PACKAGE = Path(__file__).resolve().parents[1]
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_GROUPS = ("data", "encoder", "method", "trainer", "experiment")

# Values that are the user's own words, and so reach Hydra in quotes.
_COLUMNS = ("data.text", "data.label", "data.columns", "data.taxonomy_options.columns")
_NAMES = re.compile(
    r"output_dir|start_from|encoder\.name|data\.((train|val|test)(_labels)?|taxonomy(_options\.(sep|sheet))?)"
)
_COUNTS = ("seeds", "max_epochs", "batch_size", "num_nodes", "width", "depth", "components", "max_length")
_PRECISIONS = ("auto", "32-true", 32, "bf16-mixed", "16-mixed")


def compose_settings(overrides: Sequence[str], config: str = "config") -> dict[str, Any]:
    """The settings of one run, as plain values."""
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise ValueError(f"{override!r} is not KEY=VALUE; put a value with spaces in quotes")
        if override.lstrip("+").startswith("hydra.") and _key(override) != "hydra.searchpath":
            raise ValueError(f"{_key(override)} has no effect here; a run's folder is output_dir")
    choices = [
        override for override in overrides if _key(override) in _GROUPS or override.startswith("hydra.")
    ]
    defaults = _flatten(_compose(config, choices))
    for override in overrides:
        if override not in choices and not override.startswith(("+trainer.", "++trainer.")):
            _check_known(_key(override), defaults)
    settings = _compose(config, [_quoted(override) for override in overrides])
    values = _flatten(settings)
    for key, default in defaults.items():
        if key not in values:
            raise ValueError(f"{key} cannot be removed")
        _check_value(key, values[key], default)
    return settings


def compose_comparison(overrides: Sequence[str]) -> list[dict[str, Any]]:
    """The settings of a run for each of `methods`."""
    if any(_key(override) == "method" for override in overrides):
        raise ValueError("compare takes a list of methods, as in 'methods=[cascade,softmax]'")
    methods = compose_settings(overrides, "compare")["methods"]
    if not methods:
        raise ValueError("methods is empty; write, for instance, 'methods=[cascade,softmax]'")
    return [compose_settings([*overrides, f"method={method}"], "compare") for method in methods]


def _compose(config: str, overrides: list[str]) -> dict[str, Any]:
    try:
        with initialize_config_dir(str(_CONF), version_base="1.3"):
            return OmegaConf.to_container(compose(config, overrides), resolve=True)  # type: ignore[return-value]
    except (HydraException, OmegaConfBaseException) as error:
        message = re.split(r"Config search path|See https|\d\. To sweep", str(error.__cause__ or error))[0]
        raise ValueError(" ".join(message.split())) from error


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(override: str) -> str:
    key, _, value = override.partition("=")
    already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if value == "null" or already_quoted:
        return override
    if _key(override) in _COLUMNS and value.startswith("[") and value.endswith("]"):
        names = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*(?:,|$)""", value[1:-1])
        return f"{key}=[{','.join(_literal(''.join(name).strip()) for name in names)}]"
    return (
        f"{key}={_literal(value)}"
        if _key(override) in _COLUMNS or _NAMES.fullmatch(_key(override))
        else override
    )


def _literal(text: str) -> str:
    without_interpolation = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(without_interpolation, Quote.single).with_quotes()


def _flatten(settings: dict[str, Any], group: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{group}{key}.") if isinstance(value, dict) else {group + key: value}
    return flat


def _check_known(key: str, defaults: dict[str, Any]) -> None:
    if any(known == key or known.startswith(f"{key}.") for known in defaults):
        return
    if key.startswith("data.") and defaults["data.kind"] == "demo":
        hint = "for your own files, add data=text or data=features"
    elif near := get_close_matches(key, defaults, 1, 0.8) or [k for k in defaults if k.endswith(f".{key}")]:
        hint = f"did you mean {' or '.join(near)}?"
    elif key.startswith("trainer."):
        hint = f"write +{key}=… to pass it to Lightning's Trainer"
    else:
        of = f" those of method={defaults['method.name']}" if key.startswith("method.") else " them"
        hint = f"--show-config lists{of}"
    raise ValueError(f"there is no setting {key}; {hint}")


def _check_value(key: str, value: Any, default: Any) -> None:
    if key == "trainer.devices" or (value is None and default is None):  # Lightning checks the devices
        return
    if key == "trainer.precision":
        wanted, right = "auto, 32-true, bf16-mixed or 16-mixed", value in _PRECISIONS
    elif key.rpartition(".")[2] in _COUNTS:
        wanted, right = "a whole number from 1 up", type(value) is int and value > 0
    elif isinstance(default, bool):
        wanted, right = "true or false", isinstance(value, bool)
    elif isinstance(default, int) or key == "method.hidden":
        wanted, right = "a whole number from 0 up", type(value) is int and 0 <= value < 2**63
    elif isinstance(default, float):
        wanted, right = "a number from 0 up", type(value) in (int, float) and 0 <= value < math.inf
    elif isinstance(default, list):
        wanted, right = "a list, as in [a,b]", isinstance(value, list)
    else:
        wanted, right = "a name", bool(value) and isinstance(value, (str, list) if key in _COLUMNS else str)
    if not right:
        raise ValueError(f"{key} must be {wanted}, got {value!r}")
