"""Trees in Newick notation."""

import re
from collections import Counter

from hierloss._settings import TaxonomyOptions
from hierloss._tables.source import Source
from hierloss._tables.spelling import quote, tidy
from hierloss._taxonomies.builders import MAX_DEPTH, Branches, edge_length, too_deep
from hierloss._taxonomies.spec import Reading
from hierloss._taxonomies.words import is_number

_QUOTED_OR_COMMENT = re.compile(r"'[^']*'|\[[^\]]*\]")


def is_newick(source: Source) -> bool:
    """Whether the text opens a bracket and either ends as a tree does or never gets back out of it."""
    head = _QUOTED_OR_COMMENT.sub("", "".join(source.head)).strip()
    if not head.startswith("("):
        return False
    first = head.splitlines()[0]
    return head.endswith(";") or first == head or first.count("(") > first.count(")")


def read_newick(source: Source, options: TaxonomyOptions) -> Reading:
    """An unnamed inner node is named after the first leaf of each of its branches, as in `(A, C)`."""
    import newick

    text = "".join(line.rstrip("\r\n") for line in source.lines()).strip()  # lines may break within a name
    depth = 0
    for bracket in re.findall(r"[()]", _QUOTED_OR_COMMENT.sub("", text)):
        if (depth := depth + (1 if bracket == "(" else -1)) > MAX_DEPTH:
            raise ValueError(too_deep(depth))
    try:
        if depth:
            raise ValueError("its brackets do not pair up")
        trees = newick.loads(text, strip_comments=True)
    except ValueError as error:
        raise ValueError(
            f"this is not valid Newick: {error}; put names with spaces or marks in 'quotes'"
        ) from None
    if len(trees) != 1:
        raise ValueError(f"it holds {len(trees)} trees; keep one")

    nodes = [trees[0]]
    for node in nodes:  # the list grows as it is walked
        nodes += node.descendants
    names = {node: tidy(node.unquoted_name or "") for node in nodes}
    inner, leaves = ([names[node] for node in nodes if node.is_leaf == leaf] for leaf in (False, True))
    if "" in leaves:
        raise ValueError("a leaf has no name; every leaf needs one")
    numbered = all(is_number(name.split("/")[0]) for name in inner if name)
    are_support_values = numbered and not all(map(is_number, leaves))
    first_leaf: dict[newick.Node, str] = {}
    for node in reversed(nodes):
        firsts = sorted(first_leaf[child] for child in node.descendants)
        first_leaf[node] = firsts[0] if firsts else names[node]
        if firsts and (are_support_values or not names[node]):
            names[node] = f"({', '.join(firsts[:2])}{', …' * (len(firsts) > 2)})" if node.ancestor else ""

    tree, ids = Branches(options, root=names[nodes[0]]), {nodes[0]: 0}
    for node in nodes:
        for name, uses in Counter(names[child] for child in node.descendants).items():
            if uses > 1:
                raise ValueError(f"{uses} children of one node are named {quote(name)}; rename all but one")
        for child in node.descendants:
            written = child._length  # noqa: SLF001  (its `length` is 0 where none is written)
            length = edge_length(written, names[child]) if options.lengths else 1.0
            ids[child] = tree.add(0, ids[node], names[child], length=length)
    return Reading(tree.nodes())
