"""Two editions of a taxonomy: labels carried over by a concordance, and what changed between the trees."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hierloss._core.graph import coded_name
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.nodes import join_path
from hierloss._data.labels import Label, Labels, Matcher, Number, path_of, read_labels
from hierloss._data.targets import LabelCheck, spanning_tree
from hierloss._tables.reading import as_table
from hierloss._tables.spelling import as_number, by_number, fold, quote, quote_all
from hierloss._tables.table import Table
from hierloss._taxonomies.words import is_code, words

_OLD, _NEW = {"old", "from", "source", "previous", "former"}, {"new", "to", "target", "current", "revised"}


class OneOf(tuple[str, ...]):
    """In place of a label, the leaves into which its code was split. It reads as the first part's path."""

    nodes: tuple[int, ...]


class Concordance:
    """A table with a row for each pair of an old label and a new one. A label that it lacks stays as it is.

    Attributes:
        notes: How it was read, and what it did to each file.
    """

    def __init__(self, source: Any, tree: Hierarchy) -> None:
        table = as_table(source, "the concordance")
        self._tree, self._matcher, self._rows = tree, Matcher(tree), Counter[str]()
        old, new = _columns(table, self._matcher)
        table = table.take(
            np.flatnonzero(list(map(all, zip(table.texts([old]), table.texts([new]), strict=True))))
        )
        labels = read_labels(table, [new])
        (check := LabelCheck([labels], tree)).refuse(f"The concordance's {new!r} must be in data.taxonomy.")
        self._targets: dict[str, set[int]] = {}
        self._spelt: dict[str, str] = {}
        for code, at in zip(table.texts([old]), labels.index, strict=True):
            self._targets.setdefault(_key(code), set()).add(check.nodes[labels.distinct[at]][0])
            self._spelt[_key(code)] = code
        self._numbers = by_number(self._targets)
        self.notes = [f"Read {table.file} as a concordance from {old!r} to {new!r}."]

    def successors(self, label: Label) -> list[int]:
        """The nodes that an old label became; none if the table does not list it."""
        return sorted(self._targets.get(self._listed(label), ()))

    def carry(self, labels: Labels, edition: str | None = None) -> Labels:
        """A file's labels show its edition. If they do not, and it matters, `edition` must say."""
        became = [self.successors(label) for label in labels.distinct]
        now = [self._matcher.find(label) for label in labels.distinct]
        reached = set().union(*self._targets.values())
        cases = list(zip(labels.distinct, became, now, strict=True))
        only_old = [label for label, new, same in cases if new and not same]
        only_new = [label for label, new, same in cases if not new and reached.intersection(same)]
        reused = [label for label, new, same in cases if new and same and same[0] not in new]
        if only_old and only_new and reused:
            retired, added, both = (quote(join_path(path_of(x[0]))) for x in (only_old, only_new, reused))
            raise ValueError(
                f"{labels.file} has labels of both editions, such as {retired} and {added}, so {both} "
                "could mean either; put each edition's rows in a file of their own, or list unchanged "
                "codes in the concordance too"
            )
        if not (only_old or only_new) and edition == "new":
            self.notes.append(f"{labels.file} is left as it is, by data.edition.")
            return labels
        if not (only_old or only_new or edition) and reused:
            raise ValueError(
                f"{labels.file} has only labels that are in both editions, and "
                f"{quote(join_path(path_of(reused[0])))} means another thing in each; say which with "
                "data.edition=old or data.edition=new, or list each file's, as in 'data.edition=[old,new]'"
            )
        if only_new and not only_old:
            example = quote(join_path(path_of(only_new[0])))
            self.notes.append(
                f"{labels.file} is left as it is: it has the new {example}, and no retired label."
            )
            return labels

        uses, changed = np.bincount(labels.index).tolist(), Counter[bool]()
        for (label, new, same), rows in zip(cases, uses, strict=True):
            if new and new != same:
                self._rows[self._listed(label)] += rows
                changed[len(new) > 1] += rows
        self.notes.append(
            f"{labels.file} is taken to be in the earlier edition. Rows that get a new code: "
            f"{changed[False]:,}; one of several: {changed[True]:,}."
        )
        return replace(labels, distinct=[self._label(new) if new else label for label, new, _ in cases])

    def changes(self) -> list[str]:
        """A line for each label whose rows were carried over, the commonest first."""
        lines = []
        for key, rows in self._rows.most_common():
            parts = [coded_name(self._tree, node) for node in sorted(self._targets[key])]
            became = f"one of {'; '.join(parts)}" if len(parts) > 1 else parts[0]
            lines.append(f"{self._spelt[key]} became {became} (rows: {rows:,})")
        return lines

    def _label(self, nodes: list[int]) -> Label:
        if len(nodes) == 1:
            return self._tree.paths[nodes[0]]
        label = OneOf(self._tree.paths[nodes[0]])
        leaves = self._tree.leaves
        label.nodes = tuple(
            leaves[torch.isin(self._tree.ancestors[leaves], torch.tensor(nodes)).any(1)].tolist()
        )
        return label

    def _listed(self, label: Label) -> str:
        """A label is listed by its path, by its last name, or by the code that this starts with."""
        path = path_of(label) or ("",)
        start = path[-1].partition(" ")[0]
        ways = (_key(x) for x in [join_path(path), path[-1], *([start] if is_code(start) else [])])
        if isinstance(label, Number) and (codes := self._numbers.get(as_number(label))):
            if codes[1:]:
                raise ValueError(
                    f"the label {label} is stored as a number, so it could be any of the concordance's "
                    f"{quote_all(codes)}; store the labels as text"
                )
            return codes[0]
        return next((key for key in ways if key in self._targets), "")


def _key(label: str) -> str:
    return re.sub(r"^([0-9]{3,})\.0$", r"\1", fold(join_path(path_of(label))))


def _columns(table: Table, matcher: Matcher) -> tuple[str, str]:
    """The columns of the old labels and of the new: by their headers, else by which fits the taxonomy."""
    cells = {name: set(table.texts([name])) - {""} for name in table.header}
    coded = [name for name, values in cells.items() if 2 * sum(map(is_code, values)) > len(values)]
    if len(pair := coded if len(coded) > 1 else table.header) != 2:
        raise ValueError(
            f"{table.file} needs one column of old labels and one of new ones, and has "
            f"{quote_all(pair)}; keep those two"
        )
    if any(is_code(name) and matcher.find(name) for name in pair):
        raise ValueError(
            f"{table.file} starts with the labels {quote_all(pair)}; add a header, such as old,new"
        )

    def newness(name: str) -> tuple[int, float, str]:
        said = bool(words(name) & _NEW) - bool(words(name) & _OLD)
        fitting = sum(bool(matcher.find(value)) for value in cells[name]) / max(len(cells[name]), 1)
        return said, fitting, max(re.findall(r"\d+", name), default="")

    if newness(pair[0]) == newness(pair[1]):
        raise ValueError(
            f"{table.file}: either of {quote_all(pair)} could be the old labels; name them old and new"
        )
    old, new = sorted(pair, key=newness)
    return old, new


class Revision:
    """The nodes of an old tree matched to those of a new one: by a concordance, else by `match_nodes`.

    Graphs are matched by their spanning trees.

    Attributes:
        sources: For each new node its old id, or -1.
    """

    def __init__(self, before: Any, now: Any, concordance: Concordance | None = None) -> None:
        (old, old_ids), (new, self._new_ids) = spanning_tree(before), spanning_tree(now)
        self._old, self._new, self._sources = old, new, match_nodes(old, new)
        self._old_places = old_ids.argsort()
        self._became = {source: [node] for node, source in enumerate(self._sources) if source >= 0}
        if concordance and (old.codes or old.paths) != (new.codes or new.paths):
            for source in reversed(_below_root(old)):
                found = concordance.successors(old.codes[source] if old.codes else old.paths[source])
                for node in found:
                    self._sources[node], self._became[source] = source, found
        sources = torch.tensor(self._sources)
        self.sources = torch.where(sources < 0, -1, old_ids[sources])[self._new_ids.argsort()]

    def carry(self, nodes: Tensor) -> Tensor:
        """Old nodes as new ones. A split one becomes what its parts share, and a dropped one its parent."""
        ancestors, parents = self._new.ancestors, self._old.parents.tolist()
        carried = [self._new.root] * len(self._old)
        for source in _below_root(self._old):
            paths = ancestors[self._became.get(source, [carried[parents[source]]])]
            carried[source] = int(paths[0, (paths == paths[0]).all(0)][-1])
        return self._new_ids[torch.tensor(carried)[self._old_places[nodes]]]

    def changes(self) -> dict[str, list[str]]:
        """The nodes that were added, moved and dropped."""
        old, new, sources = self._old, self._new, self._sources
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
