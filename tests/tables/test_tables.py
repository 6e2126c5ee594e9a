import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import unicodedata
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hierloss._tables.reading import open_table, read_table
from hierloss._tables.source import Source
from tests.taxonomies.test_taxonomy_files import workbook

HEADER = ["text", "label"]
ROWS = [["Café, bar; grill", "01"], ['A "big"\nshop', "NA"], ["€5 – menu", "1.10"]]


def delimited(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def zipped(data, names=("table.csv",)):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, data)
    return out.getvalue()


def read(tmp_path, content, expect=HEADER):
    (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(tmp_path / "table", expect=expect)


CLEAN = delimited([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVINGS = {
    **{sep: delimited([HEADER, *ROWS], delimiter=sep) for sep in ",;\t|"},
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    "old mac": delimited([HEADER, *ROWS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title": "Firms in 2024\n\n" + CLEAN,
    "padded title": "Firms;\n;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "sep line": "sep=,\n" + CLEAN,
    "blank rows and columns": delimited([["", *row, ""] for row in [HEADER, ["", ""], *ROWS, [" ", ""]]]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN),
    "json lines": "\n".join(map(json.dumps, RECORDS)).replace('"1.10"', "1.10"),
    "json list": json.dumps(RECORDS, indent=2),
    "parquet": pd.DataFrame(RECORDS, index=[5, 3, 9]).to_parquet(),
}


@pytest.mark.parametrize("expect", [HEADER, [], ["other"]])
@pytest.mark.parametrize("saving", SAVINGS)
def test_every_saving_gives_the_same_cells(tmp_path, saving, expect):
    frame = read(tmp_path, SAVINGS[saving], expect).frame
    assert (list(frame.columns), frame.to_numpy().tolist()) == (HEADER, ROWS)


@given(
    st.lists(st.tuples(*[st.text(' aé,;|\t"\n\r語', max_size=6).map("x{}".format)] * 2), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_cells_come_back_untouched(tmp_path_factory, rows, sep):
    folder = tmp_path_factory.mktemp("t")
    try:
        table = read(folder, delimited([HEADER, *rows], delimiter=sep))
    except ValueError as error:  # a cell's lines could be rows
        assert "set quoting" in str(error)
        table = open_table(Source(folder / "table"), HEADER, quoting="double").whole()
    assert list(table.frame.itertuples(index=False, name=None)) == rows


def test_lines_count_titles_blanks_and_breaks_within_cells(tmp_path):
    assert read(tmp_path, 'Made:,today\n\ntext,label\n"a\nb",x\n\nc,y\n').lines.tolist() == [4, 7]


def test_a_workbook(tmp_path):
    rows = [[], ["", "Firms"], ["", "Text ", "LABEL"], ["", "a", 11], [], ["", "b", 1.5], ["", "c", "01"]]
    table = read_table(workbook(tmp_path / "t.xlsx", Notes=[["hello"]] * 20, Data=rows), expect=HEADER)
    assert table.frame.to_dict("list") == {"Text ": ["a", "b", "c"], "LABEL": ["11", "1.5", "01"]}
    assert (table.lines.tolist(), table.column("text"), table.find("id")) == ([4, 6, 7], "Text ", None)
    with pytest.raises(ValueError, match="each of the sheets 'A', 'B'"):
        read_table(workbook(tmp_path / "t.xlsx", A=rows, B=rows), expect=HEADER)


def test_typed_cells_become_text(tmp_path):
    frame = pd.DataFrame({"a": [11.0, None], "b": [datetime.datetime(2024, 1, 31), None], "c": [None, "x"]})
    assert read(tmp_path, frame.to_parquet()).frame.to_numpy().tolist() == [
        ["11", "2024-01-31", ""],
        ["", "", "x"],
    ]


@pytest.mark.parametrize("expect", [["text"], []])
def test_one_column_keeps_separators_and_gaps(tmp_path, expect):
    table = read(tmp_path, 'text\nbread, cakes\n\ntea; jam, buns\n"a, ""b"""\n\n\n', expect)
    assert table.texts(["text"]) == ["bread, cakes", "", "tea; jam, buns", 'a, "b"']
    assert read(tmp_path, "text\na, b\nc, d\n", expect).texts(["text"]) == ["a, b", "c, d"]


def test_empty_records_count_only_in_a_single_column(tmp_path):
    frame = pd.DataFrame({"text": ["a", None, "b", None], "label": ["x", None, "y", ""]})
    assert read(tmp_path, frame.to_parquet()).lines.tolist() == [1, 3]
    assert read(tmp_path, frame[["text"]].to_parquet()).texts(["text"]) == ["a", "", "b", ""]


def test_quotes_as_people_and_scripts_write_them(tmp_path):
    assert read(tmp_path, 'label, text\nx, "a, b"\n').texts(["text"]) == ["a, b"]
    assert read(tmp_path, 'text\tlabel\n"Joe" bar\tx\n5" nails\ty\n').texts(["text"]) == [
        '"Joe" bar',
        '5" nails',
    ]


def test_a_value_like_a_column_name_is_not_the_header(tmp_path):
    assert read(tmp_path, "words,kind\na,b\nc,text\nd,e\n").header == ["words", "kind"]


def test_texts_are_joined_and_tidied(tmp_path):
    messy = unicodedata.normalize("NFD", " Café\xa0 au\r\nlait\u200b ")
    table = read(tmp_path, delimited([["a", "b"], [messy, "x"], ["", "y"], ["z", " "]]))
    assert table.texts(["A", "b"]) == ["Café au lait. x", "y", "z"]
    assert table.frame["a"][0] == messy


def test_missing_and_repeated_columns(tmp_path):
    with pytest.raises(
        ValueError, match=r"no column 'text'; its columns are 'texts', 'b'.*nearest is 'texts'"
    ):
        read(tmp_path, "texts,b\n").column("text")
    with pytest.raises(ValueError, match="2 columns named 'text'"):
        read(tmp_path, "Text,TEXT\na,b").column("text")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("text,label\na\0,x", "line 2: .* NUL"),
        ("```csv\ntext\na\n```", "Markdown"),
        ('// note\n{"text": "a"}', "line 1: this is not valid JSON"),
        ("text,label\na,x\nb, c,y\n", "line 3: 3 cells under a header of 2"),
        ('text,label\na,x\n"b,y\nc,z\n', "line 3: a cell opens with a quote"),
        ('{"text": "a"}\n{"text": }\n', "line 2: this is not valid JSON"),
        ('{"text": "a"}\n3\n', "line 2: '3' is not a row"),
        (b"\x89PNG\r\n\x00\x00\x81", "is not text"),
        (SAVINGS["gzip"][:-9], "cannot be unpacked"),
        (SAVINGS["parquet"][:-9], "cannot be read as Parquet"),
        (zipped("x", ["a.csv", "b.csv"]), "holds 'a.csv', 'b.csv'"),
        (zipped("x", ["[Content_Types].xml", "b"]), "cannot be read as a workbook"),
        ("text,label\n" + "a" * 1_000_001 + ",x", "line 2: .* limit of 1,000,000"),
    ],
    ids=lambda value: ascii(value[:20] if isinstance(value, str) else value[:4]),  # archives hold the time
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
