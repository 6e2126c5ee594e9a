"""OBO, the flat format of the Gene Ontology and its relatives."""

import re

from hierloss._settings import TaxonomyOptions
from hierloss._tables.source import Source
from hierloss._tables.spelling import tidy
from hierloss._taxonomies.builders import Links
from hierloss._taxonomies.spec import Reading, Text

_TEXTS = {"def": "definition", "comment": "note", "synonym": "synonym", "exact_synonym": "synonym"}
_VALUE = re.compile(
    r'"((?:[^"\\]|\\.)*)"(?: *\[| [A-Z]|$)|((?:[^\\]|\\.)*?)(?: +\{[^{}]*=[^{}]*\})?(?: +!.*)?$'
)


def read_obo(source: Source, options: TaxonomyOptions) -> Reading:
    """Each `[Term]` is a node, under those of its `is_a`. Other relations are not parents."""
    stanzas: list[tuple[int, str, dict[str, list[str]]]] = [(0, "", {})]
    for line, text in enumerate(map(str.strip, source.lines()), 1):
        if text.startswith("["):
            stanzas.append((line, text, {}))
        elif (pair := text.partition(":"))[1] and (value := _VALUE.match(pair[2].strip())):
            plain = re.sub(r"\\(.)", lambda x: " " if x[1] in "ntW" else x[1], value[1] or value[2] or "")
            stanzas[-1][2].setdefault(pair[0], []).append(tidy(plain))

    links, texts, retired = Links(options), {}, {}
    for line, _, tags in (stanza for stanza in stanzas if stanza[1] == "[Term]"):
        if "id" not in tags:
            raise ValueError(f"line {line}: this term has no id; give it one")
        code, title = tags["id"][0], tags.get("name", [""])[0]
        if tags.get("is_obsolete") == ["true"]:
            retired[code] = title
            continue
        for parent in tags.get("is_a") or [""]:
            links.add(line, parent or None, code, title=title)
        texts[code] = [Text(kind, text) for tag, kind in _TEXTS.items() for text in tags.get(tag, ())]
    return Reading(links.nodes(), texts, retired)
