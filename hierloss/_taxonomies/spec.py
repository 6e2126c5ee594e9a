"""How a taxonomy file is read, in which language, and what comes of reading it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from hierloss._core.nodes import Nodes
from hierloss._tables.spelling import quote, quote_all

INDENT = -1  # as `Spec.level`: the white space before a row's text
_FORMATS = {
    "json": "JSON",
    "newick": "Newick",
    "turtle": "Turtle",
    "rdfxml": "RDF/XML",
    "jsonld": "JSON-LD",
    "obo": "OBO",
    "claml": "ClaML",
    "xml": "XML",
}
Tagged = tuple[str | None, str]  # a language tag, if there is one, and a text


class Level(NamedTuple):
    """The columns of one level; it has at least one of the two."""

    code: int | None
    name: int | None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """How to read one file: its format and, for a table, the part of each column. Columns count from 0.

    Where an option of `read_hierarchy` sets a field, the two have the same name.
    """

    format: str
    encoding: str | None = None
    language: str | None = None
    sheet: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    split: str | None = None  # how a row of one cell is cut up; see `lines.SPLITS`
    header: int | None = None  # its line, or 0 for none; None where the format has no lines
    skip: tuple[int, ...] = ()  # the lines of titles and footnotes
    names: tuple[str, ...] = ()  # the header's cells

    kind: str | None = None  # how the nodes nest, where the format does not say
    code: int | None = None
    title: int | None = None  # for `paths` the path, and for `edges` the child
    parent: int | None = None
    level: int | None = None
    levels: tuple[Level, ...] = ()  # from the top down
    sep: str | None = None  # between the names of a path; None for a flat list
    length: int | None = None
    referred: int | None = None  # the column whose values stand in `parent`
    children: tuple[int, ...] = ()  # for `edges`, the columns of further children
    texts: tuple[tuple[int, str], ...] = ()  # columns of definitions and the like, each with its kind

    def __str__(self) -> str:
        """A line on the file and, for a table, one on its columns."""
        parts = [
            _FORMATS.get(self.format, self.format),
            self.encoding and f"encoding {self.encoding}",
            self.language and f"language {self.language}",
            self.sheet and f"sheet {quote(self.sheet)}",
            self.delimiter and f"delimiter {self.delimiter!r}",
            self.quoting not in (None, "double") and f"quoting {self.quoting}",
            self.split and f"split {self.split}",
            self.header is not None and (f"header on line {self.header}" if self.header else "no header"),
            self.skip and f"skip {line_ranges(self.skip)}",
        ]
        first = ", ".join(part for part in parts if isinstance(part, str) and part)
        if self.kind is None:
            return f"{first}."
        roles = [
            f"{role} {self.column(at)}"
            for role, at in (("code", self.code), ("title", self.title), ("length", self.length))
            if at is not None and not (role == "title" and self.kind == "edges")
        ]
        return f"{first}.\n{', '.join([f'Kind {self.kind}: {self.nesting}', *roles])}."

    @property
    def nesting(self) -> str:
        """How the nodes nest, in words for a message."""
        if self.kind == "codes":
            return "nested by the codes' digits"
        if self.kind == "paths":
            return f"paths with sep {self.sep!r}" if self.sep else "a flat list"
        if self.level is not None:
            by = "indentation" if self.level == INDENT else f"level {self.column(self.level)}"
            return f"nested by {by}"
        if self.levels:
            levels = (" with ".join(self.column(at) for at in pair if at is not None) for pair in self.levels)
            return f"nested by the columns {' > '.join(levels)}"
        child = f" above {self.column(self.title)}" if self.kind == "edges" else ""
        return f"nested by parent {self.column(self.parent)}{child}{' and the rest' * bool(self.children)}"

    @property
    def used(self) -> set[int | None]:
        """The columns that make the tree."""
        return {self.code, self.title, self.parent, self.level, *(at for pair in self.levels for at in pair)}

    def column(self, at: int | None) -> str:
        """A column's name for a message: its header, or else its number."""
        name = self.names[at] if at is not None and at < len(self.names) else ""
        return quote(name if len(name) <= 40 else name[:39] + "…") if name else f"column {(at or 0) + 1}"


class Text(NamedTuple):
    """A definition, note or synonym that a taxonomy gives for a node."""

    kind: str  # "definition", "note" or "synonym"
    text: str


@dataclass
class Reading:
    """The nodes that a reader found, and what else. Its dicts go by code, or else by path or unique name."""

    nodes: Nodes
    texts: dict[str, list[Text]] = field(default_factory=dict)
    retired: dict[str, str] = field(default_factory=dict)  # the titles of nodes that are marked as obsolete
    unused: list[int] = field(default_factory=list)  # the lines that gave no node and no text
    remarks: list[str] = field(default_factory=list)


def line_ranges(lines: Sequence[int]) -> str:
    """Ascending line numbers for a message, with each run as a range.

    >>> line_ranges([1, 2, 3, 7])
    '1-3, 7'
    """
    runs = [[line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    written = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(written[:8]) + ", …" * (len(written) > 8)


def option(name: str, *values: str) -> str:
    """An option as it is written in Python, on the command line and in a run.

    >>> option("keep_parent", "first", "last")
    'keep_parent to first or last (--keep-parent; in a run, data.taxonomy_options.keep_parent=)'
    """
    choices = f" to {' or '.join(values)}" if values else ""
    flag = "no-" * (values == ("false",)) + name.replace("_", "-")
    return f"{name}{choices} (--{flag}; in a run, data.taxonomy_options.{name}=)"


def two_readings(first: str, second: str, *kinds: str) -> ValueError:
    """The error for a file that could be read in two ways, which these `kinds` choose between."""
    return ValueError(f"either {first}, or {second}; set {option('kind', *kinds)} for the one or the other")


def choose_language(tags: Iterable[str | None], wanted: str | None) -> str | None:
    """The language to read, given a file's tags: the wanted one, or else English, or else the commonest."""
    uses = Counter(tag.lower() for tag in tags if tag)
    if wanted is None or not uses:
        commonest = max(sorted(uses), key=uses.__getitem__, default=None)
        has_english = any(_is_language(tag, "en") and 10 * uses[tag] > max(uses.values()) for tag in uses)
        return "en" if has_english else commonest
    if not any(_is_language(tag, wanted) for tag in uses):
        raise ValueError(
            f"its languages are {quote_all(sorted(uses), most=40)}; set {option('language')} to one"
        )
    return wanted


def in_language(texts: Iterable[Tagged], language: str | None, *, or_any: bool = False) -> list[str]:
    """The texts in that language, and then those in none. With `or_any`, the others follow."""

    def is_wanted(tag: str | None) -> bool:
        return bool(tag and language and _is_language(tag, language))

    ordered = sorted(texts, key=lambda pair: (not is_wanted(pair[0]), pair[0] or ""))
    return [text for tag, text in ordered if text and (or_any or not tag or is_wanted(tag))]


def _is_language(tag: str, language: str) -> bool:
    """Whether a tag is that language or a variant of it, as `en-GB` is of `en`."""
    return f"{tag}-".lower().startswith(f"{language}-".lower())
