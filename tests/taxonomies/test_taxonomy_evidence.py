"""Tables in which a hasty guess would give another tree."""

import json
import re
import shlex

import pandas as pd
import pytest

import hierloss
from hierloss._cli.launch import compose_settings
from hierloss._settings import TaxonomyOptions
from hierloss._taxonomies.spec import Text
from hierloss._taxonomies.taxonomy import read_taxonomy
from hierloss.io import read_hierarchy
from tests.taxonomies.test_taxonomy_kinds import offers, paths, read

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
            "code,name,level / 03000000-1,Farming,1 / 03100000-2,Crops,2 / 03110000-5,Seeds,3",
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
            "nuts0,nuts1,nuts2 / AA,AA1,AA11 / AA,AA1,AA12 / AA,AA2,AA21 / BB,BB1,BB11",
            "AA|AA > AA1|AA > AA2|AA > AA1 > AA11|AA > AA1 > AA12|AA > AA2 > AA21|"
            "BB|BB > BB1|BB > BB1 > BB11",
        ),
        ("1,1,top,0 / 130,1,a,0 / 2,130,b,1 / 1200,2,c,1 / 540,1200,d,1", "a|a > b|a > b > c|a > b > c > d"),
        (
            "Code,Old code,Title / 1,,a / 11,12,b / 12,13,c / 13,,d / 2,,e / 21,22,f / 22,,g",
            "a|a > b|a > c|a > d|e|e > f|e > g",
        ),
        (
            "1,a / 1.1,b / 1.11,c / 1.12,d / 1.2,e / 1.21,f / 2,g",
            "a|a > b|a > b > c|a > b > d|a > e|a > e > f|g",
        ),
        ("1,a / 1.1,b / 1.9,c / 1.11,d / 1.12,e / 2,f", "a|a > b|a > c|a > d|a > e|f"),
        ("B1,x / B1.0,y / B18,a / B18.0,b / B18.00,c", "x|x > y|a|a > b|a > b > c"),
        ("<http://example.org/p1>\tbread / <http://example.org/p2>\tcake", "bread|cake"),
        (
            "A,,Farms / A,01,Crops / A,01.1,Rice / A,01.2,Oats / B,05,Coal / B,05.1,Peat / C,10,Food",
            "Farms|Farms > Crops|Farms > Crops > Rice|Farms > Crops > Oats|"
            "B|B > Coal|B > Coal > Peat|C|C > Food",
        ),
        (
            '[{"id": 1, "name": "A", "child_ids": [2]}, '
            '{"id": 2, "name": "B", "child_ids": [], "limits": ["rare"]}, '
            '{"id": 3, "name": "C", "child_ids": []}]',
            "A|A > B|C",
        ),
        (
            '[{"name": "A", "groups": [{"name": "B"}], "classes": [{"name": "C"}]}, {"name": "D"}]',
            "A|A > B|A > C|D",
        ),
    ],
)
def test_it_is_read_as_a_person_would(tmp_path, lines, expected):
    assert paths(read(tmp_path, lines.replace(" / ", "\n"))) == set(expected.split("|"))


def test_a_stated_parent_beats_the_digits_and_the_difference_is_reported(tmp_path):
    found = taxonomy(tmp_path, "code,title,parent\n2,b,\n1,a,\n11,c,1\n12,d,1\n21,e,1")
    assert paths(found.tree) == {"a", "b", "a > c", "a > d", "a > e"}
    assert "if nested by the codes' digits: 1, such as '21' under '2', not '1'." in found.description


def test_a_run_of_numbers_is_a_flat_list(tmp_path):
    assert read(tmp_path, "\n".join(f"L{x:04}" for x in range(5000))).height == 1


def test_a_code_beside_a_key_is_the_label(tmp_path):
    tree = read(tmp_path, "Key,Parent key,Code,Title\n7,,A,Farms\n8,7,01,Crops\n9,,B,Mines")
    assert tree.decode(tree.encode(["01"])) == ["Farms > Crops"]


@pytest.mark.parametrize("child", ['{"id": "c"}', '"c"'])
def test_an_id_under_several_parents_is_a_graph(tmp_path, child):
    text = f'[{{"id": "a", "children": [{child}]}}, {{"id": "b", "children": [{child}]}}]'
    assert taxonomy(tmp_path, text, keep_parent="all").other_edges == [("b", "c")]


def test_dashes_indent_titles_and_beat_a_column_of_depths(tmp_path):
    rows = [f"{'- ' * (x % 3)}Name {'abcdefghijklmnopqrstuvwx'[x]},{x % 3 // 2 + 1}" for x in range(24)]
    assert "Name d > Name e > Name f" in paths(read(tmp_path, "\n".join(["title,depth", *rows])))


def test_titles_that_echo_their_parents_are_a_sign_that_codes_nest(tmp_path):
    names = ["Farming", "Mining", "Retail", "Travel"]
    rows = [f"{a + 1}{b}00,{name} {b or ''}" for a, name in enumerate(names) for b in range(4)]
    assert read(tmp_path, "\n".join(rows)).height == 2


def test_a_level_column_beats_codes_that_only_look_nested(tmp_path):
    rows = [f"Field {'xyz'[x % 3]},Area {x},Topic {x}{y},{x + 11}0{y}" for x in range(12) for y in range(5)]
    assert "Field y > Area 4 > Topic 40" in paths(read(tmp_path, "\n".join(["Top,Middle,Low,Code", *rows])))


def test_labelled_rows_choose_the_reading(tmp_path):
    def check(labels):
        return hierloss.check(pd.DataFrame({"label": labels}), taxonomy=file)

    (file := tmp_path / "t.csv").write_text("title,isco,code\nBaker,7512,K7\nCook,5120,K2\nVet,2250,K9")
    assert check(["7512", "5120", "2250"]).empty and check(["K7", "K2"]).empty
    with pytest.raises(ValueError, match=r"t\.csv has none of the labels"):
        check(["1", "2", "3"])
    assert len(check(["7512"] * 100 + list("abcdefghijklmnopqrstuvwxyz"))) == 26
    file.write_text("1000,a\n1100,b\n1110,c\n1200,d\n2000,e\n2100,f")
    assert check(["1110", "1200", "2100"]).empty
    with pytest.raises(ValueError, match="nothing but the look"):
        check(["1000", "1100", "1110"])


BY_AREA = ["id,name,Zweig", *(f"{x + 100},name {x},{x % 5 + 11}" for x in range(40))]


@pytest.mark.parametrize(
    ("lines", "heights"),
    [
        (["Oak", "    Acorn", "Elm", "Ash"], [2, 1]),
        (["n,name,kind", "1,a,", "2,b,1", "3,c,1", "4,d,2", "5,e,3"], [2, 1]),
        (["a,b", "c,d", "e,f"], [2, 1]),
        (["Zweig,Feld,Artikel", "A,B,C", "A,B,D", "A,E,F", "G,H,I", "G,H,J"], [3, 3]),
        (["a,b,c", "d,e"], [2, 3]),
        (["My code,The title", "1000,a", "1100,b", "1110,c", "2000,d"], [3, 1]),
        (BY_AREA, [2, 1]),
        (['[{"name": "A", "children": [{"name": "B"}], "links": [{"name": "C"}]}, {"name": "D"}]'], [2, 2]),
        (['[{"id": 1, "name": "A", "limits": ["rare"]}, {"id": 2, "name": "B"}]'], [2, 1]),
    ],
)
def test_a_refusal_shows_readings_and_its_options_give_them(cli, tmp_path, lines, heights):
    (file := tmp_path / "t").write_text("\n".join(lines))
    message = cli("taxonomy", file, fails=True)
    trees = [read_hierarchy(file, **options) for options in offers(message)]
    assert [tree.height for tree in trees] == heights
    shown = re.findall(r": ([^:]*)\.\n(?s:.*?)  Options: (.*)\n  In a run: (.*)", message)
    for tree, (size, flags, overrides) in zip(trees, shown, strict=True):
        assert size in cli("taxonomy", file, *shlex.split(flags))
        settings = compose_settings(["data=text", *shlex.split(overrides)])
        assert read_taxonomy(file, settings.data.taxonomy_options).tree == tree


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
        (["1,a", "11,b", "12,c", "1.1E+17,d"], "line 4: .* have become numbers in a spreadsheet"),
        (
            [f"{x},t{'abcdefghijklmnop'[at]}" for at, x in enumerate(ORPHANS)],
            "5 codes such as '02.11' extend no",
        ),
        (
            ["code,title,level", *(f"1{x}0,t{x},{'ab'[x > 0]}" for x in (0, 1, 2)), "111,u,b", "200,v,a"],
            "no lower 'level'",
        ),
        (
            ["level,code,title", "1,1,a", "2,11,b", *(f"1,11{x},c{x}" for x in range(5)), "2,1141,d"],
            "'110' and 4 more at the top",
        ),
        (
            ["code,title,more", "01,Farms,7", *(f"01{x},Crops {x},7" for x in range(9)), ",,118"],
            "1 ids such as '118' on line 12 are in no node",
        ),
        ([json.dumps(BESIDE)], "4 codes stand beside one that they extend"),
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


def test_a_column_that_groups_a_flat_list_can_be_its_parents(tmp_path):
    assert taxonomy(tmp_path, "\n".join(BY_AREA), parent="Zweig").tree.height == 2


@pytest.mark.parametrize(("language", "leaf"), [(None, "Tree > Oak"), ("fr", "Arbre > Chêne")])
def test_level_columns_are_read_in_the_chosen_language(tmp_path, language, leaf):
    lines = ["group fr,group en,class fr,class en", "Arbre,Tree,Chêne,Oak", "Arbre,Tree,Sapin,Fir"]
    tree = taxonomy(tmp_path, "\n".join([*lines, "Bête,Beast,Chien,Dog"]), language=language).tree
    assert (tree.height, leaf in tree.decode(tree.leaves)) == (2, True)


def test_options_that_leave_no_level_are_refused(tmp_path):
    with pytest.raises(ValueError, match="the code 'A' stands for both"):
        taxonomy(tmp_path, "Level 1,Level 2\nA,B\nA,C\nD,E", code="Level 1", title="Level 2")


def test_a_code_on_two_lines_is_reported(tmp_path):
    text = "code,title\n10,Food\n10.2,Fish\n10.2,Fish\n10.3,Fruit"
    assert "such as '10.2'" in taxonomy(tmp_path, text).description


def test_one_long_branch_is_not_taken_for_the_whole_file(tmp_path):
    names = [f"Food {a}{b}" for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"]
    items = "".join(f'<item name="{name}"/>' for name in names)
    xml = f'<all><group><name>Food</name>{items}</group><group name="Drink"><item name="tea"/></group></all>'
    for text in (xml, json.dumps({"Food": [{"name": name} for name in names], "Drink": ["tea"]})):
        assert paths(read(tmp_path, text)) == {
            "Food",
            "Drink",
            "Drink > tea",
            *(f"Food > {x}" for x in names),
        }


@pytest.mark.parametrize(
    "columns", ["Section,Code,Title", "Code,Title,Sector name", "Code,Title,Section,Sector name"]
)
@pytest.mark.parametrize("repeated", [True, False])
def test_nested_codes_keep_their_column_of_sections(tmp_path, columns, repeated):
    table = pd.DataFrame({"Code": ["01", "011", "012", "02", "05", "051", "06"], "Title": list("abcdefg")})
    table = table.assign(Section=list("AAAABBB"), **{"Sector name": ["Farms"] * 4 + ["Mines"] * 3})
    if not repeated:
        table.loc[table.Section.duplicated(), ["Section", "Sector name"]] = ""
    tree = read(tmp_path, table[columns.split(",")].to_csv(index=False))
    assert tree.decode(tree.encode(["051"])) == [f"{'Mines' if 'name' in columns else 'B'} > e > f"]
