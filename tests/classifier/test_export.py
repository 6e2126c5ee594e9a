import json

import numpy as np
import pytest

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


@pytest.mark.parametrize("method", ["cascade", "ova_cascade", "softmax"])
def test_onnxruntime_gives_the_same_answers(cli, overrides, tmp_path, method):
    from transformers import AutoTokenizer

    frozen = f"encoder.freeze={method != 'ova_cascade'}"
    cli("train", *overrides, f"method={method}", frozen, "trainer.max_epochs=1", f"output_dir={tmp_path}")
    cli("export", tmp_path / "model", "-o", tmp_path / "model.onnx")
    texts = list(toy_rows(300, 9).text)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model/encoder")
    inputs = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="np")
    expected = Classifier.load(tmp_path / "model").predict(texts)
    assert expected.level.nunique() > 1
    assert_same_answers(tmp_path / "model.onnx", inputs, expected)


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
