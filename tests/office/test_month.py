"""The month's counts and warnings, and the archive's suspects."""

import numpy as np
import pandas as pd
import pytest
import torch

import hierloss
from hierloss._classifier.tree_decider import Usual
from hierloss._office.month import estimate_counts
from tests.toy import office_rows

PRIOR = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])


def draw(rows, mix):
    """True branches, and their exact probabilities under the usual mix, given a noisy signal."""
    truth = mix.multinomial(rows, replacement=True)
    signal = 2.5 * torch.eye(5)[truth] + torch.randn(rows, 5)
    return (2.5 * signal + PRIOR.log()).softmax(1).double(), truth


@pytest.mark.parametrize("mix", [PRIOR, PRIOR.flip(0)])
def test_the_intervals_hold_the_true_counts_whatever_the_mix(mix):
    held, widths = [], []
    for _ in range(100):
        (q, truth), usual = draw(1000, mix), Usual(*draw(1000, PRIOR), None, None, None)
        estimate, error = estimate_counts(q, usual)
        held.append((estimate - truth.bincount()).abs() <= 1.96 * error)
        widths.append(error / (1000 * mix * (1 - mix)).sqrt())
    assert torch.stack(held).float().mean() > 0.93
    assert torch.stack(widths).mean() < 2


def test_it_warns_of_an_unusual_month_and_not_of_a_usual_one(coder):
    rows = office_rows(600, 1)
    usual = hierloss.summarize_month(coder, rows, precision=0.95)
    assert usual["warnings"] == [] and usual["coded"] == pytest.approx(usual["expected"], abs=0.08)
    farms = usual["branches"]["Farms"]
    assert farms["low"] <= (rows.label < "02").sum() <= farms["high"] < farms["low"] + 60
    (mix,) = hierloss.summarize_month(coder, rows[(rows.label < "02") | (rows.index < 200)])["warnings"]
    assert "01 – Farms has" in mix
    rows.loc[:90, "text"] = "zzyx qwv"
    assert "unlike anything in training" in hierloss.summarize_month(coder, rows)["warnings"][0]


def test_the_command_writes_the_page_beside_the_answers(cli, office, tmp_path, monkeypatch):
    monkeypatch.setattr("hierloss._tables.reading._ROWS_AT_ONCE", 64)
    office_rows(300, 1).query("label < '02'").to_csv(file := tmp_path / "new.csv", index=False)
    said = cli(
        "predict", office / "run/model", file, "-o", tmp_path / "x.csv", "--summary", tmp_path / "a.html"
    )
    assert "Warning: The mix of branches" in said
    hierloss.summarize_month(hierloss.Classifier.load(office / "run/model"), file, tmp_path / "b.html")
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()


def test_check_ranks_swapped_labels_first(cli, office, tmp_path):
    rows = office_rows(500)
    rows = rows[rows.text.str.count(" ") > 3].reset_index(drop=True)
    swapped, labels = np.arange(5, 205, 20), rows.label.copy()
    rows.loc[swapped, "label"] = labels[swapped].map(lambda code: "021" if code < "02" else "011")
    rows.loc[0, "label"] = "999"
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    recipe = ["encoder=spelling", "encoder.spelling=16", "method.lr=3e-2", "trainer.max_epochs=8"]
    said = cli("check", file, "--taxonomy", office / "codes.csv", "-o", tmp_path / "out.csv", *recipe)
    found = pd.read_csv(tmp_path / "out.csv", dtype={"label": str})
    assert "likely wrong label" in said and found.problem.iloc[-1] == "unknown label"
    assert list(found.text) == list(rows.text[found.line - 2])
    top = found[:10][(found.line[:10] - 2).isin(swapped)]
    assert len(top) >= 8 and list(top.suggestion.str[:3]) == list(labels[top.line - 2])

    options = {"encoder": "spelling", "encoder_options": {"spelling": 16}, "method_options": {"lr": 3e-2}}
    same = hierloss.check(rows, taxonomy=office / "codes.csv", max_epochs=8, **options)
    assert list(same.line + 1) == list(found.line)
    assert list(hierloss.check(file, taxonomy=office / "codes.csv").line) == [2]
