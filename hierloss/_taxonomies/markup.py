"""XML without its document type, so that no entity is expanded and nothing is fetched."""

import re
from xml.etree import ElementTree

from hierloss._tables.source import Source

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_PROLOG = re.compile(
    r"(?:\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*(?:\[.*?\]\s*)?>)*+", re.DOTALL | re.IGNORECASE
)
_TAG = re.compile(r"<(?:[\w.-]+:)?([^\W\d][\w.-]*)(?=[\s/>])")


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
