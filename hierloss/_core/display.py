"""A tree for people to look at: as an outline, and as a picture."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hierloss._core.hierarchy import Hierarchy

_LISTED = (10, 3)  # the children in an outline, at the first and at the second level
_DRAWN = 20  # the most children of one node in a picture


def size_of(tree: "Hierarchy") -> str:
    """The numbers of nodes, leaves and levels, in a line."""
    weighted = bool((tree.lengths[tree.levels > 0] != 1).any())
    extras = ", with codes" * bool(tree.codes) + ", with edge lengths" * weighted
    return f"{len(tree):,} nodes with the root, {len(tree.leaves):,} leaves, height {tree.height}{extras}"


def coded_name(tree: "Hierarchy", node: int) -> str:
    """A node as `code – title`; by its path if the tree has no codes."""
    if not tree.codes:
        return tree.decode([node])[0]
    return " – ".join(dict.fromkeys([tree.codes[node], tree.names[node]]))


def outline(tree: "Hierarchy", *, whole: bool = False) -> str:
    """The tree's first branches, or all of them, with each level indented."""
    limits = [len(tree)] * tree.height if whole else _LISTED

    def branches(node: int, level: int) -> list[str]:
        below, indent = tree.children(node).tolist() if level < len(limits) else [], "  " * (level + 1)
        shown, lines = below and below[: limits[level]], []
        for child in shown:
            lines += [indent + _caption(tree, child, 100), *branches(child, level + 1)]
        return lines + [f"{indent}… and {len(below) - len(shown):,} more"] * (len(below) > len(shown))

    return "\n".join([f"{_caption(tree, tree.root, 100)} (root)".strip(), *branches(tree.root, 0)])


def plot(tree: "Hierarchy", top: int, depth: int, ax: Any) -> Any:
    """Draw `top` on the left, and each of `depth` levels below it in a column to the right."""
    from matplotlib import pyplot as plt

    captions: list[tuple[int, float, str]] = []  # column, row and text
    edges: list[tuple[int, float, float]] = []  # the parent's column and row, and the child's row
    rows = 0

    def place(text: str, children: list[int], column: int) -> float:
        """A childless node takes the next free row, and any other lies midway between its children."""
        nonlocal rows
        below = [place_node(child, column + 1) for child in children[:_DRAWN]]
        if len(children) > _DRAWN:
            below.append(place(f"… and {len(children) - _DRAWN:,} more", [], column + 1))
        row = (below[0] + below[-1]) / 2 if below else (rows := rows + 1)
        captions.append((column, row, text))
        edges.extend((column, row, child) for child in below)
        return row

    def place_node(node: int, column: int) -> float:
        children, text = tree.children(node).tolist(), _caption(tree, node, 36) or "(root)"
        if children and column == depth:
            return place(f"{text} (+{len(children):,})", [], column)
        return place(text, children, column)

    place_node(top, 0)
    columns = 1 + max(column for column, _, _ in captions)
    if ax is None:
        _, ax = plt.subplots(figsize=(3.4 * columns, 0.5 + 0.24 * rows), layout="constrained")
    for column, parent, child in edges:
        x = [column, column + 0.92, column + 0.92, column + 1]
        ax.plot(x, [parent, parent, child, child], color="#93a1b0", linewidth=0.8)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 2}
    for column, row, text in captions:
        ax.text(column, row, text, va="center", fontsize=8, bbox=box, parse_math=False)
    ax.set(xlim=(-0.02, columns), ylim=(rows + 0.7, 0.3))
    ax.axis("off")
    return ax.figure, ax


def _caption(tree: "Hierarchy", node: int, width: int) -> str:
    name = tree.names[node]
    code = f" [{tree.codes[node]}]" if tree.codes and tree.codes[node] != name else ""
    name = " ".join(name.split())
    caption = (name if len(name) <= width else name[: width - 1] + "…") + code
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], caption)
