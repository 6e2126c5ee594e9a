"""Taxonomy files into a `Hierarchy` or a `LabelGraph`."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._settings import TaxonomyOptions, taxonomy_settings
from hierloss._taxonomies.taxonomy import read_taxonomy

__all__ = ["read_graph", "read_hierarchy"]


def read_hierarchy(
    file: str | PathLike[str],
    *,
    kind: str | None = None,
    keep_parent: str | None = None,
    internal_labels: bool = False,
    sep: str | None = None,
    columns: Sequence[str | int] | None = None,
    sheet: str | None = None,
    lengths: bool = True,
    format: str | None = None,
    encoding: str | None = None,
    language: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    split: str | None = None,
    header: int | None = None,
    skip: Sequence[int | str] | None = None,
    code: str | int | None = None,
    title: str | int | None = None,
    parent: str | int | None = None,
    level: str | int | None = None,
) -> Hierarchy:
    """The tree in a taxonomy file. Whatever is not given is guessed, and an unsure guess is a `ValueError`.

    `hierloss taxonomy FILE` shows the guesses. A column is given by its header, or by its number from 1.

    Args:
        file: A table, JSON, XML, SKOS, OWL, OBO, ClaML or Newick, compressed or not, with any suffix.
        kind: How a table's nodes nest: `"paths"`, `"levels"`, `"edges"`, `"parents"` or `"codes"`; or
            `"json"` or `"newick"`. Giving it also accepts a tree that looks unlikely.
        keep_parent: Which parent a node with several keeps, the `"first"` or the `"last"` in the file.
            By default such a file is refused.
        internal_labels: Whether any node may be a label, or only the leaves.
        sep: What separates the names in a path.
        columns: The only columns to read; levels from the top down. With `kind="json"`, the keys that
            hold children.
        sheet: The sheet of a workbook to read, or `"*"` for all, where each holds a branch.
        lengths: Whether to read edge lengths, or count every edge as 1.
        format: `"text"`, `"json"`, `"xml"`, `"turtle"`, `"rdfxml"`, `"jsonld"`, `"obo"`, `"claml"` or
            `"newick"`.
        encoding: That of the text, such as `"cp1250"`.
        language: That of the titles, such as `"fr"`; by default English, where the file has it.
        delimiter: The character between cells, or `"tab"` or `"none"`.
        quoting: `"double"`, `"spaced"`, `"backslash"` or `"none"`.
        split: How a line of one cell is cut: `"code"`, `"spaces"`, `"arrows"`, `"colon"`,
            `"outline"` or `"none"`.
        header: The line of the header, or 0 for none.
        skip: Lines to leave out, such as `[3, "10-12"]`.
        code: The column of codes. So too `title`, `parent` and `level`.
    """
    if keep_parent == "all":
        raise ValueError("a tree's node has one parent; read_graph keeps them all")
    given = {name: value for name, value in locals().items() if name not in ("file", "internal_labels")}
    return read_taxonomy(file, TaxonomyOptions(**given), internal_labels=internal_labels).tree


def read_graph(file: str | PathLike[str], **options: Any) -> LabelGraph:
    """The graph in a taxonomy file, with all parents of a node. It takes `read_hierarchy`'s options."""
    return read_taxonomy(file, taxonomy_settings({"keep_parent": "all"} | options)).graph
