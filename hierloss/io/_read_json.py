"""Taxonomies in JSON: nested names, objects with children, or rows of any other kind."""

from collections.abc import Iterator
from typing import Any

from hierloss._core.nodes import Nodes
from hierloss._core.paths import join_path
from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._builders import Branches, Links
from hierloss.io._cells import cell_text
from hierloss.io._grid import Grid, grid_of
from hierloss.io._spelling import quote_all, tidy
from hierloss.io._words import is_code, only_header_words, words

_CHILDREN = frozenset({"children", "childs", "child", "nodes", "items", "narrower", "subs", "kids"})
_ABOUT = frozenset({"version", "meta", "metadata", "schema", "license", "comment"})


def unwrap(value: Any) -> Any:
    """The tree inside `{"version": 2, "categories": …}`."""
    if isinstance(value, dict) and any(words(key) & _ABOUT and _is_plain(value[key]) for key in value):
        inner = [item for key, item in value.items() if not _is_plain(item) and not words(key) & _ABOUT]
        if len(inner) == 1 and inner[0]:
            return inner[0]
    return value


def json_grid(value: Any) -> Grid | None:
    """The rows of JSON that is a table rather than a nest, numbered by their place."""
    if isinstance(value, dict):
        inner = [item for item in value.values() if not _is_plain(item)]
        if not inner and any(value.values()):  # {child: parent} or {code: title}
            titled = all(map(is_code, value)) and not any(is_code(_text(item)) for item in value.values())
            return _grid(list(value.items()), ["code", "title"] if titled else ["child", "parent"])
        if len(inner) == len(value) > 0 and all(isinstance(item, dict) and _is_node(item) for item in inner):
            value = [{"key": key} | item for key, item in value.items()]
        elif "nodes" in value and (edges := value.get("links") or value.get("edges")):
            value = edges
        elif len(inner) == 1 and any(map(_says_parent, inner[0])):
            value = inner[0]
        elif len(value) == len(inner) == 1 and any(">" in _text(item) for item in inner[0]):
            value = inner[0]  # {"data": [paths or edges]}
    if not isinstance(value, list):
        return None
    if all(map(_is_plain, value)):
        return _grid([[item] for item in value], [])
    if all(isinstance(item, list) and all(map(_is_plain, item)) for item in value):
        return _grid(value, [])
    if all(isinstance(item, dict) for item in value):
        header = list(dict.fromkeys(key for item in value for key in item))
        nested = any(_children_of(item) for item in value)
        linked = any(map(_says_parent, value)) and not any(map(_holds_objects, value))
        if (linked or not nested) and all(map(_is_row, value)):
            return _grid([[item.get(key) for key in header] for item in value], header)
    return None


def read_json(value: Any, options: TaxonomyOptions) -> Nodes:
    """The tree of nested JSON. A single node at the top is the root."""
    tops = list(_entries(value))
    if all(isinstance(below, list | None) and all(map(_is_plain, below or ())) for _, _, below in tops):
        keys = {code or name for name, code, _ in tops}
        edges = [(code or name, _text(child)) for name, code, below in tops for child in below or ()]
        linked = any(child != parent and child in keys for parent, child in edges)
        if options.kind == "edges" or (options.kind is None and linked):  # children have entries of their own
            links = Links(options)
            for name, code, _ in tops:
                links.add(0, None, code or name, title=name if code else "")
            for parent, child in edges:
                if not child:
                    raise ValueError(f"a name below {parent!r} is empty; every node needs one")
                links.add(0, parent, child)
            return links.nodes()
    name, code, below = tops[0] if len(tops) == 1 and tops[0][2] else ("", "", value)
    tree = Branches(options, root=name or code)
    waiting = [(0, below)]
    for node, below in waiting:  # the list grows as it is walked
        waiting += [(tree.add(0, node, name, code=code), more) for name, code, more in _entries(below)]
    return tree.nodes()


def _entries(value: Any) -> Iterator[tuple[str, str, Any]]:
    """The name, the code and the children of each node in a value."""
    if isinstance(value, list):
        for item in value:
            yield from [(_text(item), "", None)] if _is_plain(item) else _entries(item)
    elif isinstance(value, dict) and _is_node(value):
        name, code = _field(value, _words.NAME), _field(value, _words.CODE)
        name = name or _field(value, _words.RANK | _words.DESCRIPTION)
        if name or code:
            yield name or code, code if name else "", _children_of(value)
        else:
            yield from _entries(_children_of(value))
    elif isinstance(value, dict):
        lists = any(isinstance(item, list) for item in value.values())
        for key, item in value.items():
            key = tidy(key)
            if isinstance(item, dict) and _is_node(item):
                title = _field(item, _words.NAME) or (
                    _field(item, _words.DESCRIPTION) if is_code(key) else ""
                )
                yield title or key, _field(item, _words.CODE) or (key if title else ""), _children_of(item)
            elif isinstance(item, str) and item and (lists or is_code(key)):
                yield (key, "", [item]) if lists else (tidy(item), key, None)
            else:
                yield key, "", None if _is_plain(item) else item


def _is_node(item: dict[str, Any]) -> bool:
    """Whether an object's keys are fields of one node, rather than the names of several."""
    fields = _words.NAME | _words.CODE | _words.DESCRIPTION | _words.PARENT
    scalar = [key for key, value in item.items() if value is not None and value != "" and _is_plain(value)]
    return (
        any(words(key) & fields for key in scalar if only_header_words(key) or key.islower())
        or (bool(scalar) and all(map(only_header_words, item)))
        or (isinstance(item.get("children"), list | dict) and all(map(only_header_words, item)))
    )


def _field(item: dict[str, Any], vocabulary: frozenset[str]) -> str:
    keys = [
        k for k, v in item.items() if _is_plain(v) and words(k) & vocabulary and not words(k) & _words.PARENT
    ]
    return _text(item[min(keys, key=lambda key: (len(words(key)), key))]) if keys else ""


def _children_of(item: dict[str, Any]) -> Any:
    held = {key: value for key, value in item.items() if value and not _is_plain(value)}
    named = [key for key in held if words(key) & _CHILDREN or key.lower().startswith("sub")]
    aside = _words.NOTE | _words.PATH | _words.PARENT | _ABOUT | {"attributes", "aliases", "tags"}
    keys = named or [key for key in held if isinstance(held[key], list) and not words(key) & aside]
    if len(keys) > 1:
        keys = [key for key in keys if isinstance(next(iter(held[key])), dict)] or keys
    if len(keys) > 1:
        raise ValueError(f"the children of a node could be in {quote_all(keys)}; name their key 'children'")
    return held[keys[0]] if keys else None


def _says_parent(item: Any) -> bool:
    return isinstance(item, dict) and any(words(key) & _words.PARENT for key in item)


def _holds_objects(item: dict[str, Any]) -> bool:
    return any(isinstance(child, dict) for child in _children_of(item) or ())


def _is_row(item: dict[str, Any]) -> bool:
    return _is_node(item) or (len(item) > 1 and all(map(_is_plain, item.values())))


def _grid(rows: list[Any], header: list[str]) -> Grid:
    return grid_of([(line, list(map(_text, row))) for line, row in enumerate(rows, 1)], header)


def _is_plain(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _text(value: Any) -> str:
    return join_path(map(_text, value)) if isinstance(value, list) else tidy(cell_text(value))
