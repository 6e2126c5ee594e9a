"""One small tree, written as many publishers would write it."""

import json
import re

import pytest

from hierloss._settings import TaxonomyOptions
from hierloss._taxonomies.taxonomy import read_taxonomy
from hierloss.io import read_hierarchy

TREE = {"Animal", "Animal > Dog", "Animal > Dog > Pug", "Animal > Cat", "Plant", "Plant > Oak", "Plant > Elm"}
ORDER = ["Animal", "Dog", "Pug", "Cat", "Plant", "Oak", "Elm"]
EDGES = [("Animal", "Dog"), ("Dog", "Pug"), ("Animal", "Cat"), ("Plant", "Oak"), ("Plant", "Elm")]
ROOTED = [("Life", "Animal"), ("Life", "Plant"), *EDGES]
PARENT = {child: parent for parent, child in EDGES}
PATH = {path.split(" > ")[-1]: path for path in TREE}
ID = dict(zip(ORDER, ["7", "31", "4", "52", "18", "90", "66"], strict=True))
LEAVES = [PATH[name].split(" > ") for name in ("Pug", "Cat", "Oak", "Elm")]


def edges(form, header="", pairs=ROOTED):
    return header + "".join(form.format(p=parent, c=child) + "\n" for parent, child in pairs)


def rows(form, header="", top="", codes=None):
    """A line for each node."""
    ids = dict(zip(ORDER, codes.split(), strict=True)) if codes else ID
    return header + "".join(
        form.format(
            id=ids[name],
            name=name,
            up=ids.get(PARENT.get(name), top),
            up_name=PARENT.get(name, top),
            path=PATH[name],
            n=n,
            level=PATH[name].count(">") + 1,
            indent="\t" * PATH[name].count(">"),
            cells=",".join([*PATH[name].split(" > "), "", ""][:3]),
        )
        + "\n"
        for n, name in enumerate(ORDER, 1)
    )


def nest(make, parent=None):
    return [make(name, nest(make, name)) for name in ORDER if PARENT.get(name) == parent]


def keyed(make, parent=None):
    return dict(make(name, keyed(make, name)) for name in ORDER if PARENT.get(name) == parent)


PLAIN = {
    "paths": rows("{path}"),
    "leaf paths": "".join(">".join(path) + "\n" for path in LEAVES),
    "paths under a header": rows("{path}", "Category\n"),
    "paths under a title": rows("{path}", "Living things, 2024 edition\n\n"),
    "paths under comments": rows("{path}", "# Things, 2024\n#more\n"),
    "quoted paths": rows('"{path}"'),
    "paths with notes": rows("{path},all about it", "path,notes\n"),
    "slashes": rows("{path}").replace(" > ", "/"),
    "leading slashes": rows("/{path}").replace(" > ", "/"),
    "colons": rows("{path}").replace(" > ", "::"),
    "dots": rows("{path}").replace(" > ", "."),
    "bars": rows("{path}").replace(" > ", " | "),
    "arrow paths": rows("{path}").replace(" > ", " -> "),
    "edges": edges("{p},{c}"),
    "edges of a forest": edges("{p}\t{c}", pairs=EDGES),
    "edges under a header": edges("{p};{c}", "Parent;Child\n"),
    "edges under a title": edges("{p},{c}", "Living things\n\nsource,target\n"),
    "edges under foreign words": edges("{p},{c}", "Ylä,Ala\n"),
    "edges typed with spaces": edges("{p}, {c}", "parent, child\n"),
    "edges with a top row": edges("{p},{c}", "parent,child\n,Life\n"),
    "space edges": edges("{p} {c}"),
    "space edges under a header": edges("{p}   {c}", "parent child\n"),
    "space edges under a title": edges("{p} {c}", "All living things\n"),
    "arrow edges": edges("{p} -> {c}"),
    "child first": edges("{c},{p}"),
    "child first under a header": edges("{c},{p}", "category,parent_category\n", EDGES),
    "child first with tops": rows("{name},{up_name}"),
    "child first with null tops": rows("{name},{up_name}", "name,parent\n", top="NULL"),
    "names with descriptions": rows("{name},{up_name},What {name} means", "name,parent,description\n"),
    "child lists": "Life\tAnimal\tPlant\nAnimal\tDog\tCat\nDog\tPug\nPlant\tOak\tElm\n",
    "child lists after colons": "Life: Animal, Plant\nAnimal: Dog, Cat\nDog: Pug\nPlant: Oak, Elm\n",
    "json graph": json.dumps({"nodes": ORDER, "links": [{"source": p, "target": c} for p, c in EDGES]}),
    "json paths in a wrapper": json.dumps({"data": sorted(TREE)}),
    "child lists with spaces": "Life Animal Plant\nAnimal Dog Cat\nDog Pug\nPlant Oak Elm\n",
    "child lists under a header": "parent,children\nAnimal,Dog,Cat\nDog,Pug\nPlant,Oak,Elm\n",
    "levels": rows("{cells}"),
    "ragged levels": "".join(",".join(path) + "\n" for path in LEAVES),
    "numbered levels": rows("{cells}", "Level 1,Level 2,Level 3\n"),
    "named levels": rows("{cells},x", "Kingdom,Family,Breed,Notes\n"),
    "levels from the bottom": "L3,L2,L1\nPug,Dog,Animal\n,Cat,Animal\n,Oak,Plant\n,Elm,Plant\n",
    "merged levels": "Category,Subcategory,Item\nAnimal,Dog,Pug\n,Cat,\nPlant,Oak,\n,Elm,\n",
    "outline in columns": rows("{indent}{name}").replace("\t", ","),
    "outline with tabs": rows("{indent}{name}"),
    "outline with bullets": rows("{indent}- {name}").replace("\t", "  "),
    "outline by level number": rows("{level},{name}", "Level,Name\n"),
    "json dicts": json.dumps(keyed(lambda name, below: (name, below)), indent=1),
    "json dicts with nulls": json.dumps(keyed(lambda name, below: (name, below or None))),
    "json dicts and lists": '{"Animal": {"Dog": ["Pug"], "Cat": []}, "Plant": ["Oak", "Elm"]}',
    "json mixed lists": '{"Life": [{"Animal": [{"Dog": ["Pug"]}, "Cat"]}, {"Plant": ["Oak", "Elm"]}]}',
    "json child lists": '{"Animal": ["Dog", "Cat"], "Dog": ["Pug"], "Plant": ["Oak", "Elm"]}',
    "json parents": json.dumps({name: PARENT.get(name) for name in ORDER}),
    "json objects": json.dumps(nest(lambda name, below: {"name": name, "children": below})),
    "json root object": json.dumps(
        {
            "label": "Life",
            "subcategories": nest(lambda n, below: {"label": n, "size": 3, "subcategories": below}),
        }
    ),
    "json in a wrapper": json.dumps(
        {"version": "2", "categories": nest(lambda name, below: {"title": name, "branches": below})}
    ),
    "json keyed objects": json.dumps(keyed(lambda n, below: (n, {"description": "x", "children": below}))),
    "json paths": json.dumps(sorted(TREE)),
    "json path lists": json.dumps(LEAVES),
    "json edges": json.dumps(ROOTED),
    "json edge objects": json.dumps([{"parent": p, "child": c} for p, c in ROOTED]),
    "newick": "(((Pug)Dog,Cat)Animal,(Oak,Elm)Plant)Life;",
    "newick laid out": "[a comment]\n(\n  (('Pug')Dog, Cat[&x=1])'Animal',\n  (Oak, Elm)Plant\n);\n",
}
CODED = {
    "id - path": rows("{id} - {path}", "# version 3\n"),
    "id: path": rows("{id}: {path}"),
    "id path": rows("{id} {path}"),
    "id, path": rows("{id}, {path}", "id, path\n"),
    "bars in a path column": rows("{id},{path}", "id,path\n").replace(" > ", "|"),
    "id and path columns": rows("{id},{path}"),
    "path and id columns": rows("{path}\t{name}\t{id}", "Full path\tName\tCode\n"),
    "id parent name": rows("{id},{up},{name}", "id,parent_id,name\n"),
    "a footnote": rows("{id},{up},{name}", "id,parent,name\n") + "\nSource: our own count\n",
    "id name parent": rows("{id},{name},{up}", "CategoryID,CategoryName,ParentCategoryID\n", top="0"),
    "parent id name": rows("{up};{id};{name}", "broader;notation;prefLabel\n", top="NULL"),
    "id parent name without a header": rows("{id},{up},{name}"),
    "id name parent without a header": rows("{id}|{name}|{up}", top="-1"),
    "parents under foreign words": rows("{id};{name};{up}", "Tunnus;Nimi;Ylätaso\n"),
    "parents beside row numbers": rows(
        "{n},{level},{id},{up},{name}", "Order,Level,Code,Parent,Description\n"
    ),
    "parents by name": rows("{id},{name},{up_name}", "id,name,parent\n"),
    "parents by id and name": rows("{id},{name},{up},{up_name}", "id,name,parent id,parent name\n"),
    "parents with long descriptions": rows("{id},On {name},{name},{up}", "code,definition,title,parent\n"),
    "levels with an id": rows("{id},{cells}"),
    "numbered levels with an id": rows("{cells},{id}", "Tier 1,Tier 2,Tier 3,ID\n"),
    "outline with codes": rows("{indent}{id}\t{name}"),
    "outline with titles apart": rows("{id},{indent}{name}").replace("\t", ","),
    "json objects": json.dumps(nest(lambda n, below: {"id": int(ID[n]), "name": n, "children": below})),
    "json keyed by code": json.dumps(keyed(lambda n, below: (ID[n], {"title": n, "children": below}))),
    "json records": json.dumps([{"id": ID[n], "name": n, "parent": ID.get(PARENT.get(n))} for n in ORDER]),
    "json keyed records": json.dumps({ID[n]: {"name": n, "parent": ID.get(PARENT.get(n))} for n in ORDER}),
    "json lines": rows('{{"id": {id}, "parentId": {up}, "name": "{name}"}}', top="null"),
    "json records with child ids": json.dumps(
        [{"id": ID[n], "name": n, "children": [ID[c] for p, c in EDGES if p == n]} for n in ORDER]
    ),
}
NESTED = [
    "01 011 0111 012 02 021 022",
    "1 11 111 12 2 21 22",
    "1 1.1 1.1.1 1.10 10 10.1 10.2",
    "1. 1.1. 1.1.1. 1.2. 2. 2.1. 2.2.",
    "01 01.1 01.11 01.2 02 02.1 02.2",
    "A A1 A1.1 A2 B B1 B2",
    "A AB ABC AC B BA BB",
    "A 01 011 02 B 05 06",
    "31-33 311 3111 321 44-45 441 452",
    "A00-B99 A00-A09 A01 B20 C00-D49 C00 D10",
    "11-0000 11-1000 11-1010 11-2000 13-0000 13-1000 13-2000",
    "1000 1100 1110 1200 2000 2100 2200",
    "10000000 10100000 10101500 10110000 11000000 11100000 11110000",
    "01 01-01 01-01-01 01-02 02 02-01 02-02",
]
NESTED_FORMS = [
    ("{id},{name}", ""),
    ("{id} {name}", ""),
    ("{name};{id}", "Nimike;Tunnus\n"),
    ("{n}\t{level}\t{id}\t{name}", "Classification of things\n\nNo.\tLevel\tCode\tDescription\n"),
]


def read(tmp_path, text, **options):
    (tmp_path / "taxonomy").write_text(text, encoding="utf-8")
    return read_hierarchy(tmp_path / "taxonomy", **options)


def offers(error):
    """The options of each reading that a refusal offers."""
    return [eval(f"dict({x})") for x in re.findall(r"^  In Python: (.*)$", str(error), re.MULTILINE)]


def paths(tree):
    return set(tree.decode(range(1, len(tree))))


def codes(tree):
    return {path[-1]: code for path, code in zip(tree.paths[1:], tree.codes[1:], strict=True)}


@pytest.mark.parametrize("form", PLAIN)
def test_a_tree_of_names(tmp_path, form):
    tree = read(tmp_path, PLAIN[form])
    assert paths(tree) == TREE
    assert tree.codes is None


@pytest.mark.parametrize("form", CODED)
def test_a_tree_with_codes(tmp_path, form):
    tree = read(tmp_path, CODED[form])
    assert paths(tree) == TREE
    assert codes(tree) == ID


@pytest.mark.parametrize("scheme", NESTED)
@pytest.mark.parametrize(("form", "header"), NESTED_FORMS)
def test_codes_nested_by_prefix(tmp_path, scheme, form, header):
    text, options = rows(form, header, codes=scheme), {}
    if len(set(map(len, scheme.split()))) == 1 and "{level}" not in form:  # nothing else shows that they nest
        with pytest.raises(ValueError, match="nothing but the look of the codes") as error:
            read(tmp_path, text)
        options = offers(error.value)[0]
    tree = read(tmp_path, text, **options)
    assert paths(tree) == TREE
    assert codes(tree) == dict(zip(ORDER, scheme.split(), strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A > Other\nB > Other\nA > A", "A|B|A > Other|B > Other|A > A"),
        ("category,subcategory\nA,Other\nB,Other\nA,A", "A|B|A > Other|B > Other|A > A"),
        ('{"A": ["Other", "A"], "B": ["Other"]}', "A|B|A > Other|B > Other|A > A"),
        ("((Other,A)A,(Other)B);", "A|B|A > Other|B > Other|A > A"),
        ("NA > 01\nNA > 1.10\nNone > 1.1", "NA|None|NA > 01|NA > 1.10|None > 1.1"),
        ("parent,child\nNA,01\nNA,1.10\nNone,1.1", "NA|None|NA > 01|NA > 1.10|None > 1.1"),
        ('{"NA": ["01", 1.10], "None": [1.1]}', "NA|None|NA > 01|NA > 1.10|None > 1.1"),
        ("r,NA\nr,None\nNA,01", "NA|None|NA > 01"),
        (
            "Food, drink > Tea/coffee\nFood, drink > Jam",
            "Food, drink|Food, drink > Tea/coffee|Food, drink > Jam",
        ),
        ("FOOD > US\nFood > us\nFood > jam", "Food|Food > US|Food > us|Food > jam"),
        ("l1,l2\nFOOD,a\nFood,b", "Food|Food > a|Food > b"),
        ('r,"a, b"\nr,c/d', "a, b|c/d"),
        ("Books\nTV/video\nToys and games", "Books|TV/video|Toys and games"),
        (
            "id,name\n" + "".join(f"{i},n{'x' * i}\n" for i in range(1, 13)),
            "|".join("n" + "x" * i for i in range(1, 13)),
        ),
        ("1 - a, b\n11 - c, d\n12 - e, f", "a, b|a, b > c, d|a, b > e, f"),
        ("1,a\n11,a > 5\n12,b\n2,c", r"a|c|a > a \> 5|a > b"),
        ("01\n011\n012\n02\n021", "01|02|01 > 011|01 > 012|02 > 021"),
        ("1 - A > 11 - B\n1 - A > 12 - C\n2 - D", "1 - A|2 - D|1 - A > 11 - B|1 - A > 12 - C"),
        (
            "Pug,Dog,Animal\nLab,Dog,Animal\nManx,Cat,Animal",
            "Animal|Animal > Dog|Animal > Cat|Animal > Dog > Pug|Animal > Dog > Lab|Animal > Cat > Manx",
        ),
        ("(('a b':1,'it''s, c':2):1,d:3);", "d|(a b, it's, c)|(a b, it's, c) > a b|(a b, it's, c) > it's, c"),
        ("((b,a)100,(c,d)100);", "(a, b)|(c, d)|(a, b) > a|(a, b) > b|(c, d) > c|(c, d) > d"),
        ("(Other) > a\n(Other) > b", "(Other)|(Other) > a|(Other) > b"),
        ("#1 fans > a\n#tags > b", "#1 fans|#tags|#1 fans > a|#tags > b"),
        (
            "parent1,child1\nparent1,child2\nparent2,child3",
            "parent1|parent2|parent1 > child1|parent1 > child2|parent2 > child3",
        ),
        ("Root,Category\nRoot,Group\nGroup,Item", "Category|Group|Group > Item"),
        ("a,b\nb,c\nc,d", "b|b > c|b > c > d"),
        ('{"name": ["title"], "id": ["code", "label"]}', "name|id|name > title|id > code|id > label"),
    ],
)
def test_names_stay_as_they_are_written(tmp_path, text, expected):
    assert paths(read(tmp_path, text)) == set(expected.split("|"))


@pytest.mark.parametrize(
    "header", ["Sector code,Sector,Group code,Group", "Part,Part title,Group,Group title"]
)
def test_a_code_and_a_name_for_each_level(tmp_path, header):
    tree = read(tmp_path, header + "\nA,Farms,100,Crops\nA,Farms,110,Other\nB,Mines,200,Other\n")
    assert tree.decode(tree.encode(["B", "110", "200"])) == ["Mines", "Farms > Other", "Mines > Other"]


@pytest.mark.parametrize(
    "text",
    [
        "r,a,2\nr,b,0.5\na,c,1",
        "child;parent;length\na;r;2\nb;r;0,5\nc;a;1",
        "r a 2\nr b .5\na c 1",
        "((c)a:2,b:0.5)r;",
    ],
)
def test_edge_lengths(tmp_path, text):
    for lengths, expected in ((True, 3.5), (False, 3)):
        tree = read(tmp_path, text, lengths=lengths)
        assert tree.distance(*tree.encode(["b", "c"])).item() == expected


@pytest.mark.parametrize(
    "text",
    [
        PLAIN["paths"],
        PLAIN["edges"],
        CODED["id - path"],
        CODED["id parent name without a header"],
        rows("{id},{name}", codes=NESTED[0]),
    ],
)
def test_the_order_of_the_lines_does_not_matter(tmp_path, text):
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    first = read(tmp_path, text)
    for other in (lines[::-1], sorted(lines), lines[3:] + lines[:3], lines + lines[:1]):
        tree = read(tmp_path, "\n".join(other))
        assert (tree, tree.paths) == (first, first.paths)


def test_the_description_says_how_the_file_was_read(tmp_path):
    read(tmp_path, "Things\n\n" + CODED["id parent name"])
    text = read_taxonomy(tmp_path / "taxonomy", TaxonomyOptions()).summary()
    assert text.splitlines()[:2] == [
        f"{tmp_path / 'taxonomy'}: text, encoding utf-8, delimiter ',', header on line 3, skip 1.",
        "Kind parents: nested by parent 'parent_id', code 'id', title 'name'.",
    ]
    assert "8 nodes with the root, 4 leaves, height 3, with codes" in text
    assert ["2", "4", "3"] in map(str.split, text.splitlines())
    assert "  Animal [7]\n    Dog [31]\n    Cat [52]" in text
