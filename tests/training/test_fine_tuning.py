"""Fine-tuning has the frozen model to beat, and the plan suits it to the texts and to the processor."""

import pytest
import torch

import hierloss
from hierloss._settings import ENCODER_PRESETS, SETTINGS_HEADING, TEXT_MODEL
from hierloss.encoders import TextEncoder
from hierloss.training import _plan
from hierloss.training._fit import settings_of
from hierloss.training._run import read_and_plan
from tests.toy import toy_rows


@pytest.fixture
def fit(toy, tiny_encoder):
    def call(*, encoder_options, **options):
        encoder = {"name": str(tiny_encoder), "spelling": 8} | encoder_options
        return hierloss.fit(toy / "train.csv", toy / "val.csv", encoder_options=encoder, **options)

    return call


def test_the_frozen_model_is_kept_where_fine_tuning_does_harm(fit, tmp_path, capsys):
    rows, options = toy_rows(50, 5), {"max_epochs": 3, "batch_size": 32}
    frozen = fit(encoder_options={"freeze": True}, method_options={"hidden": 0}, folds=0, **options)
    ruined = fit(encoder_options={"lr": 10.0}, output_dir=tmp_path, **options)
    assert "Kept the frozen model" in capsys.readouterr().out
    assert "beat the model with a frozen encoder" in (tmp_path / "report.html").read_text()
    resumed = fit(encoder_options={"lr": 10.0}, output_dir=tmp_path, resume=True, **options)
    for model in (ruined, resumed, hierloss.Classifier.load(tmp_path / "model")):
        assert model.probabilities(rows) == pytest.approx(frozen.probabilities(rows), abs=1e-4)


def test_an_epoch_that_beats_the_frozen_model_is_kept(fit):
    options = {"max_epochs": 4, "batch_size": 32, "method_options": {"hidden": 0}}
    bare = {"spelling": 0, "words": 0}
    frozen = fit(encoder_options=bare | {"freeze": True}, folds=0, **options).metrics
    tuned = fit(encoder_options=bare | {"lr": 1e-2}, **options).metrics
    assert tuned["best_epoch"] > 0 and tuned["val/tree_distance"] < frozen["val/tree_distance"]


def test_the_frozen_stage_leaves_no_vectors_on_disk(fit, tmp_path):
    fit(encoder_options={}, max_epochs=1, cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cut", [{"max_steps": 3}, {"limit_val_batches": 0}])
def test_a_run_that_is_cut_short_keeps_its_own_weights(fit, tiny_encoder, cut):
    model = fit(encoder_options={}, max_epochs=1, trainer_options=cut)
    assert model.encoder.text.cache_key() != TextEncoder(tiny_encoder).cache_key()


def test_only_the_weights_that_were_to_train_are_thawed(toy, tiny_encoder):
    encoder = TextEncoder(tiny_encoder)
    encoder.model.embeddings.requires_grad_(False)
    model = hierloss.fit(toy / "train.csv", encoder=encoder, encoder_options={"spelling": 8}, max_epochs=1)
    assert [x.requires_grad for x in model.encoder.text.parameters()] == [
        x.requires_grad for x in encoder.parameters()
    ]


def test_the_plan_takes_a_multilingual_encoder_for_a_script_that_the_default_lacks():
    def planned(word, resumed="", **options):
        rows = toy_rows(200).assign(text=[f"{word} {row}" for row in range(200)])
        return read_and_plan(settings_of(train=rows, **options), resumed)[1]

    for word in ("面包和糕点的零售", "розничная торговля хлебом", "ขายปลีกขนมปัง"):
        plan = planned(word)
        assert plan.encoder_name == plan.frozen.encoder_name == ENCODER_PRESETS["multilingual"].name
        assert "is multilingual" in plan.describe()
    earlier = f"{SETTINGS_HEADING}, format 2.\nencoder:\n  name: {TEXT_MODEL}\n"
    for plan in (
        planned("sprzedaż detaliczna pieczywa"),
        planned("ขายปลีกขนมปัง", encoder_options={"name": TEXT_MODEL}),
        planned("ขายปลีกขนมปัง", earlier),
    ):
        assert plan.encoder_name == TEXT_MODEL and "is multilingual" not in plan.describe()


@pytest.mark.parametrize(("rows", "rates"), [(100, (7e-4, 2e-4)), (400, (3e-3, 1e-4))])
def test_the_head_is_slower_where_labels_have_few_rows(rows, rates):
    plan = read_and_plan(settings_of(train=toy_rows(rows)))[1]
    assert (plan.rates["lr"], plan.rates["encoder_lr"]) == rates and plan.frozen.rates["lr"] == 3e-3


def test_a_processor_with_bfloat16_fine_tunes_in_it(fit, monkeypatch, capsys):
    monkeypatch.setattr(_plan, "cpu_has_bfloat16", lambda: True)
    cpu = {"trainer_options": {"accelerator": "cpu"}, "max_epochs": 2, "batch_size": 32}
    model = fit(encoder_options={"lr": 3e-3}, method_options={"lr": 2e-2}, **cpu)
    assert "mixed bfloat16" in capsys.readouterr().out and model.metrics["test/tree_distance"] < 1.2
    assert {weight.dtype for weight in model.encoder.parameters()} == {torch.float32}
    fit(encoder_options={"freeze": True}, folds=0, **cpu)
    assert "Precision: float32" in capsys.readouterr().out
