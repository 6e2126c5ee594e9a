"""A new promise from audited rows."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from hierloss import Classifier
from tests.toy import office_rows


def drifted(rows, seed):
    """Coders now give some rows of dogs another code."""
    table = office_rows(rows, seed)
    return table.assign(
        label=table.label.mask(table.text.str.contains("bone") & (np.arange(rows) % 3 == 0), "011")
    )


@pytest.mark.parametrize("rows", [500, 2000])
def test_the_promise_and_the_confidence_follow_the_audit(coder, rows):
    new, options = drifted(4000, 2), {"precision": 0.93, "leaves_only": True, "confidence_level": 0.8}
    before, renewed = coder.evaluate(new, **options), coder.calibrate(drifted(rows, 1))
    assert before["answered_correctness"] < 0.93 < renewed.evaluate(new, **options)["answered_correctness"]
    assert renewed.evaluate(new)["calibration_error"] < coder.evaluate(new)["calibration_error"]
    assert len(renewed.decider.calibrator.evidence[1].nodes) == {500: 500, 2000: 1500}[rows]
    assert coder.evaluate(new, **options) == before


def test_a_promise_for_use_within_a_node(coder):
    rows = office_rows(1500, 1).assign(Sector=lambda table: table.label.str[:2])
    renewed, options = coder.calibrate(rows[:700], within="Sector"), {"precision": 0.98, "leaves_only": True}
    with warnings.catch_warnings(action="error"):
        scores = renewed.evaluate(rows[700:], within="Sector", **options)
    assert scores["answered_correctness"] > 0.97
    assert scores["answered"] > coder.evaluate(rows[700:], **options)["answered"]
    with pytest.warns(UserWarning, match="not calibrated for use without --within"):
        renewed.predict(rows, **options)


def test_rows_that_were_trained_on_are_no_audit(office, coder):
    with pytest.raises(ValueError, match="trained on every row"):
        coder.calibrate(office / "archive.csv")
    rows = office_rows(100, 1)
    rows[:7] = office_rows(7)
    with pytest.warns(UserWarning, match="of the 100 audited rows repeat a training row"):
        coder.calibrate(rows.assign(text=[*office_rows(1200).text[:7], *rows.text[7:]]))


def test_the_command(cli, office, coder, tmp_path):
    (rows := office_rows(100, 1)).to_excel(tmp_path / "audited.xlsx", index=False)
    said = cli("calibrate", office / "run/model", tmp_path / "audited.xlsx", "-o", tmp_path / "model")
    assert (
        "rests on 100 of the audited rows" in said
        and "rows would do" in said
        and "of 100 rows (95% interval" in said
    )
    model, new = Classifier.load(tmp_path / "model"), office_rows(50, 2)
    assert not model.decider.approximate
    assert model.predict(new, precision=0.85).equals(coder.calibrate(rows).predict(new, precision=0.85))


def test_a_model_of_the_taxonomy_alone_and_one_of_format_1_gain_a_promise(quick_fit):
    rows = office_rows(400, 1)
    titles = quick_fit(descriptions=office_rows(60))
    with pytest.warns(UserWarning, match="has seen no coded rows"):
        titles.evaluate(rows)
    assert titles.calibrate(rows).evaluate(office_rows(500, 2), precision=0.8)["answered_correctness"] > 0.78
    released = Classifier.load(Path(__file__).parents[1] / "released/format_1/model")
    answered = released.predict(rows.text).assign(text=rows.text).query("level > 0")
    assert released.calibrate((answered.text, answered.code)).predict(rows.text, precision=0.95).level.any()
