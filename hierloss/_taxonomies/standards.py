"""Standard formats of taxonomies: OBO, SKOS and OWL, and Newick. Nothing that a file refers to is fetched."""

import json
import logging
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from hierloss._settings import TaxonomyOptions
from hierloss._tables.source import Source
from hierloss._tables.spelling import quote, tidy
from hierloss._taxonomies.spec import (
    MAX_DEPTH,
    Branches,
    Links,
    Reading,
    Spec,
    Tagged,
    Text,
    choose_language,
    edge_length,
    in_language,
    too_deep,
)
from hierloss._taxonomies.words import is_number
from hierloss._taxonomies.xml import body

_OBO_TEXTS = {"def": "definition", "comment": "note", "synonym": "synonym", "exact_synonym": "synonym"}
_VALUE = re.compile(
    r'"((?:[^"\\]|\\.)*)"(?: *\[| [A-Z]|$)|((?:[^\\]|\\.)*?)(?:\s+\{[^{}]*=[^{}]*\})?(?:\s+!.*)?$'
)
RDF_FORMATS = {"turtle": "turtle", "rdfxml": "xml", "jsonld": "json-ld"}  # rdflib's names for them
_BASE = "file:///taxonomy/"  # what relative IRIs are resolved against, and then lose again
_SKOS, _XL = "http://www.w3.org/2004/02/skos/core#", "http://www.w3.org/2008/05/skos-xl#"
_RDFS, _OWL = "http://www.w3.org/2000/01/rdf-schema#", "http://www.w3.org/2002/07/owl#"
_TYPE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#type"
_OBO = "http://www.geneontology.org/formats/oboInOwl#"
_TITLES = [f"{_SKOS}prefLabel", f"{_XL}prefLabel", f"{_RDFS}label", "http://purl.org/dc/terms/title"]
_TEXTS = {
    "definition": [
        f"{_SKOS}definition",
        "http://purl.obolibrary.org/obo/IAO_0000115",
        f"{_OBO}hasDefinition",
    ],
    "note": [f"{_SKOS}scopeNote", f"{_SKOS}note", f"{_SKOS}example", f"{_RDFS}comment"],
    "synonym": [f"{_SKOS}altLabel", f"{_XL}altLabel", f"{_SKOS}hiddenLabel", f"{_OBO}hasExactSynonym"],
}
_SKOS_CONTEXT = {
    **{"@vocab": _SKOS, "skos": _SKOS, "rdfs": _RDFS, "owl": _OWL},
    **{"id": "@id", "uri": "@id", "type": "@type"},
    **{term: {"@type": "@id"} for term in ("broader", "narrower", "skos:broader", "skos:narrower")},
    **{term: {"@container": "@language"} for term in ("prefLabel", "altLabel", "definition", "scopeNote")},
}
_TRUE = {(None, "true"), (None, "1")}
_QUOTED_OR_COMMENT = re.compile(r"'[^']*'|\[[^\]]*\]")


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
        texts[code] = [Text(kind, text) for tag, kind in _OBO_TEXTS.items() for text in tags.get(tag, ())]
    return Reading(links.nodes(), texts, retired)


class _Statements:
    """The values of each property of each resource, in the file's order. Resources are IRIs as text."""

    def __init__(self, store: Any) -> None:
        self._store = store  # which holds the named graphs too

    def pairs(self, predicate: str) -> list[tuple[str, str]]:
        """The named resources that a property links."""
        from rdflib import URIRef

        subjects = dict.fromkeys(subject for subject, _ in self._find(None, predicate))
        found = (pair for subject in subjects for pair in self._find(subject, predicate))
        return [(str(s), str(o)) for s, o in found if isinstance(s, URIRef) and isinstance(o, URIRef)]

    def superclasses(self) -> list[tuple[str, str]]:
        """Each class with those that it is a subclass of, or that it is an intersection of."""
        from rdflib import RDF, URIRef

        found = self.pairs(f"{_RDFS}subClassOf")
        ways = (f"{_RDFS}subClassOf", f"{_OWL}equivalentClass")
        defined = [(x, y) for way in ways for x, y in self._find(None, way) if not isinstance(y, URIRef)]
        defined += [(x, x) for x, _ in self._find(None, f"{_OWL}intersectionOf")]
        for subject, definition in sorted(defined, key=lambda pair: str(pair[0])):
            items = [x for _, x in self._find(definition, f"{_OWL}intersectionOf")]
            for item in items:  # the list grows as it is walked
                members = (x for _, x in self._find(item, RDF.first) if isinstance(x, URIRef))
                found += [(str(subject), str(x)) for x in members if isinstance(subject, URIRef)]
                items += [x for _, x in self._find(item, RDF.rest) if x not in items]
        return found

    def texts(self, resource: str, *predicates: str) -> list[Tagged]:
        """The literals of these properties, or of the label resources that they point to."""
        from rdflib import Literal, URIRef

        values = [x for predicate in predicates for _, x in self._find(URIRef(resource), predicate)]
        values += [form for x in values for _, form in self._find(x, f"{_XL}literalForm")]
        return [(x.language, tidy(str(x))) for x in values if isinstance(x, Literal)]

    def _find(self, subject: Any, predicate: str) -> list[tuple[Any, Any]]:
        from rdflib import URIRef

        return [(s, o) for (s, _, o), _ in self._store.triples((subject, URIRef(predicate), None), None)]


def read_rdf(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """Each concept or class is a node. Its code is its `skos:notation` if that is unique, else its IRI."""
    text = body(source) if spec.format == "rdfxml" else "".join(source.lines())
    text, elsewhere = _self_contained(text) if spec.format == "jsonld" else (text, [])
    statements = _Statements(_parse(text, spec.format))
    parents = _parents(statements)
    labels = {node: statements.texts(node, *_TITLES) for node in parents}
    if elsewhere and not (any(parents.values()) and sum(map(bool, labels.values())) > 0.9 * len(labels)):
        raise ValueError(
            f"it needs the context at {quote(elsewhere[0])}, and nothing is fetched; put it in the file"
        )
    if not parents:
        raise ValueError("it holds no SKOS concepts and no OWL classes")
    language = choose_language((tag for texts in labels.values() for tag, _ in texts), options.language)
    titles = {
        node: [*in_language(labels[node], language, or_any=True), _last_part(node)][0] for node in parents
    }
    deprecated = {node for node in parents if _TRUE & set(statements.texts(node, f"{_OWL}deprecated"))}
    deprecated -= {parent for node in parents.keys() - deprecated for parent in parents[node]}

    notations = {
        node: min((x for _, x in statements.texts(node, f"{_SKOS}notation")), default="") for node in parents
    }
    uses = Counter(notation for node, notation in notations.items() if node not in deprecated)
    codes = {node: x if x and uses[x] < 2 else node.removeprefix(_BASE) for node, x in notations.items()}
    links, texts = Links(options), {}
    for node in (node for node in parents if node not in deprecated):
        for parent in parents[node] or [""]:
            links.add(0, codes.get(parent), codes[node], title=titles[node])
        texts[codes[node]] = [
            Text(kind, text)
            for kind in _TEXTS
            for text in in_language(statements.texts(node, *_TEXTS[kind]), language)
        ]
    retired = {codes[node]: titles[node] for node in deprecated}
    foreign = sum(bool(texts) and not in_language(texts, language) for texts in labels.values())
    remarks = [f"Nodes whose title is in another language: {foreign:,}."] * bool(foreign)
    remarks += [
        f"The context at {quote(x)} is not fetched; its terms are read as SKOS's." for x in elsewhere[:1]
    ]
    return replace(spec, language=language), Reading(links.nodes(), texts, retired, remarks=remarks)


def _parents(statements: _Statements) -> dict[str, list[str]]:
    """Each SKOS concept's broader ones or, if there are no concepts, each class's superclasses."""
    typed = statements.pairs(_TYPE)
    edges, below = statements.pairs(f"{_SKOS}broader"), statements.pairs(f"{_SKOS}narrower")
    edges += [(child, parent) for parent, child in below]
    edges = edges or statements.pairs(f"{_SKOS}broaderTransitive")
    nodes = [node for node, kind in typed if kind == f"{_SKOS}Concept"]
    outside = {node for node, kind in typed if kind == f"{_SKOS}ConceptScheme"}
    outside |= {f"{_OWL}Thing", f"{_OWL}Nothing", f"{_OWL}DeprecatedClass"}
    if not edges and len(classes := statements.superclasses()) >= len(nodes):
        edges = classes
        nodes = [node for node, kind in typed if kind in (f"{_OWL}Class", f"{_RDFS}Class")]
    parents: dict[str, list[str]] = {
        x: [] for x in (*nodes, *(x for edge in edges for x in edge)) if x not in outside
    }
    for child, parent in dict.fromkeys(edges):
        if child != parent and outside.isdisjoint((child, parent)):
            parents[child].append(parent)
    return parents


def _parse(text: str, format: str) -> Any:
    import rdflib

    logger, graph = logging.getLogger("rdflib.term"), rdflib.Graph()
    normalized, rdflib.NORMALIZE_LITERALS = rdflib.NORMALIZE_LITERALS, False  # or the integer 011 would be 11
    was_disabled, logger.disabled = logger.disabled, True  # it warns of every odd IRI and date
    try:
        graph.parse(data=text, format=RDF_FORMATS[format], publicID=_BASE)
    except Exception as error:  # rdflib's parsers raise errors of many kinds
        raise ValueError(f"this is not valid {format}: {tidy(str(error))[:300]}") from None
    finally:
        logger.disabled, rdflib.NORMALIZE_LITERALS = was_disabled, normalized
    return graph.store


def _self_contained(text: str) -> tuple[str, list[str]]:
    """JSON-LD with SKOS's terms in place of each remote context, and the addresses of those."""
    elsewhere: list[str] = []

    def local(context: Any) -> Any:
        if isinstance(context, str):
            elsewhere.append(context)
            return _SKOS_CONTEXT
        return list(map(local, context)) if isinstance(context, list) else context

    def replaced(item: dict[str, Any]) -> dict[str, Any]:
        if "@import" in item:
            elsewhere.append(str(item.pop("@import")))
            item = _SKOS_CONTEXT | item
        return item | {"@context": local(item["@context"])} if "@context" in item else item

    try:
        return json.dumps(json.loads(text, object_hook=replaced)), elsewhere
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"this is not valid JSON-LD: {error}") from None


def _last_part(iri: str) -> str:
    return iri.rstrip("/#").replace("#", "/").rpartition("/")[2]


def is_newick(source: Source) -> bool:
    """Whether the text opens a bracket and either ends as a tree does or never gets back out of it."""
    head = _QUOTED_OR_COMMENT.sub("", "".join(source.head)).strip()
    if not head.startswith("("):
        return False
    first = head.splitlines()[0]
    return head.endswith(";") or first == head or first.count("(") > first.count(")")


def read_newick(source: Source, options: TaxonomyOptions) -> Reading:
    """An unnamed inner node is named after the first leaf of each of its branches, as in `(A, C)`."""
    import newick

    text = "".join(line.rstrip("\r\n") for line in source.lines()).strip()  # lines may break within a name
    depth = 0
    for bracket in re.findall(r"[()]", _QUOTED_OR_COMMENT.sub("", text)):
        if (depth := depth + (1 if bracket == "(" else -1)) > MAX_DEPTH:
            raise ValueError(too_deep(depth))
    try:
        if depth:
            raise ValueError("its brackets do not pair up")
        trees = newick.loads(text, strip_comments=True)
    except ValueError as error:
        raise ValueError(
            f"this is not valid Newick: {error}; put names with spaces or marks in 'quotes'"
        ) from None
    if len(trees) != 1:
        raise ValueError(f"it holds {len(trees)} trees; keep one")

    nodes = [trees[0]]
    for node in nodes:  # the list grows as it is walked
        nodes += node.descendants
    names = {node: tidy(node.unquoted_name or "") for node in nodes}
    inner, leaves = ([names[node] for node in nodes if node.is_leaf == leaf] for leaf in (False, True))
    if "" in leaves:
        raise ValueError("a leaf has no name; every leaf needs one")
    numbered = all(is_number(name.split("/")[0]) for name in inner if name)
    are_support_values = numbered and not all(map(is_number, leaves))
    first_leaf: dict[newick.Node, str] = {}
    for node in reversed(nodes):
        firsts = sorted(first_leaf[child] for child in node.descendants)
        first_leaf[node] = firsts[0] if firsts else names[node]
        if firsts and (are_support_values or not names[node]):
            names[node] = f"({', '.join(firsts[:2])}{', …' * (len(firsts) > 2)})" if node.ancestor else ""

    tree, ids = Branches(options, root=names[nodes[0]]), {nodes[0]: 0}
    for node in nodes:
        for name, uses in Counter(names[child] for child in node.descendants).items():
            if uses > 1:
                raise ValueError(f"{uses} children of one node are named {quote(name)}; rename all but one")
        for child in node.descendants:
            written = child._length  # noqa: SLF001  (its `length` is 0 where none is written)
            length = edge_length(written, names[child]) if options.lengths else 1.0
            ids[child] = tree.add(0, ids[node], names[child], length=length)
    return Reading(tree.nodes())
