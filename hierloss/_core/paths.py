"""Paths as text. A name that holds the separator is written with a backslash before it."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral

Path = tuple[str, ...]


def clean_name(name: object, *, within: object) -> str:
    """A node's name without its padding; `within` is the path or edge to quote if it is no name."""
    if isinstance(name, str):
        if stripped := name.strip():
            return stripped
        raise ValueError(f"{within!r} holds an empty name; every node needs one")
    if isinstance(name, Integral) and not isinstance(name, bool):
        return str(name)
    raise TypeError(f"{within!r} holds {name!r}, which is not a name; names are strings")


def split_path(text: str, sep: str = ">") -> Path:
    r"""The names in a written path, empty ones included.

    >>> split_path(r"Age > \> 65")
    ('Age', '> 65')
    """
    if "\\" not in text:
        return tuple(map(str.strip, text.split(sep)))
    names = re.split(rf"(?<!\\){re.escape(sep)}", text)
    return tuple(name.replace("\\" + sep, sep).strip() for name in names)


def join_path(names: Iterable[str]) -> str:
    """The inverse of `split_path`."""
    return " > ".join(name.replace(">", r"\>") for name in names)


def parse_path(path: str | Sequence[str], sep: str = ">") -> Path:
    """The checked names of a path given as a string or a tuple. A blank string is the root."""
    if isinstance(path, str):
        names: Sequence[str] = split_path(path, sep) if path.strip() else ()
    elif isinstance(path, tuple | list):
        names = path
    else:
        raise TypeError(f"{path!r} is not a path; write 'A > B' or ('A', 'B')")
    return tuple(clean_name(name, within=path) for name in names)
