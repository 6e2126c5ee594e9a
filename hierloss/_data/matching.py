"""Labels as people write them, matched to the nodes of a tree."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.paths import join_path, split_path
from hierloss.io._grid import OTHER_MARKS
from hierloss.io._spelling import fold, lost_zero, nearest, quote, quote_all, same_number, tidy

Label = str | tuple[str, ...]
_CODE_AND_TITLE = re.compile(r"(\S+?)(?: ?[-–:.] | )(.+)")


class Matcher:
    """Finds a label as it is spelt, and failing that whatever its case and spacing."""

    def __init__(self, tree: Hierarchy) -> None:
        self.tree = tree
        self._exact = _Index(tree, tidy)

    def find(self, label: Label) -> list[int]:
        """Every node that the label could mean."""
        return self._exact.find(label) or self._loose.find(label)

    def explain(self, label: Label) -> str:
        """Why a label does not mean one node, and what to do."""
        written = quote(label if isinstance(label, str) else join_path(label))
        if nodes := self.find(label):
            paths = quote_all(self.tree.decode(nodes))
            return f"the label {written} names {len(nodes)} nodes, {paths}; give its whole path"
        steps = split_path(label) if isinstance(label, str) else label
        known = [*self._exact.codes, *self._exact.names]
        for step in steps:
            if step not in known and (code := same_number(step, known)):
                return f"the label {written} is not in the taxonomy, but {code!r} is; {lost_zero(step, code)}"
        hint = ""
        if near := nearest(steps[-1], known):
            node = (self._exact.codes.get(near) or self._exact.names[near])[0]
            path = quote(self.tree.decode([node])[0] or near)
            hint = f"; the nearest is {path if near in self._exact.names else f'{near!r} ({path})'}"
        return f"the label {written} is no path, code or name in the taxonomy{hint}"

    @cached_property
    def _loose(self) -> "_Index":
        return _Index(self.tree, fold)


class _Index:
    """The nodes by path, code and name, with every text passed through `key` first."""

    def __init__(self, tree: Hierarchy, key: Callable[[str], str]) -> None:
        self.key, self.parents = key, tree.parents.tolist()
        self.titles = list(map(key, tree.names))
        codes = list(map(key, tree.codes)) if tree.codes else self.titles
        self.root = {self.titles[0], codes[0]} - {""}
        self.names: dict[str, list[int]] = {}
        self.codes: dict[str, list[int]] = {}
        self.children: dict[tuple[int, str], list[int]] = {}
        for node in range(1, len(self.titles)):
            title, code = self.titles[node], codes[node]
            plain = title.removesuffix(f" ({code})") if tree.codes else title  # as siblings share it
            for name in {title, plain}:
                self.names.setdefault(name, []).append(node)
                self.children.setdefault((self.parents[node], name), []).append(node)
            if tree.codes:
                self.codes.setdefault(code, []).append(node)

    def find(self, label: Label) -> list[int]:
        steps = [self.key(step) for step in (split_path(label) if isinstance(label, str) else label)]
        if nodes := self._walk(steps) or (steps[0] in self.root and self._walk(steps[1:])):
            return nodes
        if not isinstance(label, str):
            return []
        text = self.key(label)
        found = self.codes.get(text) or self._by_name(text) or self._by_code_and_title(text)
        paths = (
            [self.key(step) for step in split_path(label.strip(m), m)] for m in OTHER_MARKS if m in label
        )
        return found or next(filter(None, map(self._walk, paths)), [])

    def _by_name(self, text: str) -> list[int]:
        """The nodes of this name. An only child that repeats its parent's name stands for both."""
        nodes = self.names.get(text, [])
        repeated = {self.parents[node] for node in nodes if self._is_only_child(node)}
        return [node for node in nodes if node not in repeated]

    def _is_only_child(self, node: int) -> bool:
        return (
            self.parents[max(node - 1, 1) : node + 2].count(self.parents[node]) == 1
        )  # siblings' ids adjoin

    def _walk(self, steps: Sequence[str]) -> list[int]:
        nodes = [0]
        for step in steps:
            named = [child for node in nodes for child in self.children.get((node, step), ())]
            coded = self.codes.get(step) or self._by_code_and_title(step)
            nodes = named or [child for child in coded if self.parents[child] in nodes]
        return nodes

    def _by_code_and_title(self, text: str) -> list[int]:
        both = _CODE_AND_TITLE.fullmatch(text)
        return [node for node in self.codes.get(both[1], ()) if self.titles[node] == both[2]] if both else []
