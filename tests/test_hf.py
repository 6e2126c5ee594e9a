import copy
import json
import pickle

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from hierloss import Hierarchy
from hierloss.hf import AutoModelForHierarchicalClassification as Auto
from hierloss.hf import compute_metrics
from tests.toy import ARCHITECTURES, LABELS, save_architecture, toy_rows

TREE = Hierarchy.from_paths(LABELS)
TWIN = Hierarchy.from_paths(["a > b > c", "a > b > d", "a > e", "f > g", "f > h > i", "f > h > j"])


@pytest.fixture(scope="module")
def tokenizer(tiny_encoder):
    return hf.AutoTokenizer.from_pretrained(tiny_encoder)


@pytest.fixture
def batch(tokenizer):
    table = toy_rows(5)
    inputs = tokenizer(list(table.text), padding=True, return_tensors="pt", return_token_type_ids=False)
    return {**inputs, "labels": TREE.encode(table.label)}


def trained(model, tokenizer, folder, **arguments):
    train, val = (
        [
            {**tokenizer(text), "labels": int(TREE.encode([label]))}
            for text, label in toy_rows(160, seed).values
        ]
        for seed in (0, 1)
    )
    defaults = {"learning_rate": 2e-2, "per_device_train_batch_size": 32, "use_cpu": True, "report_to": []}
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(folder, **defaults | arguments),
        train_dataset=train,
        eval_dataset=val,
        processing_class=tokenizer,
        compute_metrics=compute_metrics(TREE),
    )
    trainer.train()
    return trainer


def test_the_plain_trainer_trains_tunes_and_saves(tiny_encoder, tokenizer, batch, tmp_path):
    model = Auto.from_pretrained(tiny_encoder, tree=TREE, label_smoothing=0.01, weight=torch.arange(6) + 9)
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "tree_distance",
        "greater_is_better": False,
    }
    trainer = trained(model, tokenizer, tmp_path, eval_strategy="epoch", save_strategy="epoch", **best)
    before = trainer.evaluate()["eval_tree_distance"]
    model.tune(trainer.get_eval_dataloader())
    (_, nodes), target, figures = trainer.predict(trainer.eval_dataset)
    distance = TREE.distance(torch.tensor(nodes), torch.tensor(target)).mean()
    assert figures["test_tree_distance"] == pytest.approx(distance)
    assert distance <= before < 0.8
    assert (model.classifier.decoder.thresholds != 0.25).any()

    trainer.save_model(tmp_path / "saved")
    opened = Auto.from_pretrained(tmp_path / "saved")
    assert opened.tree.paths == TREE.paths
    assert_close(opened.state_dict(), model.state_dict())
    assert_close(dict(opened(**batch)), dict(model(**batch)))
    assert (
        hf.pipeline("text-classification", opened, tokenizer=tokenizer)("dog bark")[0]["label"]
        == "Animal > Dog"
    )


def test_accumulated_gradients_are_a_mean(tiny_encoder, tokenizer, tmp_path):
    def first_loss(rows, steps):
        torch.manual_seed(0)
        model = Auto.from_pretrained(tiny_encoder, tree=TREE)
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps, "max_steps": 1}
        return trained(model, tokenizer, tmp_path, **sizes).state.log_history[-1]["train_loss"]

    assert first_loss(8, 4) == pytest.approx(first_loss(32, 1), rel=0.05)


def test_lora_trains_and_saves_the_head_too(tiny_encoder, tokenizer, batch, tmp_path):
    model = peft.get_peft_model(
        Auto.from_pretrained(tiny_encoder, tree=TREE), peft.LoraConfig(task_type="SEQ_CLS")
    )
    trainer = trained(model, tokenizer, tmp_path, learning_rate=0.1, num_train_epochs=8)
    model.tune(trainer.get_eval_dataloader())
    assert trainer.evaluate()["eval_tree_distance"] < 1
    expected = dict(model(**batch))
    model.save_pretrained(tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(
        Auto.from_pretrained(tiny_encoder, tree=TREE), tmp_path / "adapter"
    )
    assert_close(dict(opened(**batch)), expected)
    assert opened.classifier.decoder.thresholds.equal(model.classifier.decoder.thresholds)
    with pytest.raises(RuntimeError, match="another tree"):
        peft.PeftModel.from_pretrained(Auto.from_pretrained(tiny_encoder, tree=TWIN), tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(dict(Auto.from_pretrained(tmp_path / "merged")(**batch)), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_keeps_its_weights_and_ignores_padding(tiny_encoder, batch, tmp_path, kind):
    dtype = torch.float32 if kind == "xlnet" else "auto"  # bfloat16, in which XLNet itself fails
    model = Auto.from_pretrained(
        save_architecture(kind, tiny_encoder, tmp_path), tree=TREE, hidden=4, dtype=dtype
    )
    original = hf.AutoModel.from_pretrained(tmp_path, dtype=dtype).state_dict()
    assert all(value.equal(original[key]) for key, value in model.base_model.state_dict().items())
    model(**batch).loss.backward()
    assert all(weight.requires_grad == (weight.grad is not None) for weight in model.parameters())

    expected = dict(model.float()(**batch))
    row = int(batch["attention_mask"].sum(1).argmin())
    alone = model(batch["input_ids"][row, batch["attention_mask"][row] > 0][None])
    assert_close(alone.logits[0], expected["logits"][row])
    model.save_pretrained(tmp_path / "saved")
    for again in (
        Auto.from_pretrained(tmp_path / "saved"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(dict(again(**batch)), expected)


def test_the_tree_is_never_guessed_or_swapped(tiny_encoder, tmp_path):
    with pytest.raises(ValueError, match="needs tree="):
        Auto.from_pretrained(tiny_encoder)
    model = Auto.from_pretrained(tiny_encoder, tree=TREE)
    torch.nn.init.ones_(model.classifier.head.bias)
    model.save_pretrained(tmp_path)
    assert Auto.from_pretrained(tmp_path, tree=TREE, ignore_mismatched_sizes=True).classifier.head.bias.all()
    with pytest.raises(ValueError, match=r"weights.*intermediate"):
        Auto.from_pretrained(tmp_path, ignore_mismatched_sizes=True, intermediate_size=7)
    with torch.inference_mode(), pytest.raises(ValueError, match=r"weights.*layer"):
        Auto.from_pretrained(tmp_path, num_hidden_layers=5)
    with pytest.raises(ValueError, match=r"another tree.*ignore_mismatched_sizes"):
        Auto.from_pretrained(tmp_path, tree=TWIN)
    renewed = Auto.from_pretrained(tmp_path, tree=TWIN, ignore_mismatched_sizes=True)
    assert (renewed.tree.paths, bool(renewed.classifier.head.bias.any())) == (TWIN.paths, False)

    model.base_model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lack 2 weights.*classifier\.head"):
        Auto.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["hierloss"]["format"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format 99"):
        Auto.from_pretrained(tmp_path)


def test_partial_labels_are_not_scored():
    nodes, target = TREE.encode(["Animal > Dog"] * 2), TREE.encode(["Animal > Dog", "Animal"])
    evaluation = hf.EvalPrediction((None, nodes.numpy()), target.numpy())
    assert compute_metrics(TREE)(evaluation)["tree_distance"] == 0.5
    assert compute_metrics(TREE, partial_labels=True)(evaluation)["tree_distance"] == 0
