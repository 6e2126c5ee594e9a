"""The workbook's way to the coders and back."""

import shutil
import subprocess

import openpyxl
import pandas as pd
import pytest

import hierloss
from tests.toy import office_rows, toy_rows

OPTIONS = {"precision": 0.97, "leaves_only": True}


@pytest.fixture(scope="module")
def month():
    rows = office_rows(500, 1)
    others = pd.DataFrame({"text": ["zzyx qwv", "Zzyx  QWV", "zzyx qwv", "=oak+dog", "", ""], "label": "011"})
    return pd.concat([rows, others], ignore_index=True).assign(
        id=lambda table: table.index.astype(str).str.zfill(4)
    )


@pytest.fixture
def workbook(cli, office, month, tmp_path):
    month.drop(columns="label").to_csv(tmp_path / "new.csv", index=False)
    command = ["review", office / "run/model", tmp_path / "new.csv", "-o", tmp_path / "review.xlsx"]
    cli(
        *command,
        "--precision",
        "0.97",
        "--leaves-only",
        "--audit",
        "150",
        "--examples",
        office / "archive.csv",
    )
    assert "coders' work" in cli(*command, fails=True)
    return tmp_path / "review.xlsx"


def read(file):
    return pd.read_excel(file, engine="openpyxl", dtype=str, keep_default_na=False)


def fill(file, code_of):
    """As a coder does: from the dropdown if the code is there, and else by typing it."""
    book, lines = openpyxl.load_workbook(file), read(file)
    for row, line in lines.iterrows():
        code, offered = code_of(line), line[[f"suggestion {k}" for k in range(1, 4)]]
        picked = next((x for x in offered if code and x.startswith(code)), code)
        book.active.cell(row + 2, list(lines).index("final code") + 1).value = picked or None
    book.save(file)
    return lines


def test_it_holds_each_flagged_row_once_and_a_sample_of_all(workbook, coder, month):
    lines, flagged = read(workbook), coder.predict(month, **OPTIONS).review
    rows = lines["on lines"].str.split(", ").explode().astype(int) - 2
    is_audit_only = lines["why flagged"] == "audit only"
    assert sorted(rows[~is_audit_only]) == list(month.index[flagged])
    assert lines["audit rows"].astype(int).sum() == 150 and (lines["audit rows"][is_audit_only] != "0").all()
    assert 0 < (lines["audit rows"][~is_audit_only] != "0").mean() < 1
    assert list(lines.iloc[0][["text", "rows like this", "id"]]) == ["zzyx qwv", "3", "0500"]
    assert list(lines.text).count("") == 2
    assert 0.3 < lines.index[is_audit_only].to_series().mean() / len(lines) < 0.7  # they lie among the others
    assert "022 – Oak, red" in set(lines["suggestion 1"])
    text, code, line = lines["similar row 1"].str.extract(r"(.*) → (\d+) – .* \(line (\d+)\)").iloc[-1]
    assert (
        list(office_rows(1200).iloc[int(line) - 2]) == [text, code]
        and code == lines["suggestion 1"].iloc[-1][:3]
    )


def test_it_is_laid_out_for_people(workbook):
    sheet = openpyxl.load_workbook(workbook).active
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("C2", sheet.dimensions)
    (dropdown,) = (x for x in sheet.data_validations.dataValidation if x.type == "list")
    assert (str(dropdown.sqref), dropdown.formula1) == (f"B2:B{sheet.max_row}", "$C2:$G2")
    hidden = [x for x in sheet.column_dimensions.values() if x.hidden]
    seen = {cell.value for cell in sheet[1] if not any(x.min <= cell.column <= x.max for x in hidden)}
    assert {"text", "final code", "on lines", "id"} < seen and not any(
        "audit" in x or "why" in x for x in seen
    )
    assert not dropdown.showErrorMessage and sheet.column_dimensions["B"].number_format == "@"
    assert {cell.data_type for cell in sheet["A"] if cell.value == "=oak+dog"} == {"s"}


def test_calibrate_takes_its_audit_sample_and_training_takes_all(workbook, office, coder, month, quick_fit):
    with pytest.raises(ValueError, match="no row has a 'final code' yet"):
        coder.calibrate(workbook)
    lines = fill(workbook, lambda line: month.label[int(line.id)] if line.text else "")
    lines = lines[lines.text != ""].astype({"audit rows": int})
    sample = month.loc[lines.id.astype(int).repeat(lines["audit rows"])]
    with pytest.warns(UserWarning, match="is a review workbook"):
        renewed = coder.calibrate(workbook)
    assert renewed.predict(month, precision=0.85).equals(
        coder.calibrate(sample).predict(month, precision=0.85)
    )

    model = quick_fit([office_rows(200), workbook], test=office_rows(9, 5))
    assert len(model.trained_on) == 200 + len(lines) + 1  # and the month's key
    assert len(model.decider.calibrator.evidence[1].nodes) == 200 + (lines["audit rows"] > 0).sum()
    assert list(model.predict(lines).code) == list(month.label[lines.id.astype(int)])


def test_it_survives_deleted_columns_and_notices_deleted_lines(cli, workbook, office, coder, month):
    fill(workbook, lambda line: month.label[int(line.id)])
    lines, command = read(workbook), ["predict", office / "run/model", office / "archive.csv", "-o", workbook]
    assert "no earlier output" in cli(*command, fails=True)
    assert "problem: 2 of" in cli("check", workbook, "--taxonomy", office / "codes.csv")  # the empty texts
    with pytest.warns(UserWarning):
        expected = coder.evaluate(workbook)
        assert coder.evaluate(lines.drop(columns=lines.filter(like="meaning").columns)) == expected
        assert coder.evaluate(lines.rename(columns=lambda name: f" {name.upper()}")) == expected
    with pytest.raises(ValueError, match=r"backs no promise, as \d+ of its audit rows were deleted"):
        coder.calibrate(lines[lines["why flagged"] == "audit only"])
    with pytest.raises(ValueError, match="without its column 'audit rows'"):
        coder.calibrate(lines.drop(columns="audit rows"))


def test_if_the_precision_cannot_be_promised_all_rows_go(coder, tmp_path):
    with pytest.warns(UserWarning, match="all rows go to review"):
        sheet = hierloss.review(coder, office_rows(30, 1), tmp_path / "all.xlsx", precision=0.9999, audit=0)
    assert len(sheet) == 30 and "audit only" not in set(sheet["why flagged"])


def test_without_a_taxonomy_a_short_name_adds_no_node(quick_fit, tmp_path):
    model, file = quick_fit(toy_rows(200), taxonomy=None), tmp_path / "review.xlsx"
    sheet = hierloss.review(model, pd.DataFrame({"text": ["oak acorn", "owl 1", "rose 2"]}), file, audit=3)
    assert set(sheet["suggestion 1"]) == {"Oak, red", "Owl", "Rose"}
    fill(file, lambda line: {"oak acorn": "Oak, red", "owl 1": "dog"}.get(line.text, ""))
    again = quick_fit([toy_rows(200), file], taxonomy=None)
    assert again.tree == model.tree and again.predict(["owl 1"]).prediction[0] == "Animal > Dog"
    fill(file, lambda line: "Cat")
    with pytest.raises(ValueError, match=r"review\.xlsx, line 2: the label 'Cat' is no path"):
        quick_fit([toy_rows(200), file], taxonomy=None)


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_keeps_its_cells_and_its_dropdown(workbook, tmp_path):
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    convert = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", tmp_path / "saved"]
    subprocess.run([*convert, workbook], check=True, capture_output=True)
    saved = tmp_path / "saved" / workbook.name
    assert read(saved).equals(read(workbook))
    rules = openpyxl.load_workbook(saved).active.data_validations.dataValidation
    assert "$C2:$G2" in [rule.formula1 for rule in rules]
