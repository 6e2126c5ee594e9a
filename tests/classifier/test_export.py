import json
from string import ascii_lowercase

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2Tokenizer

import hierloss
from hierloss import Classifier
from hierloss.encoders import TextEncoder
from hierloss.encoders._own import save_encoder
from tests.toy import WORDS, save_architecture, toy_features, toy_rows

onnxruntime = pytest.importorskip("onnxruntime")


def assert_same_answers(file, inputs, expected):
    session = onnxruntime.InferenceSession(file)
    paths = np.array(json.loads(session.get_modelmeta().custom_metadata_map["paths"]))
    for rows in (slice(None), slice(1)):
        nodes, confidence, *top = session.run(None, {name: values[rows] for name, values in inputs.items()})
        assert list(paths[nodes]) == list(expected.prediction[rows])
        np.testing.assert_allclose(confidence, expected.confidence[rows], atol=1e-3)
        assert len(top) == 2 * ("top1" in expected)
        if top:
            assert paths[top[0]].tolist() == expected[["top1", "top2"]][rows].to_numpy().tolist()
            np.testing.assert_allclose(top[1], expected.filter(like="_confidence")[rows], atol=1e-3)


def code_points(texts):
    width = max(map(len, texts))
    return np.array([[*map(ord, text), *[0] * (width - len(text))] for text in texts])


@pytest.mark.parametrize(
    "choice", ["method=cascade encoder.freeze=true", "method=ova_cascade encoder.spelling=0"]
)
def test_onnxruntime_gives_the_same_answers(cli, overrides, tmp_path, choice):
    cli("train", *overrides, *choice.split(), "trainer.max_epochs=1", f"output_dir={tmp_path}")
    said = cli("export", tmp_path / "model", "-o", tmp_path / "model.onnx")
    model, rows = Classifier.load(tmp_path / "model"), toy_rows(200, 2)  # the run's test rows
    texts = [*rows.text, "Ówl, hoto! 🦉 夜", *(f" {x.upper().replace(' ', '  ')} " for x in toy_rows(9).text)]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model/encoder", padding_side="left")
    inputs = dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="np"))
    expected, session = (
        model.predict(texts, reason=True),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    assert expected.level.nunique() > 1 and "archive" in set(expected.reason[-9:])
    assert [x.name for x in session.get_inputs()] == ["input_ids", "attention_mask"]
    nodes = torch.from_numpy(session.run(None, inputs)[0][: len(rows)])
    without = model.tree.distance(nodes, model.tree.encode(rows.label)).mean()
    assert "spelling=0" in choice or f"test rows have a tree distance of {without:.3f}" in said
    assert_same_answers(tmp_path / "model.onnx", inputs | {"characters": code_points(texts)}, expected)


def test_spelling_alone_with_top_k_and_weights_too_large_for_one_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hierloss._classifier.export._MOST_BYTES", 1000)
    model = hierloss.fit(rows := toy_rows(200), encoder="spelling", method="softmax", max_epochs=9, folds=0)
    model.export(tmp_path / "model.onnx", top_k=2)
    assert "keep it beside model.onnx" in capsys.readouterr().out
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    texts = ["dgo barks", "fir", rows.text[0]]
    assert_same_answers(
        tmp_path / "model.onnx", {"characters": code_points(texts)}, model.predict(texts, top_k=2)
    )


def test_the_saved_tokenizer_tidies_spaces_as_predict_does(tmp_path):
    vocabulary = {token: at for at, token in enumerate(["<|endoftext|>", "Ġ", "Ċ", *ascii_lowercase])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tokenizer")
    encoder = TextEncoder(save_architecture("gpt2", tmp_path / "tokenizer", tmp_path / "gpt2"))
    save_encoder(encoder, tmp_path / "saved")
    untidy, tidied = encoder.tokenizer([" a  b\n", "a b"]).input_ids
    assert untidy != tidied
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")([" a  b\n", "a b"]).input_ids == [tidied] * 2


def test_numeric_features_and_internal_labels(cli, tmp_path):
    rows = toy_features(400).replace({"Animal > Bird > Hen": "Animal > Bird"})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    command = [
        "train",
        "data=features",
        f"data.train={tmp_path / 'rows.csv'}",
        "trainer.max_epochs=2",
        f"output_dir={tmp_path}",
    ]
    export = ["export", tmp_path / "model", "-o", tmp_path / "model.onnx"]
    cli(*command, "method=top_down")
    assert "top_down cannot be exported" in cli(*export, fails=True)
    cli(*command, "overwrite=true")
    cli(*export)
    expected = Classifier.load(tmp_path / "model").predict(rows)
    assert_same_answers(tmp_path / "model.onnx", {"features": rows[WORDS].to_numpy("float32")}, expected)
