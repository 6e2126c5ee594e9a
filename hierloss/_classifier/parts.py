"""Methods and encoders by their keys, as model folders and checkpoints name them."""

from collections.abc import Mapping
from typing import Any, TypeVar

from hierloss._core.hierarchy import Hierarchy
from hierloss.methods import _METHODS, Method

FORMAT = 1  # of model folders and checkpoints alike

T = TypeVar("T")


def check_format(version: object, source: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{source} was not saved by hierloss: its format is {version!r}")
    if version > FORMAT:
        raise ValueError(f"{source} has format {version}, and this hierloss reads up to {FORMAT}; upgrade it")


def key_of(part: object, classes: Mapping[str, type]) -> str | None:
    """The key of `part`'s own class, or None for a class of the user's."""
    return next((key for key, cls in classes.items() if type(part) is cls), None)


def class_of(key: str, classes: Mapping[str, T]) -> T:
    if key not in classes:
        raise ValueError(f"{key!r} is unknown to this version of hierloss, which has {', '.join(classes)}")
    return classes[key]


def describe_method(method: Method) -> dict[str, Any]:
    return {"name": key_of(method, _METHODS), "in_features": method.in_features, "options": method.options}


def rebuild_method(description: dict[str, Any], tree: Hierarchy) -> Method:
    return class_of(description["name"], _METHODS)(description["in_features"], tree, **description["options"])
