import gzip

import numpy as np
import pytest

from hierloss._data.columns import Columns, open_rows
from hierloss._data.rows import Rows, read_rows
from hierloss._settings import TableOptions


def read(tmp_path, content, columns=None, labelled=True, **options):
    file = tmp_path / "rows"
    if isinstance(content, np.ndarray):
        with file.open("wb") as out:
            np.save(out, content)
    else:
        file.write_bytes(gzip.compress(content.encode()))
    columns = Columns(columns, ["label"], "numbers")
    if labelled:
        return read_rows(file, columns, **options)
    table, inputs_of, names, *_ = open_rows(file, columns, TableOptions(), labelled=False)
    return Rows(inputs_of(table.whole()), names, None, table.whole())


@pytest.mark.parametrize(
    "text",
    [
        "a,Label,b\n1234.5,x,-2\n.25,y,1e3",
        "Saved at 12:30\na,b,label\n1234.5,-2,x\n0.25,1000,y",
        ",a,b,label\n0,1234.5,-2,x\n1,0.25,1000,y",
        "a;b;label\n1234,5;-2;x\n0,25;1000;y",
        "a;b;label\n1.234,5;−2;x\n0,25;1.000;y",
        'a,b,label\n"1,234.5", -2 ,x\n0.25,"1,000",y',
        "a;b;label\n1\xa0234,5;-2;x\n0,25;+1 000;y",
    ],
)
def test_numbers_as_spreadsheets_write_them(tmp_path, text):
    rows = read(tmp_path, text)
    assert (rows.inputs.dtype, rows.inputs.tolist()) == (np.float32, [[1234.5, -2], [0.25, 1000]])
    assert (rows.names, rows.labels.distinct) == (["a", "b"], ["x", "y"])


def test_named_columns_come_in_the_order_asked_for(tmp_path):
    rows = read(tmp_path, "id,A,b\nr1,1,2", columns=["b", "a"], labelled=False)
    assert (rows.inputs.tolist(), rows.labels, rows.table.header) == ([[2, 1]], None, ["id", "A", "b"])


def test_svmlight_stays_sparse_and_its_labels_text(tmp_path):
    rows = read(tmp_path, "# made today\n01 7:2 0:.5 # one\n\nA > b c qid:3 1200000:1e2\n1.10\n")
    assert (rows.inputs.format, rows.inputs.dtype, rows.inputs.shape) == ("csr", np.float32, (3, 1200001))
    assert dict(rows.inputs.todok()) == {(0, 0): 0.5, (0, 7): 2, (1, 1200000): 100}
    assert rows.table.frame.to_dict("list") == {"row": ["1", "2", "3"], "label": ["01", "A > b c", "1.10"]}
    assert (rows.labels.lines.tolist(), rows.names) == ([2, 4, 5], None)
    assert read(tmp_path, "1:2\n 3:4 5:6", labelled=False).table.header == ["row"]


def test_an_array_takes_its_labels_from_a_table(tmp_path):
    (file := tmp_path / "labels.csv").write_text("label\n01\nb\n")
    rows = read(tmp_path, np.array([[1, 2], [3, 4]]), labels_file=file)
    assert (rows.inputs.dtype, rows.inputs.tolist()) == (np.float32, [[1, 2], [3, 4]])
    assert rows.labels.distinct == ["01", "b"]
    with pytest.raises(ValueError, match=r"has 2 rows .* has 3"):
        read(tmp_path, np.ones((3, 2)), labels_file=file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,label\n1,2,x\n3,n/a,y", "line 3, column 'b': 'n/a' is not a finite number"),
        ("a,b,label\n1,,x", "line 2, column 'b': the cell is empty"),
        ("a,label\nnan,x", "line 2, column 'a': 'nan'"),
        ("a,label\n1e60,x", "line 2, column 'a': '1e60'"),
        ("a;label\n1,234;x", "line 2, column 'a': '1,234' could have a decimal comma"),
        ("a;label\n1,5;x\n2.5;y", "mixes decimal commas"),
        ("label\nx", "no feature columns"),
        ("a,b\n1,2", "no column 'label'"),
        ("a 1:2\nb 1:2 3:x", "line 2: '3:x' is not a feature"),
        ("a 1:2\nb 1:nan", "line 2: '1:nan' is not a feature"),
        ("a 1:2\nb 3:1e60", "line 2: the feature 3 is too large"),
        ("a 1:2 1:3", "line 1: the feature 1 is given twice"),
        ("4,5 1:2", "line 1: '4,5' is several labels"),
        ("1:2 3:4", "holds no labels"),
        (np.ones((2, 2)), "give a labels file"),
        (np.ones(3), r"shape \[3\]"),
        (np.array([[1, np.inf]]), "row 1, column 2: inf"),
        (np.array([[{}]], dtype=object), "not a whole array of plain numbers"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
