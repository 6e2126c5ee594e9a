import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

import hierloss
from benchmarks.quality.typos import with_typos
from hierloss.encoders._spelling import Spelling, code_points, mistyped, mistyped_rows
from hierloss.training._batches import MistypedCopies, Prepared, loader
from tests.toy import WORDS, office_rows, toy_rows

TEXTS = ["oak acorn oak", "a hen", "owl hoot night owl", "night owl", "rose thorn 12%", "x"]


def fitted(texts):
    spelling = Spelling(4)
    spelling.fit_statistics(texts, None)
    return spelling


def test_the_weights_are_those_of_scikit_learn():
    def grams(text):
        words = [f" {word} " for word in text.split()]
        return [x[at : at + n] for x in words for n in range(2, 6) for at in range(len(x) - n + 1)]

    new, options = [*TEXTS, "oaks at night", "zzz"], {"sublinear_tf": True, "norm": None}
    parts = [
        TfidfVectorizer(analyzer=grams, **options),
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\S+", **options),
    ]
    letters, words = (part.fit(TEXTS).transform(new).toarray() for part in parts)
    expected, found = normalize(np.hstack([letters, 1.5 * words])), fitted(TEXTS).weigh(new).toarray()
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-5)


def test_rows_keep_their_order_when_hashed_in_batches_by_length():
    spelling, rows = fitted(TEXTS), np.random.default_rng(0).integers(len(TEXTS), size=700)
    alone = np.vstack([spelling.weigh([text]).toarray() for text in TEXTS])
    np.testing.assert_array_equal(spelling.weigh([TEXTS[row] for row in rows]).toarray(), alone[rows])


@pytest.mark.parametrize("texts", [["", *TEXTS, "zzz", "", "owl", ""], ["", "zzz"]])
@pytest.mark.parametrize("dropout", [0, 0.6, 1])
def test_training_has_the_sums_and_gradient_of_a_dense_product(texts, dropout):
    spelling, weights = fitted(TEXTS), fitted(TEXTS).weigh(texts)
    spelling.dropout.p = dropout
    torch.nn.init.normal_(spelling.vectors)
    torch.manual_seed(0)
    found = spelling(spelling.prepare(texts))
    torch.manual_seed(0)
    weights.data = spelling.dropout(torch.from_numpy(weights.data)).numpy()
    expected, slopes = spelling(torch.from_numpy(weights.toarray())), torch.randn(len(texts), 4)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, spelling.vectors, slopes) for x in (found, expected)))


@given(st.lists(st.text(st.characters() | st.sampled_from("oak wl"), max_size=12), min_size=1, max_size=4))
def test_the_form_for_onnx_gives_the_same_weights(texts):
    spelling = fitted([*TEXTS, texts[0]])
    dense = spelling.weigh_hashes(spelling.hashes_of(code_points(texts)))
    np.testing.assert_allclose(dense, spelling.weigh(texts).toarray(), atol=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("Żółć, ＧĘŚ!", "zolc  ges", True),
        ("ΟΔΌΣ Işık", "οδος isik", True),
        ("fish-and-chips", "fish and chips", True),
        ("한국", "하구", False),
        ("काम", "कम", False),
        ("c++", "c", False),
    ],
)
def test_case_accents_and_punctuation_do_not_count_but_letters_do(a, b, same):
    first, second = fitted([a, b]).weigh([a, b]).toarray()
    assert np.array_equal(first, second) == same


@given(st.text(st.sampled_from("abcdéЖ 1."), max_size=30))
def test_a_mistyped_text_keeps_its_words_and_numbers(text):
    copy = mistyped(text)
    assert copy == mistyped(text)
    assert len(copy.split()) == len(text.split())
    assert re.findall(r"\d+", copy) == re.findall(r"\d+", text)


def test_each_row_comes_once_an_epoch_and_a_share_of_them_mistyped():
    assert list(mistyped_rows(["ox", "long " * 30, "Sales representative"])) == [2]
    copies = MistypedCopies(torch.arange(0, 1000, 2), 0.3)
    batches = loader(Prepared(1500, torch.clone), torch.arange(1000), batch_size=64, seed=0, copies=copies)
    rows, target = map(torch.cat, zip(*batches, strict=True))
    assert sorted(target.tolist()) == list(range(1000))
    assert target.equal(torch.where(rows < 1000, rows, 2 * (rows - 1000)))
    assert int((rows >= 1000).sum()) == pytest.approx(150, abs=30)


def test_it_stands_typos_that_the_encoder_cannot_read_and_saves_no_text(tiny_encoder, tmp_path):
    rows, new = toy_rows(400), toy_rows(300, 5).assign(text=lambda x: x.text.str.split().str[0])
    new = new[new.text.str.len() > 3].assign(text=lambda x: with_typos(list(x.text)))
    options = {
        "max_epochs": 4,
        "batch_size": 32,
        "encoder": hierloss.encoders.TextEncoder(tiny_encoder, freeze=True),
    }
    both = hierloss.fit(rows, **options)
    bare = hierloss.fit(rows, **options, encoder_options={"spelling": 0, "typos": 0})
    assert type(bare.encoder) is hierloss.encoders.TextEncoder
    assert both.evaluate(new)["tree_distance"] < 0.7 * bare.evaluate(new)["tree_distance"]

    alone = hierloss.fit(rows, encoder="spelling", max_epochs=4, batch_size=32, output_dir=tmp_path)
    assert alone.evaluate(new)["accuracy"] > 0.7
    pd.testing.assert_frame_equal(
        hierloss.Classifier.load(tmp_path / "model").predict(new), alone.predict(new)
    )
    saved = b"".join(file.read_bytes() for file in (tmp_path / "model").rglob("*.*"))
    assert not [word for word in WORDS if len(word) > 4 and word.encode() in saved]


def test_a_script_that_the_encoder_lacks_gets_a_good_model_and_a_note(tiny_encoder, capsys):
    chinese = {word: chr(0x4E00 + 2 * at) + chr(0x4E01 + 2 * at) for at, word in enumerate(WORDS)}
    rows = toy_rows(600).assign(text=lambda x: ["".join(map(chinese.get, text.split())) for text in x.text])
    model = hierloss.fit(rows, encoder_options={"name": str(tiny_encoder), "freeze": True}, batch_size=64)
    assert model.metrics["test/accuracy"] > 0.85
    assert "100% of the tokens are unknown. Try encoder=multilingual" in capsys.readouterr().out


def test_the_whole_of_a_long_text_counts(quick_fit):
    model = quick_fit(office_rows(200), max_epochs=3, folds=0)
    texts = [f"{'- ' * 10_500}{words}" for words in ("dog bark bone", "oak acorn")]
    assert list(model.predict(texts, top_k=1).top1_code) == ["013", "022"]
