import json

import numpy as np
import pytest
import torch

import hierloss
from hierloss import Classifier
from tests.toy import WORDS, toy_features, toy_rows

onnxruntime = pytest.importorskip("onnxruntime")


def assert_same_answers(file, inputs, expected):
    session = onnxruntime.InferenceSession(file)
    paths = json.loads(session.get_modelmeta().custom_metadata_map["paths"])
    for rows in (slice(None), slice(1)):
        nodes, confidence = session.run(None, {name: values[rows] for name, values in inputs.items()})
        assert [paths[node] for node in nodes] == list(expected.prediction[rows])
        np.testing.assert_allclose(confidence, expected.confidence[rows], atol=1e-3)


def code_points(texts):
    width = max(map(len, texts))
    return np.array([[*map(ord, text), *[0] * (width - len(text))] for text in texts])


@pytest.mark.parametrize(
    "choice",
    ["method=cascade encoder.freeze=true", "method=ova_cascade encoder.spelling=0", "method=softmax"],
)
def test_onnxruntime_gives_the_same_answers(cli, overrides, tmp_path, choice):
    from transformers import AutoTokenizer

    cli("train", *overrides, *choice.split(), "trainer.max_epochs=1", f"output_dir={tmp_path}")
    said = cli("export", tmp_path / "model", "-o", tmp_path / "model.onnx")
    model, rows = Classifier.load(tmp_path / "model"), toy_rows(200, 2)  # the run's test rows
    texts = [*rows.text, "Ówl, hoto! 🦉 夜"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model/encoder")
    inputs = dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="np"))
    expected, session = model.predict(texts), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert expected.level.nunique() > 1
    assert [x.name for x in session.get_inputs()] == ["input_ids", "attention_mask"]
    if "spelling=0" not in choice:
        nodes = torch.from_numpy(session.run(None, inputs)[0][:-1])
        without = model.tree.distance(nodes, model.tree.encode(rows.label)).mean()
        assert f"Without it the run's test rows have a tree distance of {without:.3f}" in said
        inputs["characters"] = code_points(texts)
    assert_same_answers(tmp_path / "model.onnx", inputs, expected)


def test_spelling_alone_takes_only_characters(tmp_path):
    model, texts = hierloss.fit(toy_rows(200), encoder="spelling", max_epochs=9), ["dgo barks", "fir", "é"]
    model.export(tmp_path / "model.onnx")
    assert_same_answers(tmp_path / "model.onnx", {"characters": code_points(texts)}, model.predict(texts))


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
