"""A taxonomy file into a `Hierarchy`."""

from hierloss._core.hierarchy import Hierarchy
from hierloss.io._source import File, Source


def read_hierarchy(
    file: File, *, kind: str | None = None, keep_parent: str | None = None, internal_labels: bool = False
) -> Hierarchy:
    """Read a list of paths, or of edges separated by a space."""
    lines = [line.strip() for line in Source(file).open() if line.strip()]
    if kind == "edges" or not any(">" in line for line in lines):
        return Hierarchy.from_edges(map(str.split, lines), internal_labels=internal_labels)
    return Hierarchy.from_paths(lines, internal_labels=internal_labels)


def describe_taxonomy(file: File, **options: str) -> str:
    """The size of the tree in a file."""
    return repr(read_hierarchy(file, kind=options.get("kind")))
