"""Tables in every form go through `predict`, and come back with their own cells."""

import csv
import datetime
import io
import json
import random

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import hierloss
from hierloss._tables.reading import read_table

WORDS = {
    "utf-8": "żółw хлеб 語 café",
    "utf-8-sig": "żółw хлеб 語 café",
    "utf-16": "żółw хлеб 語 café",
    "cp1250": "żółty mąka śledź pszenna łąka świeży",
    "cp1251": "хлеб пекарня свежий молоко ремонт",
    "cp1252": "café crème brûlée pâtisserie à côté",
    "cp1255": "לחם מאפייה חלב תיקון מכוניות",
    "cp1257": "kepyklų šviežių žuvų prekyba įmonė mėsos",
    "mac-roman": "Bäckerei Müller für Gemüse größere Geschäfte",
}
AWKWARD = [
    "007",
    "NA",
    "1.10",
    'a "big" one',
    r"C:\new\table",
    "x;y,z|w",
    "two\nlines, or three",
    " padded ",
    "-5",
]
AWKWARD += ["dog bark;=1+1;", "text", "9007199254740993", "it's", ""]
FORMATTED = [
    (123, "000000"),
    (10.2, "0.00"),
    (0.1 + 0.2, "General"),
    (0.256, "0%"),
    ("007", "@"),
    (111011, "00-0000"),
]
FORMATTED += [
    (datetime.datetime(2024, 1, 31), "dd.mm.yyyy"),
    (datetime.datetime(2024, 1, 31), "mm-dd-yy"),
    (1234.567, "#,##0.00"),
]


@pytest.fixture
def predict(cli, office, coder, monkeypatch):
    monkeypatch.setattr("hierloss.Classifier.load", lambda *_, **__: coder)
    return lambda file, out, *flags: cli("predict", office / "run/model", file, "-o", out, *flags)


@pytest.mark.parametrize("encoding", WORDS)
def test_text(predict, tmp_path, encoding):
    for seed in range(8):
        rng = random.Random(f"{encoding} {seed}")
        sep, mark, end = rng.choice(",;\t|"), rng.choice(".,"), rng.choice(["\n", "\r\n"])
        rows = [["text", "note", "price"]]
        for row in range(12):
            text = " ".join(["dog", *rng.sample(WORDS[encoding].split(), 4)])
            rows.append([text, rng.choice([*AWKWARD, "=A1"]), f"{row}{mark}50"])
        csv.writer(text := io.StringIO(), delimiter=sep, lineterminator=end).writerows(rows)
        (tmp_path / "in.csv").write_bytes(text.getvalue().encode(encoding))
        predict(tmp_path / "in.csv", out := tmp_path / "out.csv")
        written = out.read_bytes().decode(encoding)
        coded = list(csv.reader(io.StringIO(written, newline=""), delimiter=sep))
        assert [row[:3] for row in coded] == [[x.replace("=A1", "'=A1") for x in row] for row in rows]
        assert out.read_bytes() == written.encode(encoding) and written.endswith(coded[-1][-1] + end)
        assert all(row[5][1] == mark for row in coded[1:])
        assert written.count('"dog bark;=1+1;"') == written.count("dog bark;=1+1;")


@pytest.mark.parametrize("seed", range(5))
def test_workbooks(predict, tmp_path, seed):
    rng, book = random.Random(seed), openpyxl.Workbook()
    book.active.title = "Notes"
    book.active.append(["Read me"])
    (sheet := book.create_sheet("March")).append(["text", "other"])
    for row, (value, number_format) in enumerate(rng.sample(FORMATTED, len(FORMATTED)), 2):
        sheet.append([rng.choice(AWKWARD[:-1]), value])
        sheet.cell(row, 2).number_format = number_format
    book.save(tmp_path / "in.xlsx")
    assert "left out: 'Notes'" in predict(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    before, after = (openpyxl.load_workbook(tmp_path / name) for name in ("in.xlsx", "out.xlsx"))
    cells = [[(x.value, x.number_format) for row in b["March"]["A:B"] for x in row] for b in (before, after)]
    assert (after.sheetnames, cells[1]) == (["March"], cells[0])
    for suffix in ("csv", "parquet"):
        predict(tmp_path / "in.xlsx", out := tmp_path / f"out.{suffix}")
        assert {"000123", "10.20", "11-1011", "1234.567"} < set(read_table(out).frame.other)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_records(predict, tmp_path, suffix):
    numbers = ["9007199254740993", "0.5", "0.1234567890123456789", "3", "0.30000000000000004"]
    lines = (f'{{"text": {json.dumps(text)}, "n": {n}}}\n' for text, n in zip(AWKWARD, numbers, strict=False))
    (tmp_path / "in.jsonl").write_text("".join(lines))
    read_table(tmp_path / "in.jsonl").frame.assign(x=0.1 + 0.2, big=2**60 + 1).to_parquet(
        tmp_path / "in.parquet"
    )
    for name in ("in.jsonl", "in.parquet"):
        predict(tmp_path / name, out := tmp_path / f"out.{suffix}")
        given = read_table(tmp_path / name).frame
        assert read_table(out).frame[given.columns].equals(given) and list(given.n) == numbers


def test_answers_that_do_not_fit_the_encoding_and_other_forms(cli, tmp_path, quick_fit):
    rows = pd.DataFrame({"text": [f"{word} {n}" for word in ("dog", "oak") for n in range(30)]})
    quick_fit(rows.assign(label=["Пёс"] * 30 + ["Дуб"] * 30), taxonomy=None, folds=0).save(tmp_path / "model")
    (tmp_path / "in.csv").write_bytes("text;n\ndog du café, à côté de la gare;1\n".encode("cp1252"))
    command = ["predict", tmp_path / "model", tmp_path / "in.csv", "-o", out := tmp_path / "out.csv"]
    assert "It is in UTF-8, as cp1252 has no 'П'" in cli(*command)
    assert out.read_text("utf-8-sig").splitlines()[1].startswith("dog du café, à côté de la gare;1;Пёс;1;")
    cli(*command, "--output-delimiter", "tab", "--output-encoding", "utf-16", "--output-decimal", ".")
    assert pd.read_csv(out, sep="\t", encoding="utf-16").confidence[0] > 0.5


def test_a_backslash_escapes_only_a_quote(tmp_path):
    (tmp_path / "t").write_text('text,label\n"a \\"big\\" shop",C:\\new\\table\n\\\\server\\x,dir\\\n')
    assert read_table(tmp_path / "t").frame.to_numpy().tolist() == [
        ['a "big" shop', r"C:\new\table"],
        [r"\\server\x", "dir\\"],
    ]


def test_a_text_that_equals_the_header_is_a_row(tmp_path):
    pd.DataFrame({"text": ["text", "dog", "text"]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read_table(tmp_path / "t.xlsx", expect=["text"]).texts(["text"]) == ["text", "dog", "text"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_small_parquet_file_that_repeats_one_value_is_refused(tmp_path, nested):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 4000, pa.int32()), ["x" * 900_000])
    column = pa.ListArray.from_arrays([0, 4000], column) if nested else column
    parquet.write_table(
        pa.table({"text": column}), tmp_path / "t.parquet", store_schema=False, compression="zstd"
    )
    for read in (lambda: read_table(tmp_path / "t.parquet"), lambda: hierloss.check(tmp_path)):
        with pytest.raises(ValueError, match="unpacks to more than the limit of 1 GB"):
            read()
