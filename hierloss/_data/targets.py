"""Labels into a tree, and into node ids."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import Nodes, nodes_from_parents, nodes_from_paths
from hierloss._data.labels import Labels, path_of
from hierloss._data.problems import LabelCheck
from hierloss._tables.spelling import commonest, fold, quote
from hierloss._taxonomies.builders import checked_hierarchy
from hierloss._taxonomies.words import is_code


def encode_labels(labels: Labels, tree: Hierarchy) -> Tensor:
    """The node id of each row, internal nodes included."""
    (check := LabelCheck([labels], tree)).refuse()
    nodes = [check.nodes[label][0] for label in labels.distinct]
    return torch.tensor(nodes, dtype=torch.long)[torch.from_numpy(labels.index)]


def tree_from_labels(files: Sequence[Labels]) -> Hierarchy:
    """The tree of every label's path, with internal labels if a row has one.

    Names that differ only in case or spacing are one node, spelt as in most of its rows.
    """
    LabelCheck(files, None).refuse()
    spellings: dict[tuple[str, ...], Counter[str]] = {}
    ends = set()
    for labels in files:
        for path, rows in zip(map(path_of, labels.distinct), np.bincount(labels.index).tolist(), strict=True):
            ends.add(key := tuple(map(fold, path)))
            for level, name in enumerate(path, 1):
                spellings.setdefault(key[:level], Counter())[name] += rows
    if not ends:
        raise ValueError(f"{_names(files)}: there are no rows to take labels from")
    names = {key: commonest(uses) for key, uses in spellings.items()}
    spelt = ([names[key[:level]] for level in range(1, len(key) + 1)] for key in ends)
    nodes, _ = nodes_from_paths(spelt, ">")
    return _checked(nodes, files, any(key[:-1] in ends for key in spellings))


def tree_from_codes(files: Sequence[Labels], lengths: Sequence[int] | None) -> Hierarchy:
    """The tree in which each label is a code under its first characters, marks such as `.` not counting.

    `lengths` are those of the upper levels; by default, every length at which the codes part.
    """
    labels = {label for labels in files for label in labels.distinct}
    if odd := sorted(str(label) for label in labels if not (isinstance(label, str) and is_code(label))):
        raise ValueError(
            f"{_names(files)}: data.nest_codes needs codes for labels, and {quote(odd[0])} is none"
        )
    starts = {str(x): [str(x)[: at + 1] for at, c in enumerate(x) if c.isalnum()] for x in labels}
    if lengths is None:
        sizes = [
            len({x[:size][-1] for x in starts.values()}) for size in range(1, max(map(len, starts.values())))
        ]
        lengths = [at + 1 for at, size in enumerate(sizes) if [1, *sizes][at] < size < len(starts)]
    parents: dict[str, str | None] = {}
    for code, prefixes in sorted(starts.items()):
        upper = [x for size, x in enumerate(prefixes[:-1], 1) if size in lengths or x in starts]
        parents |= dict(zip([*upper, code], [None, *upper], strict=True))
    return _checked(nodes_from_parents(parents, titles={}), files, not labels.isdisjoint(parents.values()))


def _checked(nodes: Nodes, files: Sequence[Labels], internal_labels: bool) -> Hierarchy:
    try:
        return checked_hierarchy(nodes, internal_labels=internal_labels)
    except ValueError as error:
        raise ValueError(f"{_names(files)}: {error}") from None


def _names(files: Sequence[Labels]) -> str:
    return ", ".join(str(labels.file) for labels in files)
