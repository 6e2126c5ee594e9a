"""A tree in a few lines of text."""

from collections import Counter
from textwrap import shorten

from hierloss._core.hierarchy import Hierarchy

_SHOWN = (10, 3)  # how many children are listed at the first and the second level


def summarize(tree: Hierarchy) -> str:
    """The tree's size, a table of its levels and its first branches."""
    nodes, levels = tree._nodes, tree.levels.tolist()
    inner = set(nodes.parents)
    sizes = Counter(levels)
    leaves = Counter(level for node, level in enumerate(levels) if node not in inner)
    extras = ", with codes" * bool(nodes.titles) + ", with edge lengths" * (set(nodes.lengths[1:]) != {1.0})
    lines = [
        f"{len(tree):,} nodes with the root, {leaves.total():,} leaves, height {tree.height}{extras}",
        "",
    ]
    lines.append(f"{'level':>5} {'nodes':>10} {'leaves':>10}")
    lines += [f"{level:>5} {sizes[level]:>10,} {leaves[level]:>10,}" for level in range(1, tree.height + 1)]

    children: dict[int, list[int]] = {}
    for node in range(1, 1 + sizes[1] + sizes[2]):
        children.setdefault(nodes.parents[node], []).append(node)

    def name(node: int) -> str:
        key, title = nodes.keys[node], (nodes.titles or nodes.keys)[node]
        return shorten(title if key == title else f"{title} [{key}]", 100, placeholder="…")

    def branches(node: int, level: int) -> list[str]:
        below, indent = children.get(node, []), "  " * (level + 1)
        shown = below[: _SHOWN[level]] if below else []
        listed = [line for child in shown for line in [indent + name(child), *branches(child, level + 1)]]
        return listed + [f"{indent}… and {len(below) - len(shown):,} more"] * (len(below) > len(shown))

    return "\n".join([*lines, "", f"{name(0)} (root)".strip(), *branches(0, 0)])
