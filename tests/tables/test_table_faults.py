"""Tables in other encodings, with stray quotes or broken cells, and past the limits."""

import gzip
import zipfile

import pytest
from xlsxwriter import Workbook

from hierloss._data.labels import read_labels
from hierloss._data.targets import tree_from_labels
from hierloss._tables.reading import open_table, read_table
from hierloss._tables.source import Source
from tests.tables.test_tables import HEADER, read, zipped


def opened(tmp_path, content, *, encoding=None, quoting=None):
    (tmp_path / "table").write_bytes(content)
    return open_table(Source(tmp_path / "table", encoding), HEADER, quoting=quoting)


def sheet_of(file, fill):
    with Workbook(file) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, HEADER)
        fill(sheet)
    return file


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["хлеб"]),
        ("cp1250", ["żółty ser", "mąka pszenna", "śledź"]),
        ("cp1252", ["café", "crème brûlée"]),
        ("cp1252", ["Bäckerei Müller"]),
        ("cp1253", ["ψωμί", "φρέσκο γάλα"]),
        ("cp1255", ["לחם טרי", "תיקון מכוניות"]),
        ("cp1257", ["šviežių žuvų prekyba", "mėsos įmonė"]),
        ("mac-roman", ["Bäckerei Müller", "größere Geschäfte"]),
        ("cp932", ["パン屋", "自動車の修理"]),
        ("gbk", ["面包店", "汽车修理服务"]),
    ],
)
def test_csv_from_excel_in_any_country(tmp_path, encoding, texts):
    file = opened(tmp_path, "".join(["text;label\r\n", *(f"{x};a\r\n" for x in texts)]).encode(encoding))
    assert file.whole().texts(["text"]) == texts
    assert texts[0] in file.notes[0]


def test_the_encoding_can_be_named(tmp_path):
    assert opened(tmp_path, "text\nхлеб".encode("koi8-r"), encoding="koi8-r").whole().texts(["text"]) == [
        "хлеб"
    ]


def test_a_stray_byte_in_utf8_is_named(tmp_path):
    with pytest.raises(ValueError, match="line 3: this line is not text in utf-8"):
        read(tmp_path, "text\ncafé crème\n".encode() + b"a\x92s\n")


def test_a_runaway_quote_is_refused_until_the_quoting_is_named(tmp_path):
    content = b'id,text\n1,"Acme plumbing\n2,bakery\n3,cafe\n4,pipes 12"\n5,florist\n'
    with pytest.raises(ValueError, match=r"line 2: a quote .* runs on to line 5.*--quoting"):
        opened(tmp_path, content)
    assert [len(opened(tmp_path, content, quoting=way)) for way in ("none", "double")] == [5, 2]


def test_quotes_escaped_by_a_backslash(tmp_path):
    file = opened(tmp_path, b'id,text\n1,"a \\"big\\" shop"\n')
    assert file.whole().texts(["text"]) == ['a "big" shop']
    assert "backslash" in file.notes[0]


def test_too_many_title_rows(tmp_path):
    with pytest.raises(ValueError, match=r"no column 'text'.*limit on rows above a header is 29"):
        read(tmp_path, "A title,\n" * 30 + "text,label\na,b\n").column("text")


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    def fill(sheet):
        sheet.write_column(1, 0, "abcd")
        sheet.merge_range("B2:B4", "x")
        sheet.write("B5", "y")

    assert list(read_table(sheet_of(tmp_path / "t.xlsx", fill)).frame["label"]) == ["x", "x", "x", "y"]


def test_an_ods_file_is_read(tmp_path):
    spaces = " ".join(
        f'xmlns:{x}="urn:oasis:names:tc:opendocument:xmlns:{x}:1.0"' for x in ("office", "table", "text")
    )
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    row = f"<table:table-row>{cell}{cell}</table:table-row>"
    table = f'<table:table table:name="rows">{row.format(*HEADER)}{row.format("a", "011")}</table:table>'
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr("content.xml", f"<office:document-content {spaces}>{table}</office:document-content>")
    assert read_table(tmp_path / "t.ods").frame.to_dict("list") == {"text": ["a"], "label": ["011"]}


def test_cells_without_a_value_are_counted_and_named(tmp_path):
    def fill(sheet):
        sheet.write_column(1, 0, "abc")
        sheet.write_formula("B2", "=NA()", None, "#N/A")
        sheet.write_formula("B3", "=A1", None, "")
        sheet.write_formula("B4", "=A1", None, "text")

    file = open_table(Source(sheet_of(tmp_path / "t.xlsx", fill)), HEADER)
    assert file.notes == [
        "Cells without a value, read as empty: 2: B2 (#N/A), B3 (a formula that was never calculated)."
    ]
    with pytest.raises(ValueError, match=r"line 2: the label's cell B2 \(#N/A\) has no value"):
        tree_from_labels([read_labels(file.whole(), ["label"])])


@pytest.mark.parametrize("corner", ["Z1048576", "XFD2", "XFD1048576"])
def test_a_space_in_a_far_corner_is_nothing(tmp_path, corner):
    def fill(sheet):
        sheet.write_row(1, 0, "ab")
        sheet.write(corner, " ")

    assert read_table(sheet_of(tmp_path / "t.xlsx", fill)).frame.to_dict("list") == {
        "text": ["a"],
        "label": ["b"],
    }


def test_the_limit_on_cells(tmp_path):
    with pytest.raises(ValueError, match=r"20,000,000 cells.*row 1,048,576 and column Z.*HIERLOSS_MAX_CELLS"):
        read_table(sheet_of(tmp_path / "t.xlsx", lambda sheet: sheet.write("Z1048576", "x")))


def test_the_limit_on_the_unpacked_size_can_be_raised(tmp_path, monkeypatch):
    text = b"text\n" + (b"x" * 10_000 + b"\n") * 200
    (tmp_path / "t.gz").write_bytes(gzip.compress(text))
    (tmp_path / "t.zip").write_bytes(zipped(text))
    sheet_of(tmp_path / "t.xlsx", lambda sheet: sheet.write_column(1, 0, ["x" * 10_000] * 200))  # stored once
    for file in tmp_path.iterdir():
        monkeypatch.setenv("HIERLOSS_MAX_UNPACKED_GB", "0.001")
        with pytest.raises(ValueError, match=r"limit of 0\.001 GB.*HIERLOSS_MAX_UNPACKED_GB"):
            read_table(file)
        monkeypatch.setenv("HIERLOSS_MAX_UNPACKED_GB", "0.003")
        assert len(read_table(file)) == 200


def test_a_long_table_comes_in_parts(tmp_path):
    parts = list(opened(tmp_path, "".join(["text,label\n", *(f"{i},x\n" for i in range(10_000))]).encode()))
    assert max(map(len, parts)) < 5000
    assert [text for part in parts for text in part.texts(["text"])] == list(map(str, range(10_000)))
