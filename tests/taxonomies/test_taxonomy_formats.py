"""One small tree in each of the formats that standards bodies publish in."""

import json
import socket

import pytest
import rdflib

from hierloss._taxonomies.spec import Text
from tests.taxonomies.test_taxonomy_evidence import taxonomy
from tests.taxonomies.test_taxonomy_kinds import paths, read

SKOS = """@prefix skos: <http://www.w3.org/2004/02/skos/core#> . @prefix : <http://example.org/> .
:scheme a skos:ConceptScheme ; skos:prefLabel "Scheme"@en .
:a a skos:Concept ; skos:notation "1" ; skos:prefLabel "Tier"@de, "Animal"@en ; skos:narrower :c .
:d a skos:Concept ; skos:notation "11" ; skos:prefLabel "Hund"@de, "Dog"@en ; skos:broader :a ;
   skos:definition "It barks"@en, "Es bellt"@de ; skos:altLabel "Hound"@en .
:c a skos:Concept ; skos:notation "12" ; skos:prefLabel "Katze"@de, "Cat"@en .
:p a skos:Concept ; skos:notation "2" ; skos:prefLabel "Pflanze"@de, "Plant"@en ; skos:topConceptOf :scheme .
"""
OWL = """@prefix owl: <http://www.w3.org/2002/07/owl#> . @prefix : <http://example.org/> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> . @prefix skos: <http://www.w3.org/2004/02/skos/core#> .
: a owl:Ontology ; owl:imports <http://example.org/other> .
:life a owl:Class ; rdfs:label "Life"@en ; rdfs:subClassOf owl:Thing .
:a a owl:Class ; rdfs:label "Tier"@de, "Animal"@en ; rdfs:subClassOf :life .
:d a owl:Class ; rdfs:label "Hund"@de, "Dog"@en ; skos:definition "It barks" ; skos:altLabel "Hound" ;
   rdfs:subClassOf :a, [ a owl:Restriction ; owl:onProperty :eats ; owl:someValuesFrom :c ] .
:c a owl:Class ; rdfs:label "Katze"@de, "Cat"@en ; rdfs:subClassOf :a .
:p a owl:Class ; rdfs:label "Pflanze"@de, "Plant"@en ; rdfs:subClassOf :life .
:old a owl:Class ; rdfs:label "Dodo"@en ; owl:deprecated true .
"""
OBO = """format-version: 1.2

[Term]\nid: X:0\nname: Life

[Term]\nid: X:1\nname: Animal\nis_a: X:0 ! Life

[Term]\nid: X:11\nname: Dog\ndef: "It barks" [ISBN:1]\nsynonym: "Hound" EXACT []\nis_a: X:1 ! Animal
relationship: eats X:12 ! Cat

[Term]\nid: X:12\nname: Cat\nis_a: X:1 {source="a"}

[Term]\nid: X:2\nname: Plant\nis_a: X:0

[Term]\nid: X:9\nname: Dodo\nis_obsolete: true

[Typedef]\nid: eats\nname: eats
"""


def rubric(kind, english, german=None):
    labels = (
        f'<Label xml:lang="de">{german}</Label>' * bool(german) + f'<Label xml:lang="en">{english}</Label>'
    )
    return f'<Rubric kind="{kind}">{labels}</Rubric>'


CLAML = f"""<?xml version="1.0"?>
<!DOCTYPE ClaML SYSTEM "http://example.org/ClaML.dtd">
<ClaML version="2.0.0">
<Class code="1"><SubClass code="11"/><SubClass code="12"/>{rubric("preferred", "Animal", "Tier")}</Class>
<Class code="11"><SuperClass code="1"/>{rubric("preferred", "Dog", "Hund")}{rubric("definition", "It barks")}
{rubric("inclusion", "Hound")}{rubric("exclusion", "Wolf")}</Class>
<Class code="12"><SuperClass code="1"/>{rubric("preferred", "Cat", "Katze")}</Class>
<Class code="2">{rubric("preferred", "Plant", "Pflanze")}</Class></ClaML>"""


def element(code, english, german, inner=""):
    names = f'<name xml:lang="de">{german}</name><name xml:lang="en">{english}</name>'
    return f'<item code="{code}">{names}{inner}</item>'


DOG = element(11, "Dog", "Hund", "<definition>It barks</definition><synonym>Hound</synonym>")
XML = f"""<?xml version="1.0"?>
<list>{element(1, "Animal", "Tier", DOG + element(12, "Cat", "Katze"))}
{element(2, "Plant", "Pflanze")}</list>"""
FILES = {"SKOS": SKOS, "OWL": OWL, "OBO": OBO, "ClaML": CLAML, "XML": XML} | {
    f"{name} as {syntax}": rdflib.Graph().parse(data=text).serialize(format=syntax)
    for name, text in (("SKOS", SKOS), ("OWL", OWL))
    for syntax in ("xml", "json-ld", "nt")
}


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("reading touched the network"))


@pytest.mark.parametrize("name", FILES)
def test_the_tree_and_its_texts(tmp_path, name):
    found = taxonomy(tmp_path, FILES[name])
    assert paths(found.tree) == {"Animal", "Animal > Dog", "Animal > Cat", "Plant"}
    dog = int(found.tree.encode(["Dog"]))
    assert found.texts == {dog: [Text("definition", "It barks"), Text("synonym", "Hound")]}
    assert found.tree.codes[dog] == {"OWL": "http://example.org/d", "OBO": "X:11"}.get(name[:3], "11")
    assert list(found.retired.values()) == ["Dodo"] * name.startswith("O")


@pytest.mark.parametrize("name", ["SKOS", "OWL as json-ld", "ClaML", "XML"])
def test_another_language(tmp_path, name):
    assert paths(read(tmp_path, FILES[name], language="de")) == {
        "Tier",
        "Tier > Hund",
        "Tier > Katze",
        "Pflanze",
    }
    with pytest.raises(ValueError, match="its languages are 'de', 'en'; set language"):
        read(tmp_path, FILES[name], language="fr")


@pytest.mark.parametrize("value", ['"Wolf"', 'SYSTEM "secret.txt"'])
@pytest.mark.parametrize("name", ["XML", "SKOS as xml"])
def test_entities_are_not_expanded(tmp_path, name, value):
    body = FILES[name].partition("?>")[2].replace("Dog", "&x;")
    with pytest.raises(ValueError, match="the XML entity &x;"):
        read(tmp_path, f'<?xml version="1.0"?><!DOCTYPE x [<!ENTITY x {value}>]>{body}')


@pytest.mark.parametrize(
    "context",
    [
        "http://example.org/c",
        [{}, "http://example.org/c"],
        {"@version": 1.1, "@import": "http://example.org/c"},
        {"a": {"@id": "http://example.org/a", "@context": "http://example.org/c"}},
    ],
)
def test_a_context_is_not_fetched(tmp_path, context, monkeypatch):
    monkeypatch.setattr(
        "rdflib.plugins.shared.jsonld.context.source_to_json", lambda *_: pytest.fail("fetched")
    )
    whole = {"@context": context, "@graph": json.loads(FILES["SKOS as json-ld"])}
    assert "Animal > Dog" in paths(read(tmp_path, json.dumps(whole)))
    with pytest.raises(ValueError, match=r"needs the context at 'http://example\.org/c'"):
        read(tmp_path, json.dumps({"@context": context, "@id": "x:1", "called": "Dog", "under": "x:2"}))


def test_the_terms_of_a_context_that_is_elsewhere_are_read_as_those_of_skos(tmp_path):
    concepts = [
        {"uri": f"x:{name}", "type": "Concept", "prefLabel": {"de": "-", "en": name}, "broader": above}
        for name, above in (("Animal", []), ("Dog", ["x:Animal"]), ("Plant", []))
    ]
    text = json.dumps({"@context": "http://example.org/c", "uri": "x:all", "conceptSet": concepts})
    assert paths(read(tmp_path, text)) == {"Animal", "Animal > Dog", "Plant"}


@pytest.mark.parametrize("name", ["SKOS", "SKOS as xml", "SKOS as json-ld", "ClaML", "XML"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="not valid"):
        read(tmp_path, FILES[name][:-30])


def test_several_parents_need_the_option(tmp_path):
    text = OBO.replace('is_a: X:1 {source="a"}', "is_a: X:2\nis_a: X:1")
    with pytest.raises(ValueError, match=r"'X:12' \(under 'X:2', 'X:1'\)"):
        read(tmp_path, text)
    assert "Plant > Cat" in paths(read(tmp_path, text, keep_parent="first"))


def test_parents_that_are_written_in_rarer_ways(tmp_path):
    within = "[ owl:intersectionOf (:a [ a owl:Restriction ]) ]"
    for relation in ("owl:equivalentClass", "rdfs:subClassOf"):
        assert "Animal > e" in paths(read(tmp_path, f"{OWL}:e a owl:Class ; {relation} {within} ."))
    assert "Plant > e" in paths(read(tmp_path, f"{SKOS}:p skos:narrower :e ."))
    assert (
        "011"
        in read(tmp_path, SKOS.replace('"11"', '"011"^^<http://www.w3.org/2001/XMLSchema#integer>')).codes
    )
    assert read(tmp_path, OBO.replace(" ! ", "\t! ")) == read(tmp_path, OBO)
