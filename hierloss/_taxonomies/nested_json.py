"""Taxonomies in JSON: nested names, objects with children, or rows of any other kind."""

import re
from collections.abc import Iterator
from typing import Any

from hierloss._core.nodes import join_path
from hierloss._settings import TaxonomyOptions, as_list
from hierloss._tables.source import Source
from hierloss._tables.spelling import quote_all, tidy
from hierloss._tables.table import cell_text, read_json
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import (
    MAX_NODES,
    Branches,
    Choice,
    Doubt,
    Links,
    Reading,
    Text,
    choose_language,
    in_language,
    too_large,
)
from hierloss._taxonomies.words import (
    CODE,
    DESCRIPTION,
    NAME,
    NOTE,
    PARENT,
    PATH,
    RANK,
    is_code,
    only_header_words,
    text_kind,
    words,
)

_CHILDREN = frozenset({"children", "childs", "child", "nodes", "items", "narrower", "subs", "kids"})
_LANGUAGE = re.compile("[a-z]{2}(-[A-Za-z]+)?")
_METADATA = frozenset({"version", "meta", "metadata", "schema", "license", "comment"})
_ASIDE = NOTE | PATH | PARENT | _METADATA | {"attributes", "aliases", "tags"}
_BELOW = "\0children"


def read_nested_json(source: Source, options: TaxonomyOptions) -> Reading | Grid:
    """The tree of nested JSON, or the grid of JSON that is a table."""
    values = [value for _, value in read_json(source)]
    value = _in_one_language(_unwrapped(values[0]) if len(values) == 1 else values, options.language)
    _gather_children(value, options)
    grid = None if options.kind == "json" else _as_grid(value)
    return _read_nested(value, options) if grid is None else grid


def _walk(value: Any) -> list[dict[str, Any]]:
    """Every object within a value."""
    found = [] if _is_scalar(value) else [value]
    for item in found:  # the list grows as it is walked
        if not _is_scalar(item) and len(item) > MAX_NODES:
            raise ValueError(too_large())
        found += (x for x in (item.values() if isinstance(item, dict) else item) if not _is_scalar(x))
    return [item for item in found if isinstance(item, dict)]


def _gather_children(value: Any, options: TaxonomyOptions) -> None:
    """Put each record's children under `_BELOW`. A key holds children by its name, or by naming records."""
    records = list(filter(_is_node, _walk(value)))
    ids = {_field(record, role) for record in records for role in (CODE, NAME)}
    lists: dict[str, list[Any]] = {}
    for key, held in (pair for record in records for pair in record.items() if not _is_scalar(pair[1])):
        if (
            words(key) & _CHILDREN
            or key.lower().startswith("sub")
            or (isinstance(held, list) and not words(key) & _ASIDE)
        ):
            lists.setdefault(key, []).extend(held if isinstance(held, list) else [held] * bool(held))
    named = [key for key in lists if words(key) & _CHILDREN or key.lower().startswith("sub")]
    nested = [
        key for key in lists if any(isinstance(x, dict) and (key in named or _is_node(x)) for x in lists[key])
    ]
    keys = nested + [key for key in named if key not in nested and (not nested or "id" not in key.lower())]
    plain = [key for key in lists if lists[key] and all(map(_is_scalar, lists[key]))]
    keys = keys or [key for key in plain if ids.issuperset(map(_text, lists[key]))]
    if options.kind == "json" and options.columns:
        keys = as_list(options.columns)
    elif not options.kind and not any(map(_says_parent, records)):
        if named and set(keys) - set(named):
            choices = [
                Choice({"kind": "json", "columns": x}, f"nested by {quote_all(x)}") for x in (keys, named)
            ]
            raise Doubt(f"the children of a node could be in {quote_all(keys)}", choices)
        if plain and not keys:
            choices = [Choice({"kind": "json", "columns": plain[:1]}, f"nested by {plain[0]!r}")]
            raise Doubt(
                f"{plain[0]!r} names no record, so it may not hold children",
                [*choices, Choice({"kind": "paths"}, "a flat list")],
            )
    for record in records:
        held = [record[key] for key in keys if not _is_scalar(record.get(key)) and record[key]]
        record[_BELOW] = [x for each in held for x in (each if isinstance(each, list) else [each])]


def _in_one_language(value: Any, wanted: str | None) -> Any:
    """`value`, with a text in place of each title or note such as `{"en": "Dog", "fr": "Chien"}`."""
    found = []
    for item in _walk(value):
        for key in item:
            if _is_by_language(item[key]) and (words(key) & NAME or text_kind(key)):
                found.append((item, key))
            if wanted:  # as in `name` and `name_fr`
                item[key] = item.get(f"{key}_{wanted}") or item[key]
    language = choose_language((tag for item, key in found for tag in item[key]), wanted)
    for item, key in found:
        item[key] = [*in_language(item[key].items(), language, or_any=True), ""][0]
    return value


def _is_by_language(value: Any) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    return bool(items) and all(_LANGUAGE.fullmatch(tag) and isinstance(text, str) for tag, text in items)


def _unwrapped(value: Any) -> Any:
    """The tree inside `{"version": 2, "categories": …}`, or the one long table among such keys."""
    held = [value]
    for item in held:  # the list grows as it is walked
        held += item.values() if isinstance(item, dict) else ()
    lists = [item for item in held if isinstance(item, list) and any(isinstance(x, dict) for x in item)]
    is_table = len(lists) == 1 and all(isinstance(x, dict) and not _holds_objects(x) for x in lists[0])
    if is_table and (len(lists[0]) > max(20, len(held)) or any(map(_says_parent, lists[0]))):
        return lists[0]
    if isinstance(value, dict) and any(words(key) & _METADATA and _is_scalar(value[key]) for key in value):
        inner = [item for key, item in value.items() if not _is_scalar(item) and not words(key) & _METADATA]
        if len(inner) == 1 and inner[0]:
            return inner[0]
    return value


def _as_grid(value: Any) -> Grid | None:
    """The rows of JSON that is a table rather than a nest, numbered by their place."""
    if isinstance(value, dict):
        inner = [item for key, item in value.items() if not _is_scalar(item) and key != _BELOW]
        if not inner and any(value.values()):  # {child: parent} or {code: title}
            titled = all(map(is_code, value)) and not any(is_code(_text(item)) for item in value.values())
            return _grid(list(value.items()), ["code", "title"] if titled else ["child", "parent"])
        if len(inner) == len(value) > 0 and all(isinstance(item, dict) and _is_node(item) for item in inner):
            value = [{"key": key} | item for key, item in value.items()]
        elif "nodes" in value and (edges := value.get("links") or value.get("edges")):
            value = edges
        elif len(value) == len(inner) == 1 and any(">" in _text(item) for item in inner[0]):
            value = inner[0]  # {"data": [paths or edges]}
    if not isinstance(value, list):
        return None
    if all(map(_is_scalar, value)):
        return _grid([[item] for item in value], [])
    if all(isinstance(item, list) and all(map(_is_scalar, item)) for item in value):
        return _grid(value, [])
    if all(isinstance(item, dict) for item in value):
        header = list(dict.fromkeys(key for item in value for key in item if key != _BELOW))
        nested = any(item.get(_BELOW) for item in value)
        linked = any(map(_says_parent, value)) and not any(map(_holds_objects, value))
        if (linked or not nested) and all(map(_is_row, value)):
            return _grid([[item.get(key) for key in header] for item in value], header)
    return None


def _read_nested(value: Any, options: TaxonomyOptions) -> Reading:
    """The tree of nested JSON. A single node at the top is the root."""
    tops = list(_entries(value))
    if all(isinstance(below, list | None) and all(map(_is_scalar, below or ())) for _, _, below, _ in tops):
        keys = {code or name for name, code, _, _ in tops}
        edges = [(code or name, _text(child)) for name, code, below, _ in tops for child in below or ()]
        linked = any(child != parent and child in keys for parent, child in edges)
        if options.kind == "edges" or (options.kind is None and linked):  # children have entries of their own
            links = Links(options)
            for name, code, _, _ in tops:
                links.add(0, None, code or name, title=name if code else "")
            for parent, child in edges:
                if not child:
                    raise ValueError(f"a name below {parent!r} is empty; every node needs one")
                links.add(0, parent, child)
            return Reading(links.nodes())
    name, code, below = tops[0][:3] if len(tops) == 1 and tops[0][2] else ("", "", value)
    tree = Branches(options, root=name or code)
    waiting, texts = [(0, below)], {}
    for node, below in waiting:  # the list grows as it is walked
        for name, code, more, fields in _entries(below):
            waiting.append((added := tree.add(0, node, name, code=code), more))
            if found := [text for text in _texts(fields) if text.text != name]:
                texts[tree.key(added)] = found
    return Reading(tree.nodes(), texts)


def _texts(fields: dict[str, Any]) -> Iterator[Text]:
    for key, value in fields.items():
        if kind := text_kind(key):
            listed = value if isinstance(value, list) else [value]
            yield from (Text(kind, tidy(text)) for text in listed if isinstance(text, str) and text.strip())


def _entries(value: Any) -> Iterator[tuple[str, str, Any, dict[str, Any]]]:
    """The name, the code, the children and the fields of each node in a value."""
    if isinstance(value, list):
        for item in value:
            yield from [(_text(item), "", None, {})] if _is_scalar(item) else _entries(item)
    elif isinstance(value, dict) and _is_node(value):
        name, code = _field(value, NAME), _field(value, CODE)
        name = name or _field(value, RANK | DESCRIPTION)
        if name or code:
            yield name or code, code, value.get(_BELOW), value
        else:
            yield from _entries(value.get(_BELOW))
    elif isinstance(value, dict):
        lists = any(isinstance(item, list) for item in value.values())
        for key, item in value.items():
            key = tidy(key)
            if isinstance(item, dict) and _is_node(item):
                title = _field(item, NAME) or (_field(item, DESCRIPTION) if is_code(key) else "")
                yield title or key, _field(item, CODE) or (key if title else ""), item.get(_BELOW), item
            elif isinstance(item, str) and item and (lists or is_code(key)):
                yield (key, "", [item], {}) if lists else (tidy(item), key, None, {})
            else:
                yield key, "", None if _is_scalar(item) else item, {}


def _is_node(item: dict[str, Any]) -> bool:
    """Whether an object's keys are fields of one node, rather than the names of several."""
    fields = NAME | CODE | DESCRIPTION | PARENT
    scalar = [key for key, value in item.items() if value is not None and value != "" and _is_scalar(value)]
    return (
        any(words(key) & fields for key in scalar if only_header_words(key) or key.islower())
        or (bool(scalar) and all(map(only_header_words, item)))
        or (isinstance(item.get("children"), list | dict) and all(map(only_header_words, item)))
    )


def _field(item: dict[str, Any], wanted: frozenset[str]) -> str:
    """The value of the shortest key that has one of these words, as text; empty if there is none."""
    keys = [k for k, v in item.items() if _is_scalar(v) and words(k) & wanted and not words(k) & PARENT]
    return _text(item[min(keys, key=lambda key: (len(words(key)), key))]) if keys else ""


def _says_parent(item: Any) -> bool:
    return isinstance(item, dict) and any(words(key) & PARENT for key in item)


def _holds_objects(item: dict[str, Any]) -> bool:
    """Whether a record has others within it, apart from those that describe it."""
    held = (
        x for key, each in item.items() if not (_is_scalar(each) or words(key) & _ASIDE) for x in _walk(each)
    )
    return any(map(_is_node, held))


def _is_row(item: dict[str, Any]) -> bool:
    return _is_node(item) or (len(item) > 1 and all(map(_is_scalar, item.values())))


def _grid(rows: list[Any], header: list[str]) -> Grid:
    return Grid.of([(line, list(map(_text, row))) for line, row in enumerate(rows, 1)], header)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _text(value: Any) -> str:
    return join_path(map(_text, value)) if isinstance(value, list) else tidy(cell_text(value))
