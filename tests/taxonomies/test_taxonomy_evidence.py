"""Tables in which a hasty guess would give another tree."""

import json

import pandas as pd
import pytest

from hierloss._settings import TaxonomyOptions
from hierloss._taxonomies.spec import Text
from hierloss._taxonomies.taxonomy import read_taxonomy
from hierloss.io import read_hierarchy
from tests.taxonomies.test_taxonomy_kinds import paths, read

ORPHANS = ["01", "01.1", *(f"01.1{x}" for x in range(1, 9)), *(f"0{x}.11" for x in range(2, 7))]
BESIDE = [
    {"code": top, "name": top, "children": [{"code": f"0{at}{x}", "name": f"n{x}"} for x in ("", 1, 2)]}
    for at, top in enumerate("AB", 1)
]


def taxonomy(tmp_path, text, **options):
    (tmp_path / "taxonomy").write_text(text, encoding="utf-8")
    return read_taxonomy(tmp_path / "taxonomy", TaxonomyOptions(**options))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("Heart failure / Heart attack / Broken arm", "Heart failure|Heart attack|Broken arm"),
        ("Family / Work / Travel / Money", "Family|Work|Travel|Money"),
        (
            "code,name / 03000000-1,Farming / 03100000-2,Crops / 03110000-5,Seeds",
            "Farming|Farming > Crops|Farming > Crops > Seeds",
        ),
        (
            "code,title / I,Infections / A00-A09,Gut / A00,Cholera / II,Growths / C00-C14,Mouth",
            "Infections|Infections > Gut|Infections > Gut > Cholera|Growths|Growths > Mouth",
        ),
        (
            "level,code,title / 1,29-0000,a / 2,29-1000,b / 3,29-1210,c / 4,29-1211,d / 4,29-1221,e",
            "a|a > b|a > b > c|a > b > c > d|a > b > c > e",
        ),
        (
            'code,title,note / 1,Farms,"Holds; say; / crops; herds; / more" / 11,Crops,"a; b; c / d; e; f"',
            "Farms|Farms > Crops",
        ),
        (
            "key,Level 1,Level 2,from,description / x7,A,B,2020-01-01,All. / x9,A,C,2021-01-01,The rest.",
            "A|A > B|A > C",
        ),
        (
            "code,title / 11,FarmingT / 111,Crop ProductionT / 1111,Oilseeds / 112,Herds*",
            "Farming|Farming > Crop Production|Farming > Crop Production > Oilseeds|Farming > Herds",
        ),
        (
            "code,title / SECTION A,Farms / , / 01,Crops /  / 01.1,Rice / SECTION B,Mines / 05,Coal",
            "Farms|Farms > Crops|Farms > Crops > Rice|Mines|Mines > Coal",
        ),
        (
            "id A,id B,name A,name B / 05,05001,North,Hill / 05,05002,North,Dale / 08,08001,South,Bay",
            "North|North > Hill|North > Dale|South|South > Bay",
        ),
        ("01.01,Horses / 0101.21,Studs / 01.02,Cattle", "Horses|Horses > Studs|Cattle"),
        ("31,Food / 311-312,Meals / 3111,Meat / 32,Cloth", "Food|Food > Meals|Food > Meals > Meat|Cloth"),
        (
            "76-XX,Fluids / 76Xxx,Gases / 76X05,Plasma / 76Axx,Basics",
            "Fluids|Fluids > Gases|Fluids > Gases > Plasma|Fluids > Basics",
        ),
    ],
)
def test_it_is_read_as_a_person_would(tmp_path, lines, expected):
    assert paths(read(tmp_path, lines.replace(" / ", "\n"))) == set(expected.split("|"))


def test_a_stated_parent_beats_the_digits_and_the_difference_is_reported(tmp_path):
    found = taxonomy(tmp_path, "code,title,parent\n2,b,\n1,a,\n11,c,1\n12,d,1\n21,e,1")
    assert paths(found.tree) == {"a", "b", "a > c", "a > d", "a > e"}
    assert "if nested by the codes' digits: 1, such as '21' under '2', not '1'." in found.description


def test_titles_that_a_page_broke_are_joined(tmp_path):
    lines = ["1,Farms", *(f"1{x},Growing of cereals of class {x} and of\n,other crops" for x in range(1, 6))]
    found = taxonomy(tmp_path, "\n".join(lines))
    assert found.tree.names[2] == "Growing of cereals of class 1 and of other crops"
    assert "the rest of the title above them: 3, 5, 7, 9, 11." in found.description


def test_records_deep_in_json_with_titles_in_two_languages(tmp_path):
    codes = [
        {"Code": code, "name": name, "name_fr": french, "CodeParent": code[:-1]}
        for code, name, french in (("A", "Arts", "Arts"), ("AB", "Dance", "Danse"), ("C", "Law", "Droit"))
    ]
    text = json.dumps({"List": {"Number": 214, "Issued": {"format": "YYYY"}, "Codes": {"Code": codes}}})
    assert paths(read(tmp_path, text)) == {"Arts", "Arts > Dance", "Law"}
    assert paths(read(tmp_path, text, language="fr")) == {"Arts", "Arts > Danse", "Droit"}


def test_definitions_notes_and_synonyms_are_kept(tmp_path):
    text = "code,title,definition,synonyms,excludes\n1,Farms,Growing things,Ranches,Mines\n11,Crops,,,"
    assert taxonomy(tmp_path, text).texts == {
        1: [Text("definition", "Growing things"), Text("synonym", "Ranches")]
    }


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['node "a" {', 'label="b";', "}", 'node "c" {', 'label="d";', "}"], "the syntax of another format"),
        ([f"This is line {x} of a letter that lists nothing at all." for x in "abc"], "are sentences"),
        (["code,title", "1,a", "11,b", ",Odd", "12,c", "13,d"], "a tenth of the lines"),
        ([f"{x}  Drugs of kind   {x}{x}" for x in "abcdef"], "columns that spaces align"),
        (["Oak", "    Acorn", "Elm", "Ash"], "either the indented names are children, or .* flat list"),
        (["1,a", "11,b", "12,c", "1.1E+17,d"], "line 4: a spreadsheet seems to have turned a code"),
        (
            [f"{x},t{'abcdefghijklmnop'[at]}" for at, x in enumerate(ORPHANS)],
            "5 codes such as '02.11' extend no",
        ),
        (["n,name,kind", "1,a,", "2,b,1", "3,c,1", "4,d,2", "5,e,3"], "either 'kind' is the 'n' of each"),
        (
            ["code,title,level", *(f"1{x}0,t{x},{'ab'[x > 0]}" for x in (0, 1, 2)), "111,u,b", "200,v,a"],
            "same 'level'",
        ),
        (
            ["level,code,title", "1,1,a", "2,11,b", *(f"1,11{x},c{x}" for x in range(5)), "2,1141,d"],
            "'110' and 4 more at the top",
        ),
        (
            ["area,Level 1,Level 2", *(f"{'NESW'[x // 4]}x,a{x},b{x}{y}" for x in range(16) for y in "yz")],
            "'area' seems to be a level",
        ),
        ([json.dumps(BESIDE)], "4 codes stand beside one that they extend"),
        (["a,b", "c,d", "e,f"], "either .* only child, or .* flat list; set kind to edges or paths"),
    ],
)
def test_an_unlikely_or_ambiguous_reading_is_refused(tmp_path, lines, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "\n".join(lines))


def test_official_files(shared):
    folder = shared / "taxonomies"
    for row in pd.read_csv(folder / "expected.tsv", sep="\t").itertuples():
        tree = read_hierarchy(folder / row.file, keep_parent="first" if row.file.endswith("obo") else None)
        assert (len(tree) - 1, len(tree.leaves), tree.height) == (row.nodes, row.leaves, row.height), row.file
        code, title, parent = row.example.split(" | ")
        node = tree.codes.index(code)
        assert (tree.names[node], tree.codes[tree.parents[node]]) == (title, parent)


def test_an_xml_element_that_names_another_node_is_its_parent(tmp_path):
    parents = {"100": "", "110": "100", "111": "100", "112": "110", "200": "", "210": "200", "211": "210"}
    items = "".join(
        f'<item status="on"><code>{code}</code><name><n>En {code}</n><n xml:lang="fr">Fr</n></name>'
        f"{up and f'<category>{up}</category>'}</item>"
        for code, up in parents.items()
    )
    found = taxonomy(tmp_path, f'<list xml:lang="en">{items}</list>')
    tree = found.tree
    assert {tree.codes[x]: tree.codes[up] for x, up in enumerate(tree.parents.tolist()) if x} == parents
    assert tree.names[1] == "En 100"
    assert "'111' under '110', not '100'" in found.description


def test_xml_records_whose_text_is_their_code(tmp_path):
    keys = '<key cap="Tree">7</key><key parent="7" cap="Oak">3</key><key parent="7" cap="Fir">5</key>'
    tree = taxonomy(tmp_path, f'<keys>{keys}<key cap="Dog">9</key></keys>').tree
    assert sorted(tree.decode(tree.leaves)) == ["Dog", "Tree > Fir", "Tree > Oak"]


def test_a_column_that_groups_a_flat_list_is_not_dropped_in_silence(tmp_path):
    text = "id,name,Bereich\n" + "\n".join(f"{x + 100},name {x},{x % 5 + 11}" for x in range(40))
    with pytest.raises(ValueError, match="'Bereich' seems to be a level"):
        taxonomy(tmp_path, text)
    assert taxonomy(tmp_path, text, parent="Bereich").tree.height == 2


@pytest.mark.parametrize(("language", "leaf"), [(None, "Tree > Oak"), ("fr", "Arbre > Chêne")])
def test_level_columns_are_read_in_the_chosen_language(tmp_path, language, leaf):
    lines = ["group fr,group en,class fr,class en", "Arbre,Tree,Chêne,Oak", "Arbre,Tree,Sapin,Fir"]
    tree = taxonomy(tmp_path, "\n".join([*lines, "Bête,Beast,Chien,Dog"]), language=language).tree
    assert (tree.height, leaf in tree.decode(tree.leaves)) == (2, True)


def test_options_that_leave_no_level_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no column is left"):
        taxonomy(tmp_path, "Level 1,Level 2\nA,B\nA,C\nD,E", code="Level 1", title="Level 2")


def test_a_code_on_two_lines_is_reported(tmp_path):
    text = "code,title\n10,Food\n10.2,Fish\n10.2,Fish\n10.3,Fruit"
    assert "such as '10.2'" in taxonomy(tmp_path, text).description
