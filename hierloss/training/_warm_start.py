"""Starting from a model of an earlier version of the taxonomy."""

from collections import Counter

import lightning as L
import torch

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss.methods import Method
from hierloss.methods._headed import HiddenLayer


class WarmStart(L.Callback):
    """Before the first step, gives the nodes that stayed or moved their weights from `old`."""

    def __init__(self, old: Method, new: Method) -> None:
        self.old, self.new = old, new
        self.sources = match_nodes(old.tree, new.tree)

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.global_step == 0:
            self.copy_weights()

    def copy_weights(self) -> None:
        if self.old.tree == self.new.tree:
            self.new.load_state_dict(self.old.state_dict())
            return
        for new, old in zip(self.new.children(), self.old.children(), strict=True):
            if isinstance(new, CascadeHead) and isinstance(old, CascadeHead):
                new.copy_nodes(old, torch.tensor(self.sources))
            elif isinstance(new, HiddenLayer):
                new.load_state_dict(old.state_dict())

    def describe(self) -> str:
        """What was added, moved and dropped."""
        old, new, sources = self.old.tree, self.new.tree, self.sources
        parents, old_parents = new._nodes.parents, old._nodes.parents
        kept = [node for node in range(1, len(new)) if sources[node] >= 0]
        changes = {
            "added": new.decode([node for node, source in enumerate(sources) if source < 0]),
            "moved": new.decode(
                [node for node in kept if sources[parents[node]] != old_parents[sources[node]]]
            ),
            "dropped": old.decode(sorted(set(range(len(old))) - set(sources))),
        }
        counts = ", ".join(f"{len(paths):,} {change}" for change, paths in changes.items())
        lines = [f"Since the earlier model: {len(kept) - len(changes['moved']):,} nodes stayed, {counts}."]
        for change, paths in changes.items():
            lines += [f"  {change}: {path}" for path in paths[:10]]
            lines += [f"  {change}: {len(paths) - 10:,} more"] if len(paths) > 10 else []
        return "\n".join(lines)


def match_nodes(old: Hierarchy, new: Hierarchy) -> list[int]:
    """For each new node its old id, or -1.

    Nodes match by code if both trees have codes. Otherwise they match by name: under matching parents, or
    anywhere if the name is unique in both trees.
    """
    if old.codes and new.codes:
        by_code = {code: node for node, code in enumerate(old.codes)}
        return [0, *(by_code.get(code, -1) for code in new.codes[1:])]
    uses, names = Counter(new.names), new.names
    sources = [0]
    for parent, name in zip(new._nodes.parents[1:], names[1:], strict=True):
        namesakes = old._lookup._by_name.get(name, [])
        elsewhere = namesakes[0] if len(namesakes) == uses[name] == 1 and namesakes[0] else -1
        sources.append(old._lookup._children.get((sources[parent], name), elsewhere))
    return sources
