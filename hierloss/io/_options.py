"""The options for reading a taxonomy, and how a message names them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from hierloss.io._spelling import quote_all

Kind = Literal["paths", "levels", "edges", "parents", "codes", "json", "newick"]
KeepParent = Literal["first", "last"]


@dataclass(frozen=True)
class Options:
    """See `read_hierarchy`."""

    kind: str | None = None
    keep_parent: str | None = None
    sep: str | None = None
    columns: Sequence[str] | None = None
    sheet: str | None = None
    lengths: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("kind", get_args(Kind)), ("keep_parent", get_args(KeepParent))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} is {value!r}; choose from {quote_all(choices)}")
        if self.sep is not None and not (isinstance(self.sep, str) and self.sep.strip()):
            raise ValueError(f"sep is {self.sep!r}; give the mark between the names of a path, such as '/'")


def option(name: str, *values: str) -> str:
    """An option as it is written in Python, on the command line and in a run.

    >>> option("keep_parent", "first", "last")
    'keep_parent to first or last (--keep-parent; in a run, data.taxonomy_options.keep_parent=)'
    """
    choices = f" to {' or '.join(values)}" if values else ""
    flag = "no-" * (values == ("false",)) + name.replace("_", "-")
    return f"{name}{choices} (--{flag}; in a run, data.taxonomy_options.{name}=)"
