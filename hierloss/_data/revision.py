"""What changed between two editions of a tree."""

from collections import Counter

import torch
from torch import Tensor

from hierloss._core.graph import coded_name
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._data.concordance import Concordance


class Revision:
    """The nodes of an old tree matched to those of a new one: by a concordance, else by `match_nodes`.

    Attributes:
        sources: For each new node its old id, or -1.
    """

    def __init__(self, old: Hierarchy, new: Hierarchy, concordance: Concordance | None = None) -> None:
        self._old, self._new, self.sources = old, new, match_nodes(old, new)
        self._became = {source: [node] for node, source in enumerate(self.sources) if source >= 0}
        if concordance and (old.codes or old.paths) != (new.codes or new.paths):
            for source in reversed(_below_root(old)):
                for node in (
                    found := concordance.successors(old.codes[source] if old.codes else old.paths[source])
                ):
                    self.sources[node], self._became[source] = source, found

    def carry(self, nodes: Tensor) -> Tensor:
        """Old nodes as new ones. A split one becomes what its parts share, and a dropped one its parent."""
        ancestors, parents = self._new.ancestors, self._old.parents.tolist()
        carried = [self._new.root] * len(self._old)
        for source in _below_root(self._old):
            paths = ancestors[self._became.get(source, [carried[parents[source]]])]
            carried[source] = int(paths[0, (paths == paths[0]).all(0)][-1])
        return torch.tensor(carried)[nodes]

    def changes(self) -> dict[str, list[str]]:
        """The nodes that were added, moved and dropped."""
        old, new, sources = self._old, self._new, self.sources
        parents, old_parents = new.parents.tolist(), old.parents.tolist()
        moved = [
            v for v in _below_root(new) if sources[v] >= 0 and sources[parents[v]] != old_parents[sources[v]]
        ]
        return {
            "added": [coded_name(new, node) for node, source in enumerate(sources) if source < 0],
            "moved": [coded_name(new, node) for node in moved],
            "dropped": [coded_name(old, node) for node in range(len(old)) if node not in self._became],
        }

    def describe(self) -> str:
        """The counts of the changes, and the first few of each kind."""
        changes = self.changes()
        stayed = len(self._new) - 1 - len(changes["added"]) - len(changes["moved"])
        counts = ", ".join(f"{len(names):,} {change}" for change, names in changes.items())
        lines = [f"Since the earlier model: {stayed:,} nodes stayed, {counts}."]
        for change, names in changes.items():
            lines += [f"  {change}: {name}" for name in names[:10]]
            lines += [f"  {change}: {len(names) - 10:,} more"] if len(names) > 10 else []
        return "\n".join(lines)


def match_nodes(old: Hierarchy, new: Hierarchy) -> list[int]:
    """For each new node its old id, or -1.

    Nodes match by code if both trees have codes. Otherwise they match by name: under matching parents, or
    anywhere if the name is unique in both trees.
    """
    sources = [old.root] * len(new)
    if old.codes and new.codes:
        by_code = {code: node for node, code in enumerate(old.codes)}
        for node in _below_root(new):
            sources[node] = by_code.get(new.codes[node], -1)
        return sources
    old_parents, parents = old.parents.tolist(), new.parents.tolist()
    old_uses, new_uses = Counter(old.names), Counter(new.names)
    named = [(node, old.names[node]) for node in _below_root(old)]
    children = {(old_parents[node], name): node for node, name in named}
    unique = {name: node for node, name in named if old_uses[name] == new_uses[name] == 1}
    for node in _below_root(new):
        name = new.names[node]
        sources[node] = children.get((sources[parents[node]], name), unique.get(name, -1))
    return sources


def _below_root(tree: Hierarchy) -> list[int]:
    """The other nodes, each after its parent."""
    return tables_of(tree).by_level[1:].tolist()
