import copy
import json
import pickle
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from hierloss import Hierarchy
from hierloss.encoders import TextEncoder
from hierloss.hf import AutoModelForHierarchicalClassification as Auto
from hierloss.hf import compute_metrics
from tests.toy import ARCHITECTURES, LABELS, save_architecture, toy_rows

CLASSES = list(LABELS)
TREE = Hierarchy.from_classes(CLASSES)
TWIN = Hierarchy.from_paths(["a > b > c", "a > b > d", "a > e", "f > g", "f > h > i", "f > h > j"])


@pytest.fixture(scope="module")
def tokenizer(tiny_encoder):
    return hf.AutoTokenizer.from_pretrained(tiny_encoder)


@pytest.fixture
def batch(tokenizer):
    table = toy_rows(5)
    inputs = tokenizer(list(table.text), padding=True, return_tensors="pt", return_token_type_ids=False)
    return {**inputs, "labels": TREE.encode(table.label)}


def trained(model, tokenizer, folder, *, soft=False, **arguments):
    targets = (0.7 * torch.eye(6) + 0.05).tolist() if soft else range(6)
    train, val = (
        [
            {**tokenizer(text), "labels": targets[CLASSES.index(label)]}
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
    (logits, nodes), target, figures = trainer.predict(trainer.eval_dataset)
    assert figures["test_top1_accuracy"] == pytest.approx((logits.argmax(1) == target).mean())
    distance = TREE.distance(torch.tensor(nodes), torch.tensor(target)).mean()
    assert figures["test_tree_distance"] == pytest.approx(distance)
    assert distance <= before < 0.8
    assert (model.classifier.decoder.thresholds != 0.25).any()

    trainer.save_model(tmp_path / "saved")
    opened = Auto.from_pretrained(tmp_path / "saved")
    assert opened.tree.paths == TREE.paths
    assert_close(opened.state_dict(), model.state_dict())
    assert_close(dict(opened(**batch)), dict(model(**batch)))
    for source in (opened, str(tmp_path / "saved")):
        pipeline = hf.pipeline("text-classification", source, tokenizer=tokenizer)
        assert pipeline("dog bark")[0]["label"] == "Animal > Dog"


def test_the_auto_classes_give_the_saved_head_or_refuse(tiny_encoder, tokenizer, batch, tmp_path, caplog):
    model = Auto.from_pretrained(tiny_encoder, tree=TREE)
    torch.nn.init.normal_(model.classifier.head.weight)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert type(model.config) is hf.BertConfig

    config = hf.AutoConfig.from_pretrained(tmp_path, hidden_dropout_prob=0.3)
    assert list(config.id2label.values()) == CLASSES
    for options in ({"config": config}, {"hidden_dropout_prob": 0.3, "num_labels": 6}):
        opened = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
        assert_close(dict(opened(**batch)), dict(model(**batch)))
        assert opened.config.hidden_dropout_prob == 0.3
    scores = hf.pipeline(model=str(tmp_path), task="text-classification")("dog bark", top_k=None)
    expected = model(**tokenizer("dog bark", return_tensors="pt")).logits.softmax(1)[0].tolist()
    assert {x["label"]: x["score"] for x in scores} == pytest.approx(
        dict(zip(CLASSES, expected, strict=True))
    )
    assert "not supported" not in caplog.text
    with pytest.raises(ValueError, match="has 6 labels, not 4"):
        hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=4)
    with pytest.raises(ValueError, match="Unrecognized configuration"):
        hf.AutoModelForTokenClassification.from_pretrained(tmp_path)
    assert_close(TextEncoder(tmp_path).model.state_dict(), model.base_model.state_dict())

    without_import = f"import transformers; transformers.AutoConfig.from_pretrained({str(tmp_path)!r})"
    refusal = subprocess.run(
        [sys.executable, "-c", without_import], capture_output=True, text=True, check=False
    )
    assert "has model type `hierloss`" in refusal.stderr


@pytest.mark.parametrize("soft", [False, True])
def test_a_new_head_starts_from_the_class_means(tiny_encoder, tokenizer, tmp_path, soft):
    def model_after_no_learning(model):
        return trained(model, tokenizer, tmp_path, soft=soft, learning_rate=0, max_steps=1).model

    model = model_after_no_learning(Auto.from_pretrained(tiny_encoder, tree=TREE))
    table = toy_rows(160, 0)
    rows = {
        **tokenizer(list(table.text), padding=True, return_tensors="pt"),
        "labels": TREE.encode(table.label),
    }
    expected = Auto.from_pretrained(tiny_encoder, tree=TREE)
    with torch.no_grad():
        expected.classifier.initialize(*next(expected.labelled_features([rows])))
        scale = model.classifier.head.weight.norm() / expected.classifier.head.weight.norm()
        expected.classifier.head.weight.mul_(scale)
    assert 1 <= round(float(scale), 3) <= 2
    assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-4)

    torch.nn.init.ones_(model.classifier.head.weight)
    assert (model_after_no_learning(model).classifier.head.weight == 1).all()


def test_a_stream_trains_without_that_start(tiny_encoder, batch, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({name: values[row] for name, values in batch.items()} for row in range(5))

    model = Auto.from_pretrained(tiny_encoder, tree=TREE)
    arguments = hf.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no")
    hf.Trainer(model, arguments, train_dataset=Stream()).train()
    assert (bool(model.classifier.head.center.any()), model.has_new_head()) == (False, False)


def test_settings_that_would_spoil_the_model_are_refused(tiny_encoder, tokenizer, tmp_path):
    model = Auto.from_pretrained(tiny_encoder, tree=TREE)
    with pytest.raises(ValueError, match=r"from_pretrained label_smoothing=0\.1"):
        trained(model, tokenizer, tmp_path, label_smoothing_factor=0.1)
    with pytest.raises(ValueError, match="greater_is_better=False"):
        trained(model, tokenizer, tmp_path, metric_for_best_model="tree_distance")
    with pytest.raises(RuntimeError, match='task_type="SEQ_CLS"'):
        trained(peft.get_peft_model(model, peft.LoraConfig()), tokenizer, tmp_path)
    flat = hf.AutoModelForSequenceClassification.from_pretrained(tiny_encoder, num_labels=6)
    assert trained(flat, tokenizer, tmp_path, label_smoothing_factor=0.1, max_steps=1).state.global_step == 1


def test_names_in_another_order_than_the_trees_are_refused(tiny_encoder, tmp_path):
    names = ["Owl", "Hen", "Dog", "a name of their own"]
    for given in ({"id2label": dict(enumerate(names))}, {"label2id": {"Owl": 0}}):
        with pytest.raises(ValueError, match="class 0 is 'Owl', but the tree has that as 1"):
            Auto.from_pretrained(tiny_encoder, tree=TREE, **given)
    model = Auto.from_pretrained(tiny_encoder, tree=TREE, id2label={0: "Hen", 1: names[-1]})
    rows = datasets.Dataset.from_dict({"input_ids": [[2]], "label": [0]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=names))
    with pytest.raises(ValueError, match="ClassLabel says that class 0 is 'Owl'"):
        hf.Trainer(model, hf.TrainingArguments(tmp_path, use_cpu=True), train_dataset=rows).train()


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
    with pytest.raises(OSError, match=r"hierloss\.hf:"):
        hf.pipeline("text-classification", str(tmp_path / "adapter"), tokenizer=tokenizer)
    with pytest.raises(ValueError, match="adapters alone"):
        Auto.from_pretrained(tmp_path / "adapter", tree=TREE)
    base = peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path
    opened = peft.PeftModel.from_pretrained(Auto.from_pretrained(base, tree=TREE), tmp_path / "adapter")
    assert_close(dict(opened(**batch)), expected)
    assert opened.classifier.decoder.thresholds.equal(model.classifier.decoder.thresholds)
    with pytest.raises(RuntimeError, match="another tree"):
        peft.PeftModel.from_pretrained(Auto.from_pretrained(tiny_encoder, tree=TWIN), tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(dict(Auto.from_pretrained(tmp_path / "merged")(**batch)), expected, atol=1e-3, rtol=1e-3)


def test_adapters_on_a_saved_model_open_with_their_own_head(tiny_encoder, tokenizer, batch, tmp_path):
    Auto.from_pretrained(tiny_encoder, tree=TREE).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(Auto.from_pretrained(tmp_path / "base"), peft.LoraConfig(task_type="SEQ_CLS"))
    trained(model, tokenizer, tmp_path).save_model(tmp_path / "adapter")
    opened = hf.pipeline("text-classification", str(tmp_path / "adapter"), tokenizer=tokenizer).model
    assert_close(dict(opened(**batch)), dict(model.eval()(**batch)))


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
        hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved"),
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
    evaluation = hf.EvalPrediction((torch.zeros(2, 6).numpy(), nodes.numpy()), target.numpy())
    assert compute_metrics(TREE)(evaluation)["tree_distance"] == 0.5
    assert compute_metrics(TREE, partial_labels=True)(evaluation)["tree_distance"] == 0
