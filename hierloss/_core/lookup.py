"""Labels into node ids."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property

from hierloss._core.nodes import Nodes
from hierloss._core.paths import Path, join_path, split_path


class Lookup:
    """Finds a node by its path, then by its code, then by a name that only it has."""

    def __init__(self, nodes: Nodes, root: int, sep: str) -> None:
        self.nodes, self.root, self.sep = nodes, root, sep
        self.names = nodes.titles or nodes.keys

    def path(self, node: int) -> Path:
        names = []
        while node != self.root:
            names.append(self.names[node])
            node = self.nodes.parents[node]
        return tuple(reversed(names))

    def find(self, label: str | Sequence[str]) -> int:
        if isinstance(label, tuple | list):
            if (node := self._walk([str(name).strip() for name in label])) is None:
                raise self._unknown(label, str(label[-1]))
            return node
        if not isinstance(label, str):
            raise TypeError(f"a label is a string or a tuple of names, got {label!r}; write a code as text")
        if not (text := label.strip()):
            raise ValueError(f"the label {label!r} is empty; the root is written ()")
        for node in (self._walk(split_path(text)), self._walk(split_path(text, self.sep))):
            if node is not None:
                return node
        if text in self._by_code:
            return self._by_code[text]
        match self._by_name.get(text):
            case None:
                raise self._unknown(label, split_path(text, self.sep)[-1])
            case [node]:
                return node
            case several:
                raise ValueError(
                    f"{label!r} names {len(several)} nodes, {self._quote(several)}; give its path"
                )

    def _walk(self, names: Sequence[str]) -> int | None:
        node = self.root
        for name in names:
            if (node, name) not in self._children:
                return None
            node = self._children[node, name]
        return node

    def _unknown(self, label: object, name: str) -> ValueError:
        nearest = [self._by_name[match][0] for match in get_close_matches(name, self._by_name)]
        hint = f"; the nearest are {self._quote(nearest)}" if nearest else ""
        return ValueError(f"{label!r} is no path, code or name in this tree{hint}")

    def _quote(self, nodes: Sequence[int]) -> str:
        return ", ".join(repr(join_path(self.path(node))) for node in nodes[:10])

    @cached_property
    def _children(self) -> dict[tuple[int, str], int]:
        places = enumerate(zip(self.nodes.parents, self.names, strict=True))
        return {place: node for node, place in places if node != self.root}

    @cached_property
    def _by_code(self) -> dict[str, int]:
        return {code: node for node, code in enumerate(self.nodes.keys)} if self.nodes.titles else {}

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        by_name: dict[str, list[int]] = {}
        for node, name in enumerate(self.names):
            by_name.setdefault(name, []).append(node)
        return by_name
