"""A new encoder is one file and one key."""

import sys

import pytest

import hierloss
from hierloss import Classifier, _settings
from hierloss.training import HierarchicalModule
from tests.toy import toy_rows

FILE = '''
import torch

from hierloss.encoders import Encoder

embedded = []


class Letters(Encoder):
    """How often a text has each letter, against the training texts' mean."""

    reads_text, out_features = True, 26

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(26))

    def fit_statistics(self, inputs, target):
        self.mean.copy_(self.prepare(inputs).mean(0))

    def prepare(self, inputs):
        return torch.tensor([[text.count(chr(97 + at)) / len(text) for at in range(26)] for text in inputs])

    def forward(self, batch):
        embedded.append(len(batch))
        return 30 * (batch - self.mean)
'''


@pytest.fixture
def letters(tmp_path, monkeypatch):
    (tmp_path / "_letters.py").write_text(FILE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(_settings.ENCODER_CLASSES, "letters", "_letters:Letters")
    yield __import__("_letters")
    del sys.modules["_letters"]


def test_it_is_trained_cached_saved_and_opened(letters, cli, toy, tmp_path):
    options = {"max_epochs": 5, "cache_dir": tmp_path / "cache"}
    model = hierloss.fit(toy / "train.csv", encoder="letters", **options)
    assert model.metrics["test/top1_accuracy"] > 0.7 and sum(letters.embedded) >= 400

    letters.embedded.clear()
    settings = ["trainer.max_epochs=5", f"cache_dir={tmp_path / 'cache'}", f"output_dir={tmp_path / 'run'}"]
    cli("train", f"data.train={toy / 'train.csv'}", "encoder=letters", *settings)
    assert not letters.embedded

    rows, opened = toy_rows(50, 9), Classifier.load(tmp_path / "run/model")
    assert type(opened.encoder) is letters.Letters and opened.predict(rows).equals(model.predict(rows))
    assert "_letters" not in (tmp_path / "run/model/model.json").read_text()
    module = HierarchicalModule.load_from_checkpoint(tmp_path / "run/checkpoints/last.ckpt")
    assert module.encoder.mean.equal(model.encoder.mean)
