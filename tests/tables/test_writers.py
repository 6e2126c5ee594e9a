import csv
import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from python_calamine import CalamineWorkbook

from hierloss._tables import writers
from hierloss._tables.output import Origin, Output, output_file
from hierloss._tables.reading import read_table
from hierloss._tables.writers import TABLE_SUFFIXES, write_table

SUFFIXES = [".csv", ".parquet", ".XLSX"]
RESULTS = pd.DataFrame(
    {
        "prediction": ["", "=A > é", "01"],
        "level": [0, 2, 1],
        "confidence": [np.nan, 0.5, 0.25],
        "review": [True, False, False],
    }
)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "in.csv").write_text('id;Text \n001;=1+1\n1.10;" a,\n""b"" "\nNA;http://x_x000D_\n')
    return read_table(tmp_path / "in.csv")


def write(path, table, results=RESULTS, **options):
    """A row at a time, after the empty part with which a file starts."""
    parts = [table.take(np.arange(0)), *(table.take(np.array([row])) for row in range(len(table)))]
    return write_table(
        Output(path), parts, lambda part: results[: len(table)][np.isin(table.lines, part.lines)], **options
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_come_back_beside_their_results(tmp_path, table, suffix, monkeypatch):
    monkeypatch.setattr(writers, "_ROW_GROUP", 1)
    write(out := tmp_path / f"out{suffix}", table, keep_formulas=True, decimal=".")
    assert read_table(out).frame.to_dict("list") == {
        "id": ["001", "1.10", "NA"],
        "Text ": ["=1+1", ' a,\n"b" ', "http://x_x000D_"],
        "prediction": ["", "=A > é", "01"],
        "level": ["0", "2", "1"],
        "confidence": ["", "0.5", "0.25"],
        "review": ["True", "False", "False"],
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_rows(tmp_path, suffix):
    (tmp_path / "in.csv").write_text("text\n")
    write(out := tmp_path / f"out{suffix}", read_table(tmp_path / "in.csv"))
    assert (read_table(out).header, len(read_table(out))) == (["text", *RESULTS], 0)


def test_markup_stays_text_in_xlsx(tmp_path, table):
    texts = ["<r>a & b</r>", "<r><t>c</t></r>", "{=1+1}"]
    write(tmp_path / "out.xlsx", table, pd.DataFrame({"x": texts}))
    assert list(read_table(tmp_path / "out.xlsx").frame["x"]) == texts


def test_control_characters_survive_xlsx(tmp_path, table):
    texts = ["a\x0bb", "\x07", "_x000B_"]
    write(tmp_path / "out.xlsx", table, pd.DataFrame({"x": texts}))
    assert list(read_table(tmp_path / "out.xlsx").frame["x"]) == texts


def test_csv_guards_only_what_a_spreadsheet_could_run(tmp_path):
    runs = ["=SUM(A1:A9)", "@x", "-cmd()", "+1+HYPERLINK(A1)", "\t=1+1"]
    stays = ["-5", "-", "+48 123", "-1.5e-3", "a=b", "=", "me@example.org"]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "=text"], *enumerate(runs + stays)])
    table, results = read_table(tmp_path / "in.csv"), pd.DataFrame({"prediction": runs + stays})

    def written(**options):
        notes = write(tmp_path / "out.csv", table, results, **options)
        with (tmp_path / "out.csv").open(newline="") as file:
            return [row[1:] for row in csv.reader(file)], notes

    rows, [note] = written()
    assert rows == [["'=text", "prediction"], *([f"'{x}"] * 2 for x in runs), *([x] * 2 for x in stays)]
    assert ": 11. --keep-formulas" in note
    assert written(keep_formulas=True) == ([["=text", "prediction"], *([x] * 2 for x in runs + stays)], [])


def test_types_survive_parquet_and_xlsx(tmp_path):
    day, moment = datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 8, 30)
    source = pa.table(
        {"n": [1, None, 3], "x": [0.5, 2.0, None], "d": [day] * 3, "t": [moment] * 3, "big": [2**60 + 1] * 3}
    )
    parquet.write_table(source, tmp_path / "in.parquet")
    for name in ("a.parquet", "b.xlsx"):
        write(tmp_path / name, read_table(tmp_path / "in.parquet"))
    assert parquet.read_table(tmp_path / "a.parquet").select(source.column_names).equals(source)
    sheet = (
        CalamineWorkbook.from_path(tmp_path / "b.xlsx")
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )
    assert sheet[1] == [1, 0.5, day, moment, str(2**60 + 1), "", 0, "", True]
    write(tmp_path / "c.parquet", read_table(tmp_path / "b.xlsx"), pd.DataFrame({"again": [1, 2, 3]}))
    assert parquet.read_table(tmp_path / "c.parquet").select(range(4)).equals(source.select(range(4)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path, table, suffix):
    def interrupted(part):
        if len(part) > 1:
            raise KeyboardInterrupt
        return RESULTS[:1]

    (out := tmp_path / f"out{suffix}").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_table(Output(out), [table.take(np.arange(1)), table.take(np.arange(1, 3))], interrupted)
    assert out.read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"in.csv", out.name}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a" * 32_768], "line 2, column 'text': a cell of 32,768"),
        ("abc", "holds 2 rows"),
    ],
)
def test_what_xlsx_cannot_hold_is_refused(tmp_path, cells, message, monkeypatch):
    monkeypatch.setattr("hierloss._tables.writers._XLSX_ROWS", 3)
    (tmp_path / "in.csv").write_text("\n".join(["text", *cells]))
    with pytest.raises(ValueError, match=message):
        write(tmp_path / "out.xlsx", read_table(tmp_path / "in.csv"))


def test_a_bad_output_path_is_refused_up_front(tmp_path):
    for path, error in (("a.txt", ValueError), ("no/a.csv", FileNotFoundError), ("", IsADirectoryError)):
        with pytest.raises(error):
            output_file(tmp_path / path, Origin(), TABLE_SUFFIXES, overwrite=True)


def test_an_atomic_file_appears_at_the_end_and_keeps_its_mode(tmp_path):
    (target := tmp_path / "f").write_text("old")
    target.chmod(0o600)
    with Output(target).draft() as draft:
        draft.write_text("new")
        assert (draft.parent, target.read_text()) == (tmp_path, "old")
    assert (target.read_text(), target.stat().st_mode & 0o777, draft.exists()) == ("new", 0o600, False)
