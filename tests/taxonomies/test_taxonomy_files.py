"""Taxonomy files: containers, options, refusals, limits and the published ones."""

import gzip
import subprocess
import sys

import pandas as pd
import pytest
from xlsxwriter import Workbook

from hierloss._taxonomies import spec
from hierloss.io import read_hierarchy
from tests.taxonomies.test_taxonomy_kinds import CODED, ID, TREE, codes, offers, paths, read

DAG = "r,a\nr,b\na,c\nb,c\na,d\n"


def workbook(path, **sheets):
    with Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at, 0, row)
    return path


def test_any_container_under_any_name(tmp_path):
    text = CODED["id parent name"]
    cells = [
        [int(cell) if cell.isdigit() else cell for cell in line.split(",")] for line in text.splitlines()
    ]
    (tmp_path / "a.json").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    workbook(tmp_path / "b.txt", About=[["Read me"]], Tree=[["Things"], [], *cells])
    pd.DataFrame(cells[1:], columns=cells[0]).replace("", None).to_parquet(tmp_path / "c.csv")
    for name in ("a.json", "b.txt", "c.csv"):
        tree = read_hierarchy(tmp_path / name)
        assert (paths(tree), codes(tree)) == (TREE, ID)


def test_two_like_sheets_need_the_option(tmp_path):
    file = workbook(tmp_path / "t.xlsx", Old=[["a > b"], ["a > c"]], New=[["a > b"], ["a > d"]])
    with pytest.raises(ValueError, match=r"'Old', 'New'; set sheet"):
        read_hierarchy(file)
    assert paths(read_hierarchy(file, sheet="new")) == {"a", "a > b", "a > d"}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (DAG, {"keep_parent": "first"}, "a|b|a > c|a > d"),
        (DAG, {"keep_parent": "last"}, "a|b|b > c|a > d"),
        ("a,c\nb,c", {"keep_parent": "first"}, "a|b|a > c"),
        ("a,c\nb,c", {"kind": "parents"}, "a|b"),
        ("a,c\nb,c", {"kind": "levels"}, "a|b|a > c|b > c"),
        ("a,b,c\nd,e", {"kind": "edges"}, "a|d|a > b|a > c|d > e"),
        ("a,b,c\nd,e", {"kind": "levels"}, "a|d|a > b|a > b > c|d > e"),
        ("New York\nNew Delhi", {"kind": "paths"}, "New York|New Delhi"),
        ("a - b\na - c, d", {"sep": " - "}, "a|a > b|a > c, d"),
        ("a;b\na;c", {"sep": ";"}, "a|a > b|a > c"),
        ("x,y,z\nb,q,a\nc,q,a", {"columns": ["Z", "x"], "kind": "levels"}, "a|a > b|a > c"),
        ("1,a\n2,b\n3,c\n4,d\n5,e\n6,f\n7,g\n8,h\n9,i\n10,j", {"kind": "codes"}, "a|b|c|d|e|f|g|h|i|a > j"),
    ],
)
def test_options(tmp_path, text, options, expected):
    assert paths(read(tmp_path, text, **options)) == set(expected.split("|"))


def test_internal_labels(tmp_path):
    assert len(read(tmp_path, "a > b").labels) == 1
    assert read(tmp_path, "a > b", internal_labels=True).internal_labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# nothing\n", "no nodes"),
        ("id,parent,name\n", "no nodes"),
        ("{}", "at least one node"),
        (DAG, r"line 4: .* 'c' \(under 'a', 'b'\).*--keep-parent.*taxonomy_options.keep_parent="),
        (DAG.replace(",", " "), r"'c' \(under 'a', 'b'\)"),
        ('{"r": ["a", "b"], "a": ["c"], "b": ["c"]}', r"'c' \(under 'a', 'b'\)"),
        ("id,parent,name\n1,,a\n2,,b\n3,1,c\n3,2,c", r"line 5: .* '3' \(under '1', '2'\)"),
        ("a,c\nb,c", "one node has two parents"),
        (
            "id,parent,name\n1,,a\n" + "".join(f"{x + 10},7,b\n" for x in range(18)),
            "without their parent: 18",
        ),
        ("01,a\n011,b\n111,c\n112,d\n012,e\n11,f\n111,g", "line 3: 2 codes such as '111' .* leading zero"),
        ("r,x\na,b\nb,c\nc,a", "cycle: .*'a'"),
        ("a > b\na > > c", "line 2: a name below 'a' is empty"),
        ("l1,l2,l3\nA,B,\nA,,C", "line 3: the levels 'A', '', 'C' have a gap"),
        ("l1,l2\nA,B\nA,C\n,D", "line 4: .* have a gap"),
        (
            "id,parent,name\n101,,a\n102,101,b\n103,1011,c",
            "line 4: the parent '1011' has no row.*nearest is '101'",
        ),
        ("id,parent,name\n01,,a\n02,1,b", "line 3: the parent '1' .* '01' has.*leading zero"),
        ("code,title\n1,a\n11,b\n11,c\n12,d", "line 4: the code '11' stands for both 'b' and 'c'"),
        ("code,title\n1,a\n101,b\n9,c\n901,d\n10,e\n1001,f", "line 2: .* lost a leading zero"),
        ("code,title\n1,a\n11,b\n,c\n12,d", "have no code or give no node: line 4"),
        ("1 - a\n2 - a > b\n3 - a > b", "line 3: 'a > b' has two codes"),
        ("r,a,1\nr,b,0\na,c,2", "line 2: the edge above 'b' has the length '0'.*lengths to false"),
        ('r,a\nr,"b\na,c', "line 2: a cell opens with a quote"),
        ('{"a": ["b",\n "c"}', "line 2: this is not valid JSON"),
        ('{"a": ["b"], "a": ["c"]}', "the key 'a' twice"),
        ("((a,b),c;", "not valid Newick"),
        ("(a b,c);", "'quotes'"),
        ("(a,b);(c,d);", "2 trees"),
        ("(a,a);", "named 'a'"),
        ('<?xml version="1.0"?>\n<a/>', "no elements in it have a code or a name"),
        ("(a,);", "a leaf has no name"),
        pytest.param(" > ".join("a" * 101), "the limit is 100", id="deep path"),
        pytest.param("".join(f"{i} {i + 1}\n" for i in range(5000)), "the limit is 100", id="deep edges"),
        pytest.param("(" * 5000 + "a" + ")" * 5000 + ";", "the limit is 100", id="deep newick"),
        pytest.param('{"a":' * 200 + "1" + "}" * 200, "the limit is 100", id="deep json"),
        pytest.param('{"a":' * 50000 + "1" + "}" * 50000, "too deeply", id="deeper json"),
        pytest.param("a > b\na > " + "c" * 1_000_001, "line 2: .* limit of 1,000,000", id="long cell"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message) as error:
        read(tmp_path, text)
    assert str(error.value).count(str(tmp_path)) == 1


@pytest.mark.parametrize("text", ["a\nb\nc\n", "(a,b,c);", "[{}, {}, {}]", "<a><b/><c/></a>"])
def test_a_file_far_past_the_limit_is_not_parsed(tmp_path, monkeypatch, text):
    monkeypatch.setattr("hierloss._taxonomies.taxonomy.MAX_NODES", 3)
    with pytest.raises(ValueError, match="more nodes than the limit"):
        read(tmp_path, text)


def test_sheets_that_are_levels_or_branches(tmp_path):
    levels = {
        "One": [["01", "Farms"], ["02", "Woods"]],
        "Two": [["011", "Hen"], ["012", "Owl"], ["021", "Fir"]],
    }
    expected = {"Farms", "Woods", "Farms > Hen", "Farms > Owl", "Woods > Fir"}
    assert paths(read_hierarchy(workbook(tmp_path / "a.xlsx", **levels))) == expected
    rows = sorted(levels["One"] + levels["Two"])
    with pytest.raises(ValueError, match="all the sheets together") as error:
        read_hierarchy(file := workbook(tmp_path / "b.xlsx", Farms=rows[:3], Woods=rows[3:]))
    assert paths(read_hierarchy(file, **offers(error.value)[0])) == expected
    workbook(file, Farms=rows[:3], Woods=rows[3:], Mines=[["03", "Mines"], ["031", "Coal"], ["031", "Salt"]])
    with pytest.raises(ValueError, match=r"make no tree.*Sheet 'Mines'"):
        read_hierarchy(file, sheet="*")


@pytest.mark.parametrize("text", ["a > b\na > c\na > d", "a,b\na,c\na,d\na,e"])
def test_too_many_nodes(tmp_path, monkeypatch, text):
    monkeypatch.setattr(spec, "MAX_NODES", 3)
    with pytest.raises(ValueError, match="more nodes than the limit"):
        read(tmp_path, text)


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="kind is 'edge'; choose from 'paths'"):
        read(tmp_path, DAG, kind="edge")
    with pytest.raises(ValueError, match="no column 'x'; its columns are 'parent', 'child'"):
        read(tmp_path, "parent,child\na,b", columns=["x"])


@pytest.mark.parametrize(
    ("file", "nodes", "height", "label", "path"),
    [
        ("taxonomies/google-with-ids.txt", 5596, 7, "3237", "Animals & Pet Supplies > Live Animals"),
        ("taxonomies/shopify.txt", 10596, 8, "gid://shopify/TaxonomyCategory/ap", "Animals & Pet Supplies"),
        ("taxonomies/iab-content-3.1.tsv", 705, 4, "179", "Attractions > Bars & Restaurants"),
        ("taxonomies/harmonized-system.csv", 6940, 3, "01", "Animals; live"),
        ("taxonomies/naics_2017.csv", 2197, 5, "311", "Manufacturing > Food Manufacturing"),
        ("taxonomies/naics_2017.xlsx", 2197, 5, "311", "Manufacturing > Food Manufacturing"),
        ("taxonomies/hwv.taxonomy", 1187, 6, "Agriculture", "Technology > Agriculture"),
        ("taxonomies/inat21.csv", 16344, 7, "Annelida", "Animalia > Annelida"),
        ("taxonomies/clinc-domains.json", 161, 2, "routing", "banking > routing"),
        ("taxonomies/conifers.nwk", 55, 12, "Ginkgo", "Ginkgo"),
        ("data/lshtc_small/hierarchy.txt", 2388, 5, "22639", "22639"),
        ("data/clinc150_small/taxonomy.txt", 161, 2, "routing", "banking > routing"),
        ("data/naics/taxonomy.txt", 2210, 5, "23 Construction", "23 Construction"),
        ("data/onet_titles/taxonomy.txt", 1442, 4, "11-1", "11 > 11-1"),
        ("data/onet_tasks/taxonomy.txt", 1504, 5, "11-1", "11 > 11-1"),
        ("data/wordnet_leaf/taxonomy.txt.gz", 4157, 17, "abstraction.00002137", "abstraction.00002137"),
    ],
)
def test_published_taxonomies(shared, file, nodes, height, label, path):
    tree = read_hierarchy(shared / file)
    assert (len(tree), tree.height, tree.decode(tree.encode([label]))) == (nodes, height, [path])


def test_a_published_graph_is_refused_unless_a_parent_is_kept(shared):
    with pytest.raises(ValueError, match="25 nodes have several parents: '56'"):
        read_hierarchy(shared / "taxonomies/amazon531-dag.tsv")
    assert len(read_hierarchy(shared / "taxonomies/amazon531-dag.tsv", keep_parent="first")) == 532


def test_importing_loads_no_optional_reader():
    optional = {"scipy", "sklearn", "python_calamine", "xlsxwriter", "openpyxl", "newick"}
    check = f"import sys, hierloss.io; print({optional} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
