"""What is known of a row beside the model's opinion: the archive, `within`, and texts that say nothing."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hierloss
from hierloss._classifier.archive import Records, hash_texts
from hierloss._data.splits import Split
from tests.toy import office_rows, toy_features

TEXTS = st.text("aAbé É.+\t😀", max_size=5)


def records_of(texts, target, p=0.5):
    ones = torch.ones(len(texts))
    return Records(Split(list(texts), torch.as_tensor(target), ones, ones), p * ones, ones > 0, root=0)


@given(st.lists(st.tuples(TEXTS, st.integers(1, 3)), min_size=1, max_size=30), st.lists(TEXTS, min_size=1))
def test_the_archive_has_each_texts_commonest_label_and_judges_a_row_by_the_others(rows, asked):
    def check(entries, at, text, among):
        labels = [label for other, label in among if other.lower().split() == text.lower().split()]
        most = max(map(labels.count, labels), default=0)
        assert labels.count(entries.nodes[at]) == most and (entries.nodes[at] == 0) == (not labels)
        assert (entries.rows[at], entries.mixed[at]) == (len(labels), len(set(labels)) > 1)
        assert entries.disputed[at] == (0 < 2 * most <= len(labels))

    records = records_of(*zip(*rows, strict=True))
    for at, (text, _) in enumerate(rows):
        check(records.left_out, at, text, rows[:at] + rows[at + 1 :])
    asked += [text for text, _ in rows]
    for at, text in enumerate(asked):
        check(records.archive.recall(hash_texts(asked), root=0), at, text, rows)


def test_hashes_tell_texts_apart_and_never_change():
    texts = [f"{a} {b}" for a in range(300) for b in range(300)] + ["x" * 2000 + end for end in "ab"]
    assert len(hash_texts(texts).unique()) == len(texts)
    assert hash_texts(["Bakery, retail"]).tolist() == [76861661297117104]


def test_agreement_is_how_often_a_repeat_got_the_same_label_and_is_never_assumed():
    texts, target = [str(row // 2) for row in range(4000)], torch.ones(4001).long()
    target[:1200:2] = 2
    for rows, expected in ((slice(None), 0.7), (slice(None, None, 2), 0.5)):  # the model says 0.5
        archive = records_of([*texts, "once"][rows], target[rows]).archive
        assert archive.recall(hash_texts(["once"]), root=0).agreement.item() == pytest.approx(
            expected, abs=0.03
        )


def test_every_text_of_the_archive_gets_its_code_and_none_is_stored(office, coder):
    rows = office_rows(1200)
    found = coder.predict(rows.text.str.upper(), leaves_only=True, top_k=1, reason=True)
    assert list(found.code) == list(found.top1_code) == list(rows.label)
    assert set(found.reason) == {"archive"} and not found.review.any()
    assert set(coder.predict(rows, precision=0.9, reason=True).reason) == {"archive unsure"}  # none repeats
    assert not any(b"bark" in file.read_bytes() for file in (office / "run/model").rglob("*.*"))


def test_an_archive_that_often_disagrees_with_itself_is_not_trusted(quick_fit):
    rows = office_rows(400)
    rows = pd.concat([rows, rows[:60].assign(label=np.roll(rows.label[:60], 1))])
    found = quick_fit(rows).predict(rows[100:110], precision=0.8, reason=True)
    assert list(found.code) == list(rows.label[100:110])
    assert set(found.reason) == {"archive unsure"} and found.review.all()


def test_within_beats_the_model_the_archive_and_an_empty_text(coder):
    dog = office_rows(50).query("label == '013'").text.iloc[0]
    texts = ["dog bark bone", dog, "", "dog fir cone needle", "dog bark", "dog bark"]
    rows = pd.DataFrame({"text": texts, "Sector": ["02", "Woods", "02", "02", None, "012"]})
    found = coder.predict(rows, within="Sector", top_k=4, reason=True)
    assert [code[:2] for code in found.code[:3]] == ["02"] * 3
    assert list(found.code[3:]) == ["021", "013", "012"]
    assert list(found.reason[[2, 4, 5]]) == ["no text", "model", "within"]
    assert (found.top3_code[0][:2], found.top4_code[0]) == ("02", "")
    assert found.equals(coder.predict(rows.text, within=rows.Sector, top_k=4, reason=True))
    with pytest.raises(ValueError, match="line 2: the label '99'"):
        coder.predict(["a", "b"], within=["01", "99"])


def test_within_gives_the_probabilities_on_that_condition(coder):
    rows = office_rows(200, 1)
    p, woods = coder.probabilities(rows), coder.tree.children("02").numpy()
    given = p[:, woods] / p[:, woods].sum(1, keepdims=True)
    expected = np.where(given.max(1) > 0.5, np.array(coder.tree.codes)[woods[given.argmax(1)]], "02")
    assert list(coder.predict(rows, within=["02"] * 200).code) == list(expected)


def test_gibberish_is_flagged_and_keeps_its_answer(coder):
    rng = random.Random(0)
    gibberish = ["".join(rng.choices("qwzxjvym ", k=20)) for _ in range(100)]
    assert set(coder.predict(gibberish, precision=0.8, reason=True).reason) == {"unfamiliar"}
    assert (coder.predict(gibberish).level > 0).any()
    assert (coder.predict(office_rows(2000, 1), reason=True).reason == "unfamiliar").mean() < 0.03


@pytest.mark.parametrize("encoder", ["linear", "mlp"])
def test_an_absurd_feature_is_flagged(encoder):
    model, rows = hierloss.fit(toy_features(300), encoder=encoder, max_epochs=2), toy_features(200, 1)
    assert "unfamiliar" not in set(model.predict(rows, reason=True).reason)
    assert set(model.predict(rows.assign(dog=1e30), reason=True).reason) == {"unfamiliar"}


def test_non_answers_and_an_empty_main_text_are_flagged_and_keep_their_answer(quick_fit):
    model = quick_fit(
        office_rows(300).assign(rare="", more=""), text=["rare", "text", "more"], non_answers=["Don't know"]
    )
    rows = pd.DataFrame({"text": ["", "DONT KNOW.", "?", "dog", ""], "more": ["dog bark bone"] * 4 + [""]})
    found = model.predict(rows.assign(rare=""), non_answers=["?"], reason=True)
    assert list(found.reason) == ["no main text", "non answer", "non answer", "model", "no text"]
    assert list(found.review) == [True, True, True, False, True]
    assert list(found.code) == ["013"] * 4 + [""]


def test_the_commands_flags(cli, office, tmp_path):
    (file := tmp_path / "new.csv").write_text("text,Sector\nN/A,\nfir cone needle,2\nnothing,01\n")
    command = ["predict", office / "run/model", file, "-o", tmp_path / "out.csv", "--within", "sector"]
    assert "line 3: the label '2' is not in the taxonomy, but '02' is" in cli(*command, fails=True)
    file.write_text(file.read_text().replace(",2", ",02"))
    with pytest.warns(UserWarning, match="not calibrated for use with --within"):
        said = cli(*command, "--reason", "--non-answer", "nothing", "--precision", "0.9")
    assert "approximate" in said
    assert list(pd.read_csv(tmp_path / "out.csv").reason) == ["non answer", "model", "non answer"]
