"""Codes that were stored as numbers, and numbers that are written in two ways."""

import openpyxl
import pandas as pd
import pytest

import hierloss
from hierloss import Classifier
from hierloss._data.labels import read_labels
from hierloss._data.targets import encode_labels
from hierloss._tables.reading import read_table
from hierloss.io import read_hierarchy

CODES = ["01", "011", "012", "11", "111", "10", "10.2", "10.20", "10.30"]


@pytest.fixture
def codes_of(tmp_path):
    (tmp_path / "codes").write_text("\n".join(["code,title", *(f"{x},Title {x}" for x in CODES)]))
    tree = read_hierarchy(tmp_path / "codes", kind="codes")

    def codes_of(*cells):
        (sheet := (book := openpyxl.Workbook()).active).append(["label"])
        for row, (value, number_format) in enumerate(cells, 2):
            sheet.cell(row, 1, value).number_format = number_format
        book.save(tmp_path / "rows.xlsx")
        labels = read_labels(read_table(tmp_path / "rows.xlsx"), ["label"])
        return [tree.codes[node] for node in encode_labels(labels, tree)]

    codes_of.tree = tree
    return codes_of


def test_a_label_is_what_its_cell_shows(codes_of):
    cells = [(11, "000"), (11, "00"), (10.2, "0.00"), (10.2, "0.0"), (1020, r"00\.00"), ("11", "General")]
    assert codes_of(*cells) == ["011", "11", "10.20", "10.2", "10.20", "11"]


def test_a_bare_number_is_the_one_code_that_fits(codes_of):
    assert codes_of((12, "General"), (10.3, "General"), (111, "0")) == ["012", "10.30", "111"]


@pytest.mark.parametrize(("number", "codes"), [(11, "'011', '11'"), (10.2, "'10.2', '10.20'")])
def test_a_bare_number_that_two_codes_fit_is_refused(codes_of, number, codes):
    with pytest.raises(
        ValueError, match=f"line 3: .* stored as a number, so it could be any of the codes {codes}"
    ):
        codes_of((str(number), "@"), (number, "General"))
    found = hierloss.check(pd.DataFrame({"label": [111, number]}), taxonomy=codes_of.tree)
    assert (list(found.line), list(found.problem)) == ([2], ["ambiguous label"])


@pytest.mark.parametrize(("thousands", "decimal"), [".,", ",."])
def test_a_model_remembers_its_decimal_mark(cli, tmp_path, thousands, decimal):
    rows = [
        f"{n % 9 + 1}{f'{thousands}586' * (n % 2)}{decimal}50;{'large' if n % 2 else 'small'}"
        for n in range(200)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["price;label", *rows]))
    hierloss.fit(tmp_path / "rows.csv", encoder="mlp", max_epochs=30, batch_size=16).save(tmp_path / "model")
    (tmp_path / "new.csv").write_text(f"id;price\na;5{thousands}000\n")
    with pytest.warns(UserWarning, match="as the decimal mark, as in training"):
        cli("predict", tmp_path / "model", tmp_path / "new.csv", "-o", tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv").texts(["prediction"]) == ["large"]
    stored = pd.DataFrame({"price": [5.125]}, dtype=object)
    assert list(Classifier.load(tmp_path / "model").predict(stored).prediction) == ["small"]
