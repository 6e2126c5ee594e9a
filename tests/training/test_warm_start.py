import pytest
import torch

from hierloss import Classifier, Hierarchy
from hierloss._cli.config import compose_settings
from hierloss._core.nodes import nodes_from_parents
from hierloss.methods import Cascade, OvaCascade, Softmax
from hierloss.training._fit import read_corpus
from hierloss.training._warm_start import WarmStart, match_nodes
from tests.toy import toy_features, toy_rows

OLD = ["A > Other", "A > x", "A > y", "B > Other", "B > z"]
NEW = ["A > Other", "A > new", "A > x", "B > Other", "B > y"]


@pytest.mark.parametrize("cls", [Cascade, OvaCascade, Softmax])
@pytest.mark.parametrize("internal_labels", [False, True])
def test_nodes_that_stay_or_move_score_as_before(cls, internal_labels):
    old, new = (cls(4, Hierarchy.from_paths(paths, internal_labels=internal_labels)) for paths in (OLD, NEW))
    for method in (old, new):
        method.initialize(torch.randn(20, 4) + 1, method.tree.labels.repeat(5)[:20])
        torch.nn.init.normal_(method.head.bias)
    x = torch.randn(3, 4)

    def logits(method, labels):
        return method.label_logits(x)[:, torch.searchsorted(method.tree.labels, method.tree.encode(labels))]

    fresh, start = logits(new, ["new"]), WarmStart(old, new)
    start.copy_weights()
    kept = ["A > Other", "B > Other", "x", "y", *(["A", ()] if internal_labels else [])]
    torch.testing.assert_close(logits(new, kept), logits(old, kept))
    torch.testing.assert_close(logits(new, ["new"]), fresh)
    assert start.describe().splitlines() == [
        "Since the earlier model: 5 nodes stayed, 1 added, 1 moved, 1 dropped.",
        *["  added: A > new", "  moved: B > y", "  dropped: B > z"],
    ]


def test_codes_outlast_titles():
    old = Hierarchy(nodes_from_parents({"1": None, "2": None}, titles={"1": "Farms", "2": "Mines"}))
    new = Hierarchy(nodes_from_parents({"0": None, "1": None}, titles={"0": "Mines", "1": "Farming"}))
    assert match_nodes(old, new) == [0, -1, 1]


def test_a_run_from_an_earlier_model(cli, overrides, run, tmp_path):
    revised = toy_rows(300).replace({"Animal > Dog": "Animal > Mammal > Dog"})
    revised.to_csv(tmp_path / "rows.csv", index=False)
    files = [f"data.{split}={tmp_path / 'rows.csv'}" for split in ("train", "val", "test")]
    command = ["train", *overrides, *files, f"start_from={run / 'model'}", f"output_dir={tmp_path}"]
    assert "method=" in cli(*command, "method=softmax", fails=True)
    assert "1 added, 1 moved, 0 dropped" in cli(
        *command, "method.lr=0", "encoder.lr=0", "trainer.max_epochs=1"
    )
    before, after = (
        Classifier.load(folder / "model").predict(revised.text, top_k=1) for folder in (run, tmp_path)
    )
    assert list(after.top1.str.replace("Mammal > ", "")) == list(before.top1)


def test_rows_that_the_earlier_model_trained_on_are_never_split_off(cli, tmp_path):
    rows = toy_features(301).assign(row=range(301))
    rows[:300].to_csv(tmp_path / "old.csv", index=False)
    rows[::-1].to_csv(tmp_path / "new.csv", index=False)
    old = ["data=features", f"data.train={tmp_path / 'old.csv'}", "trainer.max_epochs=1"]
    cli("train", *old, f"output_dir={tmp_path}")
    new = [*old, f"data.train={tmp_path / 'new.csv'}", f"start_from={tmp_path / 'model'}"]
    before, after = (read_corpus(compose_settings(overrides)) for overrides in (old, new))
    assert after.rows == {"train": 241, "validation": 30, "test": 30}
    assert set(before.splits["train"].inputs[:, -1]) < set(after.splits["train"].inputs[:, -1])
