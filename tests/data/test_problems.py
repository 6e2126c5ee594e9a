"""Archives with bad rows: `hierloss check`, the refusal of a run, and `data.skip_invalid`."""

import subprocess
import sys

import pandas as pd
import pytest

from hierloss._data.gather import gather
from hierloss._settings import TextData
from tests.taxonomies.test_taxonomy_formats import OBO

ROWS = [
    ["barks", "X:11", None],
    ["purrs", "", "blank label"],
    ["hisses", "X:13", "unknown label"],
    ["waddles", "X:9", "retired label"],
    ["Has fur.", "X:11", "one text, several labels"],
    ["has fur", "Cat", "one text, several labels"],
    ["BARKS", "Dog", None],
    ["both", "X:11; X:12", "several labels"],
    ["", "X:2", "no text"],
]


@pytest.fixture
def files(tmp_path):
    pd.DataFrame([row[:2] for row in ROWS], columns=["text", "label"]).to_csv(
        tmp_path / "rows.csv", index=False
    )
    (tmp_path / "tree.obo").write_text(OBO)
    return tmp_path / "rows.csv", tmp_path / "tree.obo"


def test_check_writes_every_problem_row_with_its_reason(cli, files, tmp_path):
    out = cli("check", files[0], "--taxonomy", files[1], "-o", tmp_path / "problems.xlsx")
    assert "Rows with a problem: 7 of 9." in out
    found = pd.read_excel(tmp_path / "problems.xlsx", keep_default_na=False)
    expected = [[*row, line] for line, row in enumerate(ROWS, 2) if row[2]]
    assert found[["text", "label", "problem", "line"]].to_numpy().tolist() == expected
    assert "'X:11' ('Dog'), 'X:12' ('Cat')" in found.reason[1]
    assert "'Dodo'" in found.reason[2]


def test_check_loads_no_encoder(files):
    code = (
        "import sys; from hierloss._cli import main; main(sys.argv[1:]); print('transformers' in sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", code, "check", files[0]], text=True)
    assert out.endswith("-o problems.xlsx to write them all out.\nFalse\n")


def test_a_refused_run_counts_every_kind_and_names_the_ways_on(files):
    with pytest.raises(ValueError, match="1 blank, 1 unknown, 1 retired, 1 with several labels") as error:
        gather(TextData(train=files[0], taxonomy=files[1]), "text")
    assert "hierloss check" in str(error.value)
    assert "data.skip_invalid=true" in str(error.value)


def test_skip_invalid_keeps_the_rest_and_says_so(files):
    found = gather(TextData(train=files[0], taxonomy=files[1], skip_invalid=True), "text")
    texts, target, *_ = found.splits["train"]
    assert list(zip(texts, (found.reader.tree.names[node] for node in target), strict=True)) == [
        ("barks", "Dog"),
        ("Has fur.", "Dog"),
        ("has fur", "Cat"),
        ("BARKS", "Dog"),
    ]
    assert "left out for their label: 1 blank, 1 unknown, 1 retired, 1 with several labels" in found.notes[0]


@pytest.mark.parametrize(
    ("nest_codes", "path"),
    [(True, ("3", "31", "31.1", "31.12")), ([2], ("31", "31.12")), (False, ("31.12",))],
)
def test_codes_nest_by_their_digits(nest_codes, path):
    rows = pd.DataFrame({"text": list("abcde"), "label": ["31.11", "31.12", "31.21", "32.11", "41.11"]})
    found = gather(TextData(train=rows, nest_codes=nest_codes), "text")
    assert found.reader.tree.paths[found.splits["train"].target[1]] == path
