"""Taxonomies in JSON, and the records of XML: nested names, records with children, or the rows of a table."""

import re
from collections.abc import Iterator
from typing import Any

from hierloss._core.nodes import join_path
from hierloss._settings import TaxonomyOptions, as_list
from hierloss._tables.source import Source
from hierloss._tables.spelling import fold, quote_all, tidy
from hierloss._tables.table import cell_text, read_json
from hierloss._taxonomies import spec
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import Branches, Choice, Doubt, Links, Reading, Text
from hierloss._taxonomies.words import NOTES, Topic, is_code, only_header_words, says, text_kind, words

BELOW = "\0"  # the key under which a record's children are gathered
_CHILDREN = re.compile(r"(?i)^sub(?!j)|child|(\b|_)(nodes|items|narrower|kids|leaves|members)")
_METADATA = {"version", "meta", "metadata", "schema", "license", "comment", "attributes", "tags"}
_Entry = tuple[str, str, Any, dict[str, Any]]  # a node's name, code, children and fields


def read_value(source: Source, options: TaxonomyOptions) -> Any:
    """The part of a JSON file that holds the tree, in one language, with its records' children gathered."""
    values = [value for _, value in read_json(source)]
    value = _unwrapped(values[0]) if len(values) == 1 else values
    objects, wanted = _objects(value), options.language
    # A text may be written as {"en": "Dog", "fr": "Chien"}, or as `name` and `name_fr`.
    texts = [
        (x, key)
        for x in objects
        for key in x
        if _is_by_language(x[key]) and (says(key, "name") or text_kind(key))
    ]
    language = spec.choose_language((tag for item, key in texts for tag in item[key]), wanted)
    for item, key in texts:
        item[key] = [*spec.in_language(item[key].items(), language, or_any=True), ""][0]
    for item in objects if wanted else ():
        item.update({key: item[f"{key}_{wanted}"] for key in item if item.get(f"{key}_{wanted}")})
    keys = _keys_of_children(records := list(filter(_is_record, objects)), options)
    for record in records:
        record[BELOW] = [x for key in keys if not _is_scalar(record.get(key)) for x in as_list(record[key])]
    return value


def _objects(value: Any) -> list[dict[str, Any]]:
    """Every object within a value."""
    found = [] if _is_scalar(value) else [value]
    for item in found:  # the list grows as it is walked
        if len(item) > spec.MAX_NODES:
            raise ValueError(spec.too_large())
        found += (x for x in (item.values() if isinstance(item, dict) else item) if not _is_scalar(x))
    return [item for item in found if isinstance(item, dict)]


def _unwrapped(value: Any) -> Any:
    """The tree inside `{"version": 2, "categories": …}`, or the one table among such keys."""
    held = [value]
    for item in held:  # the list grows as it is walked
        held += item.values() if isinstance(item, dict) else ()
    lists = [item for item in held if isinstance(item, list) and any(isinstance(x, dict) for x in item)]
    is_alone = sum(isinstance(item, list) for item in held) == 1
    if len(lists) == 1 and (_names_parents(lists[0]) or (is_alone and len(lists[0]) > max(20, len(held)))):
        return lists[0]
    if isinstance(value, dict) and "nodes" in value and (edges := value.get("links") or value.get("edges")):
        return edges
    if isinstance(value, dict) and any(words(key) & _METADATA and _is_scalar(value[key]) for key in value):
        inner = [item for key, item in value.items() if not _is_scalar(item) and not words(key) & _METADATA]
        return inner[0] if len(inner) == 1 else value
    is_paths = len(held) == 2 and isinstance(held[1], list) and any(">" in _text(item) for item in held[1])
    return held[1] if is_paths else value


def _keys_of_children(records: list[dict[str, Any]], options: TaxonomyOptions) -> list[str]:
    """A key holds children if its name says so, or if its records have that key too."""
    if options.kind == "json" and options.columns:
        return as_list(options.columns)
    held: dict[str, list[Any]] = {}
    for key, value in (pair for record in records for pair in record.items() if not _is_scalar(pair[1])):
        is_aside = says(key, *NOTES, "path", "parent") or words(key) & _METADATA
        if _CHILDREN.search(key) or (isinstance(value, list) and not is_aside):
            held.setdefault(key, []).extend(as_list(value))
    nested = [key for key in held if any(isinstance(x, dict) for x in held[key])]
    ids = {name for record in records for name in code_and_name(record, options)}

    def is_sure(key: str) -> bool:
        if key not in nested:  # beside nested records, a list of their ids only repeats them
            return bool(_CHILDREN.search(key)) and not (nested and ids.issuperset(map(_text, held[key])))
        is_recursive = any(key in item for item in held[key] if isinstance(item, dict))
        return is_recursive or bool(_CHILDREN.search(key)) or says(f"{key} {re.sub('e?s$', '', key)}", "rank")

    keys = list(filter(is_sure, held))
    unsure = [key for key in nested or ([] if keys else held) if held[key] and key not in keys]
    if unsure and not (options.kind or _names_parents(records)):
        without = Choice({"kind": "json", "columns": keys}, f"nested by {quote_all(keys)}")
        choices = [
            Choice({"kind": "json", "columns": keys + unsure}, f"nested by {quote_all(keys + unsure)}")
        ]
        choices.append(without if keys else Choice({"kind": "paths"}, "a flat list"))
        raise Doubt(f"it is unclear whether {quote_all(unsure)} holds children", choices)
    return keys + unsure if options.kind == "json" else keys


def read_nested(value: Any, options: TaxonomyOptions) -> Reading | Grid:
    """The grid of a value that is a table, or else its tree. A single node at the top is the root."""
    if options.kind != "json" and (grid := _as_grid(value)):
        return grid
    tops = list(_entries(value, options))
    if all(isinstance(below, list | None) and all(map(_is_scalar, below or ())) for _, _, below, _ in tops):
        keys = {code or name for name, code, _, _ in tops}
        edges = [(code or name, _text(child)) for name, code, below, _ in tops for child in below or ()]
        are_ids = all(code for _, code, _, _ in tops) and len({child for _, child in edges}) < len(edges)
        linked = are_ids or any(child != parent and child in keys for parent, child in edges)
        if options.kind == "edges" or (options.kind is None and linked):  # children have entries of their own
            links = Links(options)
            for name, code, _, _ in tops:
                links.add(0, None, code or name, title=name if code else "")
            for parent, child in edges:
                if not child:
                    raise ValueError(f"a name below {parent!r} is empty; every node needs one")
                links.add(0, parent, child)
            return Reading(links.nodes())
    root = tops[0] if len(tops) == 1 and tops[0][2] else ("", "", value, {})
    found = [(0, root)]  # each entry, after the place of its parent in this list
    for at, (_, entry) in enumerate(found):  # the list grows as it is walked
        found += ((at, child) for child in _entries(entry[2], options))
    coded = {(code, name) for _, (name, code, _, _) in found if code}
    are_local = 4 * len({code for code, _ in coded}) < 3 * len(coded)  # they only tell siblings apart
    tree, nodes, texts = Branches(options, root=root[0]), [0], {}
    for up, (name, code, _, fields) in found[1:]:
        if are_local and code:
            code = tree.codes.get(nodes[up], [""])[0] + code
        nodes.append(node := tree.add(0, nodes[up], name, code=code))
        said = [(kind, _text(x)) for key in fields if (kind := text_kind(key)) for x in as_list(fields[key])]
        if said:
            texts[tree.key(node)] = [Text(kind, text) for kind, text in said if text not in ("", name)]
    remarks = ["Codes repeat, so each is joined to its parent's."] if are_local else []
    others = [{"code": key} for key in found[-1][1][3] if key != BELOW and options.code is None]
    return Reading(tree.nodes(), texts, remarks=remarks, others=others)


def _as_grid(value: Any) -> Grid | None:
    """The rows of a value that is a table rather than a nest, numbered by their place."""
    header: list[str] = []
    if isinstance(value, dict) and all(map(_is_scalar, value.values())) and any(value.values()):
        titled = all(map(is_code, value)) and not any(is_code(_text(item)) for item in value.values())
        value, header = list(map(list, value.items())), ["code", "title"] if titled else ["child", "parent"]
    elif (
        isinstance(value, dict) and value and all(isinstance(x, dict) and BELOW in x for x in value.values())
    ):
        value = [{"key": key} | item for key, item in value.items()]
    if not (value and isinstance(value, list)):
        return None
    if all(
        isinstance(x, dict) and (BELOW in x or (len(x) > 1 and all(map(_is_scalar, x.values()))))
        for x in value
    ):
        below = [child for item in value for child in item.get(BELOW, ())]
        if below and not (_names_parents(value) and all(map(_is_scalar, below))):
            return None
        header = list(dict.fromkeys(key for item in value for key in item if key != BELOW))
        value = [[item.get(key) for key in header] for item in value]
    elif _objects(value) or len(set(map(_is_scalar, value))) > 1:
        return None
    return Grid.of([(line, list(map(_text, as_list(row)))) for line, row in enumerate(value, 1)], header)


def _entries(value: Any, options: TaxonomyOptions) -> Iterator[_Entry]:
    if isinstance(value, list):
        for item in value:
            yield from [(_text(item), "", None, {})] if _is_scalar(item) else _entries(item, options)
    elif isinstance(value, dict) and BELOW in value:
        code, name = code_and_name(value, options)
        yield from (
            [(name or code, code, value[BELOW], value)] if name or code else _entries(value[BELOW], options)
        )
    elif isinstance(value, dict):
        lists = any(isinstance(item, list) for item in value.values())
        for key, item in zip(map(tidy, value), value.values(), strict=True):
            if isinstance(item, dict) and BELOW in item:
                title = _field(item, "name") or (_field(item, "description") if is_code(key) else "")
                yield title or key, _field(item, "code") or (key if title else ""), item[BELOW], item
            elif isinstance(item, str) and item and (lists or is_code(key)):
                yield (key, "", [item], {}) if lists else (tidy(item), key, None, {})
            else:
                yield key, "", None if _is_scalar(item) else item, {}


def code_and_name(record: dict[str, Any], options: TaxonomyOptions) -> tuple[str, str]:
    """A record's code and its name, either of which may be empty."""
    code, name, description = (_field(record, topic) for topic in ("code", "name", "description"))
    if not code and description and is_code(name):  # as in <name>A00</name><desc>Cholera</desc>
        code, name = name, description
    by_key = {
        fold(key): _text(x) for key, x in record.items() if (options.code or options.title) and _is_scalar(x)
    }
    name = (
        by_key.get(fold(str(options.title)))
        or name
        or description
        or ("" if BELOW not in record else _field(record, "rank"))
    )
    return by_key.get(fold(str(options.code))) or code or _field(record, "number"), name


def _field(record: dict[str, Any], topic: Topic) -> str:
    """The value of the plainest key that has a word for this, as text; empty if there is none."""
    keys = [
        k for k, x in record.items() if _is_scalar(x) and says(k, topic) and not says(k, "parent", *NOTES)
    ]
    return (
        _text(record[min(keys, key=lambda k: (len(words(k)), fold(k) in ("id", "uri", "key")))])
        if keys
        else ""
    )


def _is_record(item: dict[str, Any]) -> bool:
    """Whether an object's keys are fields of one node, rather than the names of several."""
    scalar = [key for key, value in item.items() if value not in (None, "") and _is_scalar(value)]
    plain = (key for key in scalar if only_header_words(key) or key.islower())
    if any(says(key, "name", "code", "description", "parent") for key in plain):
        return True
    return bool(scalar or not _is_scalar(item.get("children"))) and all(map(only_header_words, item))


def _is_by_language(value: Any) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    return bool(items) and all(
        re.fullmatch("[a-z]{2}(-[A-Za-z]+)?", k) and isinstance(x, str) for k, x in items
    )


def _names_parents(records: list[Any]) -> bool:
    return any(says(key, "parent") for item in records if isinstance(item, dict) for key in item)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _text(value: Any) -> str:
    return join_path(map(_text, value)) if isinstance(value, list) else tidy(cell_text(value))
