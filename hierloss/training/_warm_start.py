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
        parents, old_parents = new.parents.tolist(), old.parents.tolist()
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
    children = {
        place: node for node, place in enumerate(zip(old.parents.tolist(), old.names, strict=True)) if node
    }
    old_uses, new_uses = Counter(old.names), Counter(new.names)
    unique = {
        name: node for node, name in enumerate(old.names) if node and old_uses[name] == new_uses[name] == 1
    }
    sources = [0]
    for parent, name in zip(new.parents.tolist()[1:], new.names[1:], strict=True):
        sources.append(children.get((sources[parent], name), unique.get(name, -1)))
    return sources
