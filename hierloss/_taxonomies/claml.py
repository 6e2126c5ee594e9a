"""ClaML, the XML in which the WHO and others publish ICD and its relatives."""

from dataclasses import replace
from xml.etree.ElementTree import Element

from hierloss._settings import TaxonomyOptions
from hierloss._tables.source import Source
from hierloss._tables.spelling import tidy
from hierloss._taxonomies import markup
from hierloss._taxonomies.builders import Links
from hierloss._taxonomies.languages import choose_language, in_language
from hierloss._taxonomies.spec import Reading, Spec, Text

_TEXTS = {
    "definition": "definition",
    "text": "note",
    "note": "note",
    "inclusion": "synonym",
    "preferredLong": "synonym",
}


def read_claml(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """Each `Class` is a node under its `SuperClass`."""
    top = markup.parse(source)
    language = choose_language((label.get(markup.XML_LANG) for label in top.iter("Label")), options.language)
    links, texts = Links(options), {}
    for node in top.iter("Class"):
        rubrics = [
            (rubric.get("kind", ""), text)
            for rubric in node.findall("Rubric")
            for text in in_language(
                ((label.get(markup.XML_LANG), _text(label)) for label in rubric.findall("Label")),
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
