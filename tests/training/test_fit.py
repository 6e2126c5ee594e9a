"""`hierloss.fit`, and the other ways to the same model."""

import json

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import hierloss
from hierloss import Classifier
from hierloss.encoders import Encoder, TextEncoder
from hierloss.training import HierarchicalModule, TextDataModule, build_module
from tests.toy import LABELS, WORDS, toy_features, toy_rows


@pytest.mark.parametrize("freeze", [True, False])
def test_fit_the_command_and_a_trainer_of_ones_own_give_the_same_model(
    cli, tiny_encoder, tmp_path, monkeypatch, freeze
):
    monkeypatch.chdir(tmp_path)
    rows, encoder, new = toy_rows(400), TextEncoder(tiny_encoder, freeze=freeze), toy_rows(200, 9).text
    rows.to_csv("rows.csv", index=False)
    settings = [f"encoder.name={tiny_encoder}", f"encoder.freeze={freeze}", "seed=3", "data.batch_size=40"]
    cli("train", "data=text", "data.train=rows.csv", *settings, "output_dir=run")
    expected = Classifier.load("run/model").predict(new, top_k=2)

    state = torch.get_rng_state()
    model = hierloss.fit(
        rows, encoder=encoder, seed=3, batch_size=40, trainer_options={"deterministic": True}
    )
    pd.testing.assert_frame_equal(model.predict(new, top_k=2), expected, check_exact=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert not encoder.whitening.fitted
    assert not torch.are_deterministic_algorithms_enabled()
    assert {file.name for file in tmp_path.iterdir()} == {"rows.csv", "run"}

    one_stage = {"folds": 0, "trainer_options": {"limit_val_batches": 1.0}}  # as under a Trainer of one's own
    expected = hierloss.fit(rows, encoder=encoder, seed=3, batch_size=40, **one_stage).predict(new, top_k=2)
    data = TextDataModule(rows, seed=3, batch_size=40)
    module = build_module(data, encoder)
    L.Trainer(max_epochs=module.epochs, accelerator="cpu", logger=False, enable_progress_bar=False).fit(
        module, data
    )
    pd.testing.assert_frame_equal(module.classifier(data).predict(new, top_k=2), expected, check_exact=True)
    assert len(module.best.history) <= module.epochs


def test_features_from_a_file_a_frame_or_arrays_give_the_commands_model(cli, tmp_path):
    rows, file = toy_features(300), tmp_path / "rows.csv"
    rows.to_csv(file, index=False)
    settings = ["encoder=mlp", "encoder.width=16", "method=softmax", "trainer.max_epochs=2"]
    cli("train", "data=features", f"data.train={file}", *settings, f"output_dir={tmp_path / 'run'}")
    expected = json.loads((tmp_path / "run/metrics.json").read_text())
    levels = rows.label.str.split(" > ", expand=True)
    for train in (
        file,
        rows,
        (rows[WORDS].to_numpy(), rows.label),
        (rows[WORDS], levels),
        [(rows[WORDS][:99], levels[:99]), rows[99:]],
    ):
        options = {"method": "softmax", "encoder_options": {"width": 16}, "max_epochs": 2}
        assert hierloss.fit(train, encoder="mlp", **options).metrics == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 3}, "'epochs'; it has max_epochs"),
        ({"method": "cascades"}, "'softmax'"),
        ({"encoder": "bert-base-uncased"}, "TextEncoder"),
        ({"method": "flat_ova", "method_options": {"margin": 1}}, "'margin'"),
        ({"method_options": {"lr": "fast"}}, "method.lr"),
        ({"max_epochs": 0}, "from 1 up"),
        ({"batch_size": 1.5}, "whole number"),
        ({"encoder_options": {"freeze": "false"}}, "True, False"),
        ({"resume": True}, "output_dir"),
        ({"text": "name"}, "no column 'name'"),
    ],
)
def test_bad_keywords_are_refused_before_an_encoder_loads(monkeypatch, options, message):
    monkeypatch.setattr("hierloss.encoders._text.open_pretrained", None)
    with pytest.raises(ValueError, match=message):
        hierloss.fit(toy_rows(50), **options)


def pictures(rows, seed=0):
    """Noisy 3 × 6 images in which a label lights up one column."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(6, size=rows)
    images = 100 * (np.eye(6)[classes][:, None, None, :] + 0.5 * rng.normal(size=(rows, 1, 3, 6)))
    return images.astype("float32"), np.array(list(LABELS))[classes]


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 4, (3, 1)), nn.Flatten(), nn.BatchNorm1d(24), nn.ReLU())


def test_a_plain_module_trains_calibrates_reports_saves_and_loads(cli, tmp_path):
    module, new = convolutions(), pictures(300, 1)
    before = module[0].weight.clone()
    model = hierloss.fit(
        pictures(700), encoder=module, max_epochs=6, encoder_options={"lr": 0.03}, output_dir=tmp_path
    )
    assert torch.equal(module[0].weight, before)
    assert not torch.equal(model.encoder.module[0].weight, before)
    assert model.evaluate(new)["tree_distance"] < 0.35
    assert model.evaluate(new, precision=0.8)["answered_correctness"] > 0.8
    assert "Sequential" in (tmp_path / "report.html").read_text()

    loaded = Classifier.load(tmp_path / "model", encoder=convolutions())
    for inputs in (new[0], torch.from_numpy(new[0]), list(new[0])):
        np.testing.assert_array_equal(loaded.probabilities(inputs), model.probabilities(new[0]))
    checkpoint = HierarchicalModule.load_from_checkpoint(
        tmp_path / "checkpoints/last.ckpt", encoder=convolutions()
    )
    assert checkpoint.eval()(torch.from_numpy(new[0])).shape == (300,)
    with (
        pytest.raises(ValueError, match="do not fit this encoder"),
        pytest.warns(match="Sequential, not a Linear"),
    ):
        Classifier.load(tmp_path / "model", encoder=nn.Linear(2, 2))
    assert "a Sequential of your own" in cli(
        "export", tmp_path / "model", "-o", tmp_path / "model.onnx", fails=True
    )

    options = {"encoder_options": {"freeze": True}, "method_options": {"lr": 0}, "max_epochs": 1}
    again = hierloss.fit(pictures(700), encoder=convolutions(), start_from=tmp_path / "model", **options)
    np.testing.assert_allclose(again.probabilities(new[0]), model.probabilities(new[0]), atol=1e-4)


class FromFiles(Encoder):
    """Frozen, with a statistic, a batch that is a dict, and inputs that must arrive as they were written."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def fit_statistics(self, inputs, target):
        self.peak.fill_(self.prepare(inputs)["pixels"].max())

    def prepare(self, inputs):
        return {"pixels": torch.stack([torch.from_numpy(np.load(file)) for file in inputs])}

    def forward(self, batch):
        return batch["pixels"].flatten(1) / self.peak


def test_an_encoder_of_files_named_in_a_column(tmp_path):
    images, labels = pictures(200)
    table = pd.DataFrame(
        {"id": range(200), "file": [tmp_path / f"my  scan {i}.npy" for i in range(200)], "label": labels}
    )
    for file, image in zip(table.file, images, strict=True):
        np.save(file, image)
    table.to_csv(tmp_path / "rows.csv", index=False)
    model = hierloss.fit(table, columns="file", encoder=FromFiles(), max_epochs=2)
    assert (
        hierloss.fit(tmp_path / "rows.csv", text="file", encoder=FromFiles(), max_epochs=2).metrics
        == model.metrics
    )
    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model", encoder=FromFiles())
    assert loaded.encoder.module.peak > 100
    assert loaded.evaluate(table) == model.evaluate(table)
    assert loaded.evaluate(table)["accuracy"] > 0.85


def test_an_encoder_that_reads_text_gets_tidy_texts_and_the_labels_names():
    class Counts(nn.Identity):
        reads_text = True

        def prepare(self, texts):
            seen.update(texts)
            return torch.tensor([[float(text.count(word)) for word in WORDS] for text in texts])

    seen = set()
    model = hierloss.fit(toy_rows(300).replace(" ", "  ", regex=True), encoder=Counts(), max_epochs=1)
    assert "Rose" in seen
    assert not any("  " in text for text in seen)
    assert list(model.predict(["dog bone", ""]).prediction) == ["Animal > Dog", ""]


@pytest.mark.parametrize(
    ("train", "encoder", "message"),
    [
        (pictures(50), nn.Conv2d(1, 2, 1), r"gave the shape \[2, 2, 3, 6\]"),
        (toy_rows(50).assign(text=list(pictures(50)[0])), None, "is no text"),
        (toy_rows(50), nn.Linear(1, 2), r"prepare\(inputs\)"),
        (([{"a": 1}] * 4, ["a", "b"] * 2), nn.Flatten(), "a text, a path, bytes or an array"),
        ((pictures(50)[0], ["a", "b"]), nn.Flatten(), "2 rows of labels .* 50 of inputs"),
    ],
)
def test_a_module_that_does_not_fit_its_inputs_is_told_why(train, encoder, message):
    with pytest.raises(ValueError, match=message):
        hierloss.fit(train, encoder=encoder)


def test_a_frozen_part_of_a_trained_module_keeps_its_statistics():
    module = nn.Sequential(
        nn.Flatten(), nn.BatchNorm1d(18).requires_grad_(False), nn.Linear(18, 8), nn.BatchNorm1d(8)
    )
    trained = hierloss.fit(pictures(200), encoder=module, max_epochs=1).encoder.module
    assert not trained[1].running_mean.any()
    assert trained[3].running_var.min() > 100
    assert trained[3].momentum == 0.1


def test_a_subclass_of_the_text_encoder_predicts_as_it_trains(tiny_encoder):
    class Negated(TextEncoder):
        def forward(self, tokens):
            return -super().forward(tokens)

    module = build_module(TextDataModule(toy_rows(50)), Negated(tiny_encoder))
    assert module.hparams.encoder_lr == 1e-4
    model = hierloss.fit(toy_rows(400), encoder=Negated(tiny_encoder), max_epochs=1)
    assert model.evaluate(toy_rows(200, 1))["tree_distance"] < 1


def test_the_plain_module_fits_the_statistics_of_any_encoder(tmp_path):
    class Counted(Encoder):
        def fit_statistics(self, inputs, target):
            calls.append(len(inputs))

        def prepare(self, texts):
            return torch.tensor([[float(word in text) for word in WORDS] for text in texts])

        def forward(self, batch):
            return batch

    calls, data = [], TextDataModule(toy_rows(100))
    module = HierarchicalModule(Counted(), hierloss.methods.Cascade(18, data.tree))
    L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(module, data)
    assert calls == [data.corpus.rows["train"] + 6]
    module.save_model(tmp_path, data)
    assert Classifier.load(tmp_path, encoder=Counted()).predict(["dog bone"]).prediction[0] == "Animal > Dog"


def test_bytes_from_parquet_numpys_noise_and_a_squeezed_output(tmp_path):
    class Noisy(nn.Linear):
        def prepare(self, inputs):
            values = np.stack([np.frombuffer(cell, "float32") for cell in inputs])
            return torch.tensor(values + self.training * np.random.randn(*values.shape), dtype=torch.float32)

        def forward(self, batch):
            return super().forward(batch).squeeze()

    (images, labels), module = pictures(200), Noisy(18, 8)
    pd.DataFrame({"image": [x.tobytes() for x in images], "label": labels}).to_parquet(tmp_path / "a.parquet")
    found = []
    for state in range(2):
        np.random.seed(state)
        model = hierloss.fit(
            tmp_path / "a.parquet", encoder=module, max_epochs=np.int64(2), batch_size=np.int64(32)
        )
        found.append(model.probabilities([images[0].tobytes()]))
    np.testing.assert_array_equal(*found)
    with pytest.raises(TypeError, match="got a dict"):
        model.predict({"image": [images[0].tobytes()]})
