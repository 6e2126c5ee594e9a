"""Methods by their key, as settings and saved models name them; and the key "own", a class of the user's."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import nn

from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss.methods._cascade import Cascade, OvaCascade, Softmax
from hierloss.methods._method import Method, Root
from hierloss.methods._rivals import (
    AllVsAll,
    BepCascade,
    CsCascade,
    FlatOva,
    HsvmMargin,
    HsvmSlack,
    PlugIn,
    Ranking,
    TopDown,
)
from hierloss.methods._sets import SetMethod

# A key is never changed or removed.
METHODS: dict[str, type[Method]] = {
    "cascade": Cascade,
    "ova_cascade": OvaCascade,
    "softmax": Softmax,
    "root": Root,
    "flat_ova": FlatOva,
    "hsvm_margin": HsvmMargin,
    "hsvm_slack": HsvmSlack,
    "plug_in": PlugIn,
    "cs_cascade": CsCascade,
    "bep_cascade": BepCascade,
    "top_down": TopDown,
    "all_vs_all": AllVsAll,
    "ranking": Ranking,
}
_SAVED: dict[str, Any] = METHODS | {"sets": SetMethod}


def method_key(method: nn.Module) -> str:
    return next((key for key, cls in _SAVED.items() if type(method) is cls), "own")


def describe_method(method: Any) -> dict[str, Any]:
    """Plain values for `rebuild_method`."""
    description = {"name": method_key(method), "in_features": method.in_features, "options": method.options}
    if description["name"] == "own":
        plain = {key: value for key, value in method.options.items() if _is_plain(value)}
        unsaved = sorted(method.options.keys() - plain.keys())
        description |= {"class": type(method).__name__, "options": plain, "unsaved": unsaved}
    return description


def rebuild_method(description: dict[str, Any], saved_labels: dict[str, Any], own: Any = None) -> Any:
    """`saved_labels` is the `to_dict` of its tree or graph. `own` is the user's class or method."""
    key, name = description["name"], description.get("class", "method")
    tree = (LabelGraph if key == "sets" else Hierarchy).from_dict(saved_labels)
    if key != "own":
        if key not in _SAVED:
            raise ValueError(f"{key!r} is unknown to this version of hierloss, which has {', '.join(_SAVED)}")
        if own is not None:
            raise ValueError(f"this model holds its own method, {key!r}; leave out method=")
        return _SAVED[key](description["in_features"], tree, **description["options"])
    if own is None:
        raise ValueError(
            f"this model's method is a {name} of your own, whose code is not saved; "
            "load it in Python, and pass its class as method="
        )
    if isinstance(own, nn.Module):
        method = deepcopy(own)
    else:
        options = description["options"] | getattr(own, "keywords", {})
        if lacking := [key for key in description.get("unsaved", ()) if key not in options]:
            raise ValueError(
                f"the method's option {lacking[0]!r} could not be saved; give it again, as in "
                f"method=functools.partial({name}, {lacking[0]}=…)"
            )
        method = build_own_method(own, description["in_features"], tree, options)
    if type(method).__name__ != description.get("class", type(method).__name__):
        warnings.warn(f"the model was trained with a {name}, not a {type(method).__name__}", stacklevel=3)
    return method


def build_own_method(cls: Callable[..., Any], in_features: int, tree: Any, options: dict[str, Any]) -> Method:
    """It remembers these options, whether or not its class passes them on to `Method`."""
    fits = issubclass(cls, Method) if isinstance(cls, type) else callable(cls)
    if not (fits and isinstance(method := cls(in_features, tree, **options), Method)):
        raise ValueError(
            f"a method of your own must be a subclass of hierloss.methods.Method, got {cls!r:.80}"
        )
    if method_key(method) == "own":
        method._options = options
    return method


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))
