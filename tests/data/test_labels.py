import itertools

import pytest

from hierloss import Hierarchy
from hierloss._core.nodes import nodes_from_parents
from hierloss._data.labels import read_labels
from hierloss._data.targets import encode_labels, tree_from_labels
from hierloss._tables.reading import read_table

TITLES = {"01": "Farms", "011": "Crops", "019": "Other", "1.10": "Mines", "29": "Other", "28": "Coal, gas"}
PARENTS = {"01": None, "011": "01", "019": "01", "1.10": None, "29": "1.10", "28": "1.10"}
TREE = Hierarchy(nodes_from_parents(PARENTS, titles=TITLES, root="All"))


@pytest.fixture
def labels(tmp_path):
    def read(*rows):
        """Labels from line 2 on; `|` separates level columns."""
        columns = [f"l{level}" for level in range(rows[0].count("|") + 1)]
        (tmp_path / "rows.csv").write_text("\n".join(f"x|{row}" for row in ["|".join(columns), *rows]))
        return read_labels(read_table(tmp_path / "rows.csv", expect=columns), columns)

    return read


def codes(labels):
    return [TREE.codes[node] for node in encode_labels(labels, TREE)]


def test_a_label_is_a_path_a_code_or_a_name(labels):
    written = [
        "Farms > Crops",
        "011",
        "Crops",
        " farms>CROPS\xa0",
        "01 > 011",
        "011 - Crops",
        "All > Farms > Crops",
    ]
    assert codes(labels(*written, '["Farms", "Crops"]')) == ["011"] * 8
    assert codes(labels("Farms", "1.10", "Mines > Other", "coal,  gas")) == ["01", "1.10", "29", "28"]


def test_level_columns_end_at_their_last_cell(labels):
    assert codes(labels("Farms|Other|", "mines||", "01|011|")) == ["019", "1.10", "011"]


def test_codes_as_other_programs_write_them(labels):
    parents = {"44-45": None, "441": "44-45", "311811": None, "http://example.org/c123": None}
    tree = Hierarchy(nodes_from_parents(parents, titles={}))
    found = encode_labels(labels("311811.0", "44", "45", "<http://example.org/c123>"), tree)
    assert [tree.codes[node] for node in found] == ["311811", "44-45", "44-45", "http://example.org/c123"]


def test_the_exact_spelling_wins(labels):
    tree = Hierarchy.from_paths(["US", "us"])
    assert tree.decode(encode_labels(labels("us", "US"), tree)) == ["us", "US"]
    with pytest.raises(ValueError, match="'Us' names 2 nodes"):
        encode_labels(labels("Us"), tree)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            ["01", "Crosp", "x", "Crosp"],
            r"rows.csv, line 3: .*'Crosp'.*nearest is 'Farms > Crops'\n.*line 4.*\n.*: 3 unknown",
        ),
        (["Other"], "line 2: .*'Farms > Other', 'Mines > Other'; give its whole path"),
        (["11"], "'011' is; a spreadsheet seems to have dropped its leading zero"),
        (["1.1"], "'1.10' is; .* trailing zero"),
        (["012"], r"the nearest are '011' \('Crops'\), '019' \('Other'\), '01'"),
        (["011; 019"], "'011; 019' is several labels"),
        (["01", " "], "line 3: the label is empty"),
        (["|"], "line 2: the label is empty"),
        (["Farms||Crops"], "line 2: .* skips a level"),
        (["Mines|Crops"], "'Mines > Crops' is no path.*nearest is 'Farms > Crops'"),
    ],
)
def test_bad_labels(labels, rows, message):
    with pytest.raises(ValueError, match=message):
        codes(labels(*rows))


def test_spellings_are_one_node_whatever_their_order(labels):
    for rows in itertools.permutations(["food > Tea", "Food >  tea", "food > jam", "NA"]):
        parts = [labels(*rows[:2]), labels(*rows[2:])]
        tree = tree_from_labels(parts)
        assert tree == Hierarchy.from_paths(["food > Tea", "food > jam", "NA"])
        assert tree.decode(encode_labels(labels("FOOD > TEA"), tree)) == ["food > Tea"]


def test_a_row_at_an_inner_node_makes_inner_nodes_labels(labels):
    assert tree_from_labels([labels("A|", "A|B", "A|1 > 0")]) == Hierarchy.from_paths(
        [("A", "B"), ("A", "1 > 0")], internal_labels=True
    )


@pytest.mark.parametrize(
    ("label", "message"),
    [("A > > B", "empty name"), (">".join("a" * 101), "limit is 100"), ("A > B; C > D", "several labels")],
)
def test_labels_that_make_no_tree(labels, label, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        tree_from_labels([labels("A", label)])
