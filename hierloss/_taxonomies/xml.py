"""Taxonomies in XML: ClaML, in which the WHO publishes ICD, and elements of no standard.

The document type is left out, so that no entity is expanded and nothing is fetched.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from hierloss._settings import TaxonomyOptions
from hierloss._tables.source import Source
from hierloss._tables.spelling import fold, quote_all, tidy
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import (
    Branches,
    Links,
    Reading,
    Spec,
    Tagged,
    Text,
    choose_language,
    in_language,
    option,
)
from hierloss._taxonomies.words import (
    CHILD,
    CODE,
    DESCRIPTION,
    EXCLUSION,
    NAME,
    NOTE,
    NUMBER,
    PARENT,
    RANK,
    are_codes,
    is_code,
    text_kind,
    words,
)

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_PROLOG = re.compile(
    r"(?:\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*(?:\[.*?\]\s*)?>)*+", re.DOTALL | re.IGNORECASE
)
_TAG = re.compile(r"<(?:[\w.-]+:)?([^\W\d][\w.-]*)(?=[\s/>])")
_TEXTS = {
    "definition": "definition",
    "text": "note",
    "note": "note",
    "inclusion": "synonym",
    "preferredLong": "synonym",
}
_OWN_TEXT = "text"  # the name of the field that holds an element's own text
_NO_NODE = NOTE | PARENT | {"ref", "reference", "header", "meta", "annotation", "annotations", "inclusion"}
_Fields = dict[str, str]


def is_xml(head: str) -> bool:
    """Whether a text opens as XML does, and not just with a name such as `<none>`."""
    opening = head.lstrip()
    return opening.startswith(("<?", "<!")) or bool(_TAG.match(opening) and re.search(r"</|/>|=[\"']", head))


def top_tag(source: Source) -> str:
    return _TAG.findall(body(source).lstrip()[:1000])[0]


def body(source: Source) -> str:
    """The text from the top element on, with its lines where they were."""
    text = "".join(source.lines())
    start = prolog.end() if (prolog := _PROLOG.match(text)) else 0
    if not _TAG.match(text, start):
        raise ValueError("this is not valid XML: it has no top element")
    declared = set(re.findall(r"<!ENTITY\s+([\w.-]+)", text[:start])) - {"amp", "lt", "gt", "quot", "apos"}
    if used := declared.intersection(re.findall(r"&([\w.-]+);", text[start:])):
        raise ValueError(
            f"it uses the XML entity &{min(used)};, and entities are not expanded; save it without them, for "
            "instance with xmllint --noent if you trust the file"
        )
    return "\n" * text.count("\n", 0, start) + text[start:]


def parse(source: Source) -> ElementTree.Element:
    """The top element. Tags have no namespace."""
    try:
        top = ElementTree.fromstring(body(source))
    except ElementTree.ParseError as error:
        raise ValueError(f"this is not valid XML: {error}") from None
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2]
    return top


def read_claml(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """Each `Class` is a node under its `SuperClass`."""
    top = parse(source)
    language = choose_language((label.get(XML_LANG) for label in top.iter("Label")), options.language)
    links, texts = Links(options), {}
    for node in top.iter("Class"):
        rubrics = [
            (rubric.get("kind", ""), text)
            for rubric in node.findall("Rubric")
            for text in in_language(
                ((label.get(XML_LANG), _text(label)) for label in rubric.findall("Label")),
                language,
                or_any=rubric.get("kind") == "preferred",
            )[:1]
        ]
        code = tidy(node.get("code", ""))
        title = next((text for kind, text in rubrics if kind == "preferred"), code)
        for parent in [above.get("code") for above in node.findall("SuperClass")] or [None]:
            links.add(0, parent, code, title=title)
        texts[code] = [Text(_TEXTS[kind], text) for kind, text in rubrics if kind in _TEXTS]
    modified = sum(node.find("ModifiedBy") is not None for node in top.iter("Class"))
    remarks = [f"Classes whose modifiers are not made into codes: {modified:,}."] * bool(modified)
    return replace(spec, language=language), Reading(links.nodes(), texts, remarks=remarks)


def _text(label: Element) -> str:
    for part in label.iter():
        if part.tag == "Reference" and "bracket" in part.get("class", ""):
            part.text = f" ({part.text or ''})"
        elif part.tag in ("Reference", "Fragment", "Para", "ListItem"):
            part.text = f" {part.text or ''}"
    return tidy("".join(label.itertext()))


def read_xml(source: Source, options: TaxonomyOptions) -> Reading | Grid:
    """The tree of nested elements, or the grid of elements that do not nest."""
    top = parse(source)
    if top.tag.lower() in ("html", "workbook", "ontology", "schema"):
        raise ValueError(
            f"<{top.tag}> is no format of taxonomies that can be read; export it as CSV or RDF/XML"
        )
    written = (element for element in top.iter() if _language(element) or tidy(element.text or ""))
    language = choose_language((_language(x) or _language(top) for x in written), options.language)
    _mark_records(top, options)
    elements = [top, *_possible_nodes(top)]
    if not any(element.attrib or tidy(element.text or "") for element in top.iter()):
        fields = {element: {"name": element.tag} for element in top.iter()}
    else:
        fields = {element: _fields(element, language) for element in elements}
    by_tag: dict[str, list[_Fields]] = {}
    for element in fields:
        by_tag.setdefault(element.tag, []).append(fields[element])
    roles = {tag: _role_fields(tag, records, options) for tag, records in by_tag.items()}
    named = {x: [fields[x].get(key or "", "") for key in roles[x.tag]] for x in fields}
    nodes = {element: code_and_title for element, code_and_title in named.items() if any(code_and_title)}
    if len(nodes) < 2:
        raise ValueError(
            f"no elements in it have a code or a name; its tags are {quote_all(by_tag)}. Set "
            f"{option('title')} to the attribute or the element that names a node"
        )

    parents = _parents(top, set(nodes))
    commonest = Counter(element.tag for element in nodes).most_common(1)[0][0]
    records = [element for element in nodes if element.tag == commonest]
    are_siblings = len({parents[element] for element in records}) == 1
    is_flat = are_siblings and set(records).isdisjoint(parents.values())
    is_linked = options.parent or any(words(key) & PARENT for key in fields[records[-1]])
    if is_flat and (is_linked or len(nodes) - len(records) <= 2):
        header = list(dict.fromkeys(key for element in records for key in fields[element]))
        rows = ([fields[element].get(key, "") for key in header] for element in records)
        return Grid.of(list(enumerate(rows, 1)), header)
    if options.parent or options.level:
        raise ValueError(f"its elements lie within one another; leave out {option('parent')} and the level")
    texts = {node: list(_texts(node, fields[node], roles[node.tag], language)) for node in nodes}
    return _read_nested(nodes, parents, texts, options)


def _read_nested(
    named: dict[Element, list[str]],
    parents: dict[Element, Element | None],
    texts: dict[Element, list[Text]],
    options: TaxonomyOptions,
) -> Reading:
    """The tree of elements with these codes and titles. Codes that repeat are joined to their parents'."""
    tops = [element for element in named if parents[element] is None]
    root = tops[0] if len(tops) == 1 else None
    titles: dict[tuple[str, str], set[str]] = {}
    for element, (code, title) in named.items():
        titles.setdefault((element.tag, code), set()).add(title)
    repeats = Counter(tag for (tag, code), found in titles.items() if code for _ in list(found)[1:])
    uses = Counter(element.tag for element in named)
    local = {tag for tag in uses if 4 * repeats[tag] > uses[tag]}  # whose codes only tell siblings apart
    tree = Branches(options, root=max(named[root], key=len) if root is not None else "")
    ids, codes, found = {root: 0, None: 0}, {root: "", None: ""}, {}
    for element in (element for element in named if element is not root):
        (code, title), parent = named[element], parents[element]
        codes[element] = codes[parent] + code if code and element.tag in local else code
        ids[element] = tree.add(0, ids[parent], title, code=codes[element])
        found[tree.key(ids[element])] = texts[element]
    remark = f"The codes of {quote_all(sorted(local))} repeat, so each is joined to its parent's."
    return Reading(tree.nodes(), found, remarks=[remark] if local else [])


def _mark_records(top: Element, options: TaxonomyOptions) -> None:
    """Give `<key parent="1" cap="Oak">12</key>` and its like a code, or they would be taken for values."""
    given = {fold(str(name)) for name in (options.title, options.parent) if name}
    tags = {x.tag for x in top.iter() if any(words(key) & PARENT or fold(key) in given for key in x.attrib)}
    for element in top.iter():
        if element.tag in tags and words(element.tag) & CODE and not len(element):
            element.attrib.setdefault(element.tag, element.text or "")
            element.text = None


def _possible_nodes(top: Element) -> Iterator[Element]:
    """The elements that could be nodes, in the file's order: not notes, and not the fields of another."""
    waiting = [(top, child) for child in reversed(top)]
    while waiting:
        parent, element = waiting.pop()
        if not words(element.tag) & _NO_NODE and not _is_field(element, parent):
            yield element
            waiting += [(element, child) for child in reversed(element)]


def _is_field(element: Element, parent: Element) -> bool:
    """Whether an element is a value of its parent, as `<name>` is, and not a child that has only a name."""
    said = words(element.tag)
    if _is_named_by_attribute(element):
        return False
    if len(element):
        return bool(said & DESCRIPTION or said <= NAME)
    is_child = said and said <= RANK | CHILD and _is_listed(element, parent)
    return not (is_child or element.tag == parent.tag)


def _is_listed(element: Element, parent: Element) -> bool:
    """Whether an element seems to be an item in its parent's list, rather than one of its fields."""
    return (
        len(parent) == 1
        or parent[0].tag == parent[1].tag
        or parent[-2].tag == element.tag == parent[-1].tag
        or _is_named_by_attribute(parent, DESCRIPTION)
    )


def _is_named_by_attribute(element: Element, also: frozenset[str] = frozenset()) -> bool:
    return any(words(key) & (CODE | NAME | also) for key in element.attrib if key != XML_LANG)


def _fields(element: Element, language: str | None) -> _Fields:
    """An element's attributes, its own text, and the text of each child that is a value."""
    values: dict[str, list[Tagged]] = {}
    for child in element if len(element) < 200 else ():
        if words(child.tag) & PARENT:  # whose value may be a reference within it
            keys = (value for inner in child.iter() for value in inner.attrib.values())
            values.setdefault(child.tag, []).append((None, tidy("".join(child.itertext())) or next(keys, "")))
        elif _is_field(child, element) and not (len(child) and words(child.tag) & _NO_NODE):
            parts = list(child) if any(map(_language, child)) else [child]
            values.setdefault(child.tag, []).extend(
                (_language(x), tidy(" ".join(x.itertext()))) for x in parts
            )
    fields = {key.rpartition("}")[2]: tidy(value) for key, value in element.attrib.items() if key != XML_LANG}
    fields |= {tag: [*in_language(texts, language, or_any=True), ""][0] for tag, texts in values.items()}
    return fields | ({_OWN_TEXT: text} if (text := tidy(element.text or "")) else {})


def _role_fields(tag: str, records: list[_Fields], options: TaxonomyOptions) -> tuple[str | None, str | None]:
    """The fields that hold the code and the title of the elements with one tag."""
    columns: dict[str, list[str]] = {}
    for record in records:
        for key, value in record.items():
            columns.setdefault(key, []).append(value)
    given = [
        next((key for key in columns if fold(key) == fold(str(x))), None)
        for x in (options.code, options.title)
    ]
    keys = [key for key in columns if not words(key) & (PARENT | NOTE)]

    def saying(wanted: frozenset[str]) -> list[str]:
        return sorted((key for key in keys if words(key) & wanted), key=lambda key: len(words(key)))

    codes = sorted(saying(CODE), key=lambda key: fold(key) in ("id", "uri", "key"))
    codes += [x for x in columns if words(x) <= NUMBER and len(set(columns[x])) == len(records)]
    titles = saying(NAME) + saying(DESCRIPTION)
    first = columns[titles[0]] if titles else []
    if not codes and len(titles) > 1 and (are_codes(first) or all(map(is_code, first))):
        codes.append(titles.pop(0))  # as in <name>A00</name><desc>Cholera</desc>
    return given[0] or next(iter(codes), None), given[1] or next(iter(titles), None)


def _parents(top: Element, nodes: set[Element]) -> dict[Element, Element | None]:
    """The nearest node around each node."""
    around: dict[Element, Element | None] = {top: None}
    for element in top.iter():
        around |= dict.fromkeys(element, element if element in nodes else around[element])
    return {element: around[element] for element in nodes}


def _texts(
    element: Element, fields: _Fields, roles: tuple[str | None, ...], language: str | None
) -> Iterator[Text]:
    """The definitions, notes and synonyms in an element's attributes and children."""
    for key in sorted(fields.keys() & {key.rpartition("}")[2] for key in element.attrib} - set(roles)):
        if kind := text_kind(key):
            yield Text(kind, fields[key])
    for child in element:
        kind = "synonym" if "inclusion" in words(child.tag) else text_kind(child.tag)
        if kind and child.tag not in roles:
            parts = (x for x in child.iter() if x is child or not words(x.tag) & EXCLUSION)
            tagged = ((_language(part), tidy(part.text or "")) for part in parts)
            yield from (Text(kind, text) for text in in_language(tagged, language))


def _language(element: Element) -> str | None:
    return element.get(XML_LANG) or element.get("lang") or element.get("language")
