"""How large a tree from a file may be."""

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import Nodes

MAX_NODES = 5_000_000
MAX_DEPTH = 100


def too_deep(depth: int) -> str:
    return f"the tree is {depth:,} levels deep or more, and the limit is {MAX_DEPTH}; merge some levels"


def too_large() -> str:
    return f"the tree has more nodes than the limit of {MAX_NODES:,}; use a part of it"


def checked_hierarchy(nodes: Nodes, *, internal_labels: bool) -> Hierarchy:
    """The hierarchy of these nodes, refused before its tables are built if it is past a limit."""
    if len(nodes.keys) > MAX_NODES:
        raise ValueError(too_large())
    depth, node = 0, len(nodes.keys) - 1  # the last node is among the deepest
    while node:
        depth, node = depth + 1, nodes.parents[node]
    if depth > MAX_DEPTH:
        raise ValueError(too_deep(depth))
    return Hierarchy(nodes, internal_labels=internal_labels)
