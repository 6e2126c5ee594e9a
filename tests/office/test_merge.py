"""A month that ends in a complete file, and in one model."""

import warnings

import pandas as pd
import pytest

import hierloss
from tests.office.test_review import fill, read
from tests.toy import office_rows

FLAGS = ["--precision", "0.97", "--leaves-only"]


@pytest.fixture
def month(cli, office, tmp_path, monkeypatch):
    """Its rows, with new.csv and review.xlsx in the working folder."""
    odd = pd.DataFrame({"text": ["zzyx\nqwv", "Zzyx  QWV", "=oak+dog", "", "", *["dog bark bone"] * 5]})
    rows = pd.concat(
        [odd.assign(label=["011", "011", "022", "021", "023", *["013"] * 5]), office_rows(300, 1)]
    )
    rows = rows.assign(id=[f"{row:04}" for row in range(len(rows))], name="private").set_index(
        "id", drop=False
    )
    monkeypatch.chdir(tmp_path)
    rows.drop(columns="label").to_csv("new.csv", index=False)
    cli(
        "review",
        office / "run/model",
        "new.csv",
        "-o",
        "review.xlsx",
        *FLAGS,
        "--audit",
        "120",
        "--columns",
        "text",
        "id",
    )
    return rows


@pytest.mark.parametrize("coded", ["coded.csv", "coded.xlsx", "coded.parquet"])
def test_every_row_gets_its_code_in_any_order(cli, office, month, coded):
    cli("predict", office / "run/model", "new.csv", "-o", coded, *FLAGS, "--prefix", "m_")
    if coded == "coded.csv":  # as a spreadsheet sorts and saves it, without the zeros
        pd.read_csv(coded).sort_values("m_confidence").rename(columns=str.upper).to_csv(
            coded, index=False, sep=";"
        )
    lines = fill("review.xlsx", lambda line: {"0002": "", "0003": "?"}.get(line.id, month.label[line.id]))
    said = cli("merge", coded, "review.xlsx", "-o", "final.xlsx")
    final = (
        read("final.xlsx")
        .rename(columns=str.lower)
        .assign(id=lambda table: table.id.str.zfill(4))
        .set_index("id")
    )
    assert sorted(final.index[final.coded_by == "open"]) == ["0002", "0003"] and "Still open: 2." in said
    by_coder = final[final.coded_by == "coder"]
    assert len(by_coder) == lines["rows like this"].astype(int).sum() - 2
    assert list(by_coder.final_code) == list(month.label[by_coder.index])
    by_model = final[final.coded_by == "model"]
    assert len(by_model) > 100 and list(by_model.final_code) == list(
        by_model.m_code.astype(float).map("{:03.0f}".format)
    )
    assert "exists" in cli("merge", coded, "review.xlsx", "-o", "final.xlsx", fails=True)
    assert "no earlier output" in cli(
        "predict", office / "run/model", "new.csv", "-o", "final.xlsx", fails=True
    )
    assert "only one of the two" not in said


def test_the_lines_say_which_rows_they_are_and_show_only_the_chosen_columns(month):
    lines = read("review.xlsx").set_index("id")
    assert list(lines["on lines"][["0000", "0002", "0005"]]) == ["2, 3", "4", "7, 8, 9, 10, 11"]
    assert lines["why flagged"]["0005"] == "many rows" and "name" not in lines


def test_what_does_not_belong_together_is_refused(coder, month):
    coded = month.drop(columns="label").join(coder.predict(month))
    assert set(hierloss.merge(coded, "review.xlsx").coded_by) == {"model", "open"}
    for other in (coded[1:], coded.replace("=oak+dog", "oak")):
        with pytest.raises(ValueError, match="from another month"):
            hierloss.merge(other, "review.xlsx")
    lines = fill("review.xlsx", lambda line: "0133" if line.id == "0002" else "011")
    with pytest.raises(ValueError, match=f"line {lines.id.tolist().index('0002') + 2}: the label '0133'"):
        hierloss.merge(coded, "review.xlsx")
    fill("review.xlsx", lambda line: "Farms")
    with pytest.raises(ValueError, match="line 2: '01' is a group of codes"):
        hierloss.merge(coded, "review.xlsx")
    with pytest.raises(ValueError, match="is the input"):
        hierloss.merge(coded, "review.xlsx", "review.xlsx", overwrite=True)
    lines.to_csv("review.csv", index=False)
    with pytest.raises(ValueError, match=r"saved as \.xlsx"):
        hierloss.merge(coded, "review.csv")


def test_the_audit_measures_the_months_precision(cli, office, coder, month):
    fill("review.xlsx", lambda line: "023" if line.id.endswith("7") else month.label[line.id])
    lines = read("review.xlsx").astype({"audit rows": int})
    passed = lines[lines["why flagged"].isin(["audit only", "many rows"])]
    right = coder.predict(passed, precision=0.97, leaves_only=True).code == passed["final code"].str[:3]
    rows = passed["audit rows"].sum()
    expected = f"model: {passed['audit rows'][right].sum() / rows:.1%} of {rows} rows (95% interval"
    with warnings.catch_warnings(action="error"):
        assert expected in cli("calibrate", office / "run/model", "review.xlsx", "-o", "audited")
    assert (
        hierloss.summarize_month(coder, "new.csv", "month.html", audit="review.xlsx")["precision"]["all"][
            "rows"
        ]
        == rows
    )
    assert (
        hierloss.summarize_month(hierloss.Classifier.load("audited"), month)["precision"]["model"]["rows"]
        == rows
    )


@pytest.mark.filterwarnings("ignore:.*is a review workbook")
def test_a_coders_decision_is_one_observation_and_puts_the_archive_in_doubt(quick_fit, tmp_path):
    meat = pd.DataFrame({"text": ["meat worker"] * 5, "label": "011"})
    archive, new = pd.concat([office_rows(400), meat[:3]]), pd.concat([office_rows(95, 1), meat])
    model, file = quick_fit(archive), tmp_path / "review.xlsx"
    hierloss.review(model, new, file, audit=100)
    fill(file, lambda line: "012" if line.text == "meat worker" else line.label)
    later = quick_fit([archive, file])
    for each in (later, model.calibrate(file)):
        assert list(each.predict(meat[:1], reason=True).iloc[0][["code", "reason"]]) == [
            "012",
            "archive unsure",
        ]
    assert later.decider.entries(["meat worker"], later.columns).rows.item() == 4
    with pytest.raises(ValueError, match="trained on every row"):
        later.calibrate(file)
    assert len(later.decider.calibrator.evidence[3].nodes) > 75
    fill(file, lambda line: "" if line.text == "meat worker" else line.label)
    partly = quick_fit([archive, file])
    assert len(partly.decider.calibrator.evidence[3].nodes) == 0
    fill(file, lambda line: line.label)
    with pytest.raises(ValueError, match="trained on every row"):
        partly.calibrate(file)


def test_sets_of_labels_are_merged_too(quick_fit, tmp_path):
    rows = office_rows(200).assign(label=lambda table: table.label + "|023")
    model, new, file = quick_fit(rows, label_sep="|"), office_rows(20, 1)[["text"]], tmp_path / "review.xlsx"
    hierloss.review(model, new, file, audit=5)
    fill(file, lambda line: "hen | Fir")
    final = hierloss.merge(new.join(model.predict(new)), file)
    assert set(final.final_code[final.coded_by == "coder"]) == {"011|021"}
    by_model = final.coded_by == "model"
    assert by_model.any() and list(final.final_code[by_model]) == list(model.predict(new).code[by_model])


def test_files_of_different_options_measure_no_precision(cli, office, month):
    cli("predict", office / "run/model", "new.csv", "-o", "coded.csv", "--non-answer", "dog bark bone")
    fill("review.xlsx", lambda line: month.label[line.id])
    said = cli("merge", "coded.csv", "review.xlsx", "-o", "final.csv")
    assert "different options" in said and "interval" not in said


def test_without_a_precision_the_expected_share_counts_the_archive(quick_fit):
    def rows(seed):
        table = office_rows(400, seed)
        return table.assign(label=table.label.sample(frac=1, random_state=0).to_numpy())

    summary = hierloss.summarize_month(quick_fit(rows(0)), pd.concat([rows(0), rows(1)]), leaves_only=True)
    assert 0.45 < summary["coded"] < 0.8 and summary["expected"] == pytest.approx(summary["coded"], rel=0.2)
