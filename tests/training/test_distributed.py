"""Two CPU processes, started as users start them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hierloss import Classifier
from hierloss.training import HierarchicalModule, TextDataModule

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]

OWN_TRAINER = """
import sys

import lightning as L
import torch

from hierloss.encoders import TextEncoder
from hierloss.training import TextDataModule, build_module

if __name__ == "__main__":
    rows, encoder, strategy, kind = sys.argv[1:]
    data, options = TextDataModule(rows, batch_size=32), {"shortlist": 4 if strategy == "ddp" else 0}
    module = build_module(data, TextEncoder(encoder, freeze=kind == "frozen"), method_options=options)
    L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, logger=False).fit(module, data)
    torch.save(module.method.state_dict(), f"{module.global_rank}.pt")
    module.save_model("model", data)
"""

TRANSFORMERS_TRAINER = """
import sys

import pandas as pd
import torch
import transformers as hf

from hierloss import Hierarchy
from hierloss.hf import AutoModelForHierarchicalClassification

table, tokenizer = pd.read_csv(sys.argv[1]), hf.AutoTokenizer.from_pretrained(sys.argv[2])
labels, classes = pd.factorize(table.label)
rows = [{**tokenizer(text), "labels": label} for text, label in zip(table.text, labels)]
arguments = hf.TrainingArguments("run", max_steps=3, use_cpu=True, ddp_backend="gloo")
tree = Hierarchy.from_classes(list(classes))
model = AutoModelForHierarchicalClassification.from_pretrained(sys.argv[2], tree=tree)
trainer = hf.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
trainer.train()
assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
torch.save(model.state_dict(), f"{arguments.process_index}.pt")
"""


def test_the_transformers_trainer_starts_and_trains_one_head_on_two_ranks(
    toy, tiny_encoder, tmp_path, loopback
):
    (tmp_path / "own.py").write_text(TRANSFORMERS_TRAINER)
    command = [sys.executable, *TORCHRUN, "own.py", toy / "train.csv", tiny_encoder]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["classifier.head.center"].any()
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(("strategy", "kind"), [("ddp", "fine-tuned"), ("ddp_spawn", "frozen")])
def test_the_recipe_trains_under_a_trainer_of_the_users_own(
    toy, tiny_encoder, tmp_path, loopback, strategy, kind
):
    (tmp_path / "own.py").write_text(OWN_TRAINER)
    command = [sys.executable, "own.py", toy / "train.csv", tiny_encoder, strategy, kind]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert Classifier.load(tmp_path / "model").evaluate(toy / "test.csv")["tree_distance"] < 0.9
    if strategy == "ddp":  # whose processes each drew their own shortlists
        torch.testing.assert_close(
            *(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), atol=0, rtol=0
        )


@pytest.mark.parametrize(
    ("launcher", "extra"),
    [
        (["train.py"], ["encoder.freeze=true", "data.batch_size=200"]),  # one process has no validation rows
        ([*TORCHRUN, "-m", "hierloss", "train"], []),
    ],
)
def test_two_processes_agree_with_one_on_the_same_model(cli, overrides, toy, tmp_path, launcher, extra):
    settings = [*overrides, *extra, "trainer.devices=2", "trainer.max_epochs=1", f"output_dir={tmp_path}"]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, *launcher, *settings], cwd=root, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Epoch 1/1") == done.stdout.count("Report:") == 1
    assert [file.parent.name for file in tmp_path.rglob("model.json")] == ["model"]

    together = HierarchicalModule.load_from_checkpoint(tmp_path / "checkpoints/last.ckpt")
    best = torch.load(tmp_path / "checkpoints/last.ckpt")["callbacks"]["BestEpoch"]
    together.load_state_dict(best["weights"], strict=False)  # which may be the frozen model's
    thresholds = together.method.decoder.thresholds.clone()
    data = TextDataModule(*(toy / f"{split}.csv" for split in ("train", "val", "test")))
    alone = together.classifier(data)
    for model in (alone, Classifier.load(tmp_path / "model")):
        torch.testing.assert_close(model.method.decoder.thresholds, thresholds, atol=1e-4, rtol=0)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    texts, target, *_ = data.corpus.splits["tuning"]
    assert alone.evaluate((texts, data.tree.decode(target)))["tree_distance"] == pytest.approx(
        metrics["val/tree_distance"]
    )
    scores = json.loads(cli("evaluate", tmp_path / "model", toy / "test.csv", "--json"))
    assert scores["tree_distance"] == pytest.approx(metrics["test/tree_distance"])
