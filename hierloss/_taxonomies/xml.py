"""Taxonomies in XML: ClaML, in which the WHO publishes ICD, and elements of no standard.

The document type is left out, so that no entity is expanded and nothing is fetched.
"""

import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from hierloss._settings import TaxonomyOptions
from hierloss._tables.source import Source
from hierloss._tables.spelling import tidy
from hierloss._taxonomies.nested import BELOW, code_and_name
from hierloss._taxonomies.spec import Links, Reading, Spec, Tagged, Text, choose_language, in_language, option
from hierloss._taxonomies.words import NOTES, says, text_kind, topics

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
_NO_NODES = ("ref", "reference", "header", "meta", "annotation", "annotations")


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


def read_xml(source: Source, options: TaxonomyOptions) -> list[dict[str, Any]]:
    """The elements that are nodes, as the records that JSON would have for them."""
    top = parse(source)
    if top.tag.lower() in ("html", "workbook", "ontology", "schema"):
        raise ValueError(f"<{top.tag}> is no format of taxonomies; export it as CSV or RDF/XML")
    written = (element for element in top.iter() if _language(element) or tidy(element.text or ""))
    language = choose_language((_language(x) or _language(top) for x in written), options.language)
    is_bare = not any(element.attrib or tidy(element.text or "") for element in top.iter())

    def records(element: Element) -> list[dict[str, Any]]:
        """Its own, or those within it if it has no code and no name."""
        inner = [x for x in element if not (says(x.tag, *NOTES, "parent") or x.tag.lower() in _NO_NODES)]
        below = [record for x in inner if is_bare or not _is_field(x, element) for record in records(x)]
        record = {"name": element.tag} if is_bare else _fields(element, language)
        return [record | {BELOW: below}] if any(code_and_name(record, options)) else below

    try:
        found = records(top)
    except RecursionError:
        raise ValueError("it is nested too deeply to be read") from None
    if not found or not (found[1:] or found[0][BELOW]):
        raise ValueError(
            f"no elements in it have a code or a name; set {option('title')} to what names a node"
        )
    rows = found[0][BELOW] if len(found) == 1 else found  # a table may lie within a named element
    return rows if len(rows) > 20 and not any(row[BELOW] for row in rows) else found


def _is_field(element: Element, parent: Element) -> bool:
    """Whether an element is a value of its parent, as `<name>` is, and not a child that has only a name."""
    if any(says(key, "code", "name", "parent") for key in element.attrib if key != XML_LANG):
        return False
    if len(element):
        return says(element.tag, "description") or topics(element.tag) == {"name"}
    is_listed = (
        len(parent) == 1 or parent[0].tag == parent[1].tag or parent[-2].tag == parent[-1].tag == element.tag
    )
    kinds = {"rank", "child", "code"} if len(parent) > 2 and element.attrib else {"rank", "child"}
    return not (element.tag == parent.tag or (is_listed and set() < topics(element.tag) <= kinds))


def _fields(element: Element, language: str | None) -> dict[str, Any]:
    """An element's attributes, its own text, and the text of each child that is a value."""
    values: dict[str, list[Tagged]] = {}
    for child in element:
        if says(child.tag, "parent"):  # whose value may be a reference within it
            keys = (value for inner in child.iter() for value in inner.attrib.values())
            values.setdefault(child.tag, []).append((None, tidy("".join(child.itertext())) or next(keys, "")))
        elif text_kind(child.tag) or _is_field(child, element):
            parts = (x for x in child.iter() if not says(x.tag, "exclusion"))
            values.setdefault(child.tag, []).extend((_language(x), tidy(x.text or "")) for x in parts)
    fields: dict[str, Any] = {
        key.rpartition("}")[2]: x for key, x in element.attrib.items() if key != XML_LANG
    }
    for tag, tagged in values.items():
        texts = in_language(tagged, language) or in_language(tagged, language, or_any=True)[:1]
        fields[tag] = texts if texts[1:] and text_kind(tag) else "".join(texts[:1])
    own = element.tag if says(element.tag, "code") else "text"
    return {own: text} | fields if (text := tidy(element.text or "")) else fields


def _language(element: Element) -> str | None:
    return element.get(XML_LANG) or element.get("lang") or element.get("language")
