import pytest
import torch

from hierloss import Classifier, Hierarchy, fit
from hierloss._core.nodes import nodes_from_parents
from hierloss._data.concordance import Revision, match_nodes
from hierloss.methods import Cascade, OvaCascade, Softmax
from hierloss.training._start import copy_weights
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

    fresh = logits(new, ["new"])
    copy_weights(old, new, Revision(old.tree, new.tree).sources)
    kept = ["A > Other", "B > Other", "x", "y", *(["A", ()] if internal_labels else [])]
    torch.testing.assert_close(logits(new, kept), logits(old, kept))
    torch.testing.assert_close(logits(new, ["new"]), fresh)
    assert Revision(old.tree, new.tree).describe().splitlines() == [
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
        Classifier.load(folder / "model").predict(revised.text + " new", top_k=1)
        for folder in (run, tmp_path)
    )
    assert (after.top1.str.replace("Mammal > ", "") == before.top1).mean() > 0.99  # the trust is fitted anew


def test_rows_that_any_earlier_model_trained_on_are_never_split_off(tmp_path, capsys):
    rows, start_from, trained_on = toy_features(300).assign(row=range(300)), None, []
    for split_seed in range(3):
        options = {"split_seed": split_seed, "val_fraction": 0.4, "start_from": start_from}
        model = fit(rows, encoder="linear", max_epochs=1, **options)
        model.save(start_from := tmp_path / str(split_seed))
        trained_on.append(set(model.trained_on.tolist()))
        out = capsys.readouterr().out
        assert f"Rows: {len(trained_on[-1])} train" in out
        assert ("was trained on them" in out) == (split_seed > 0)
    assert trained_on[0] < trained_on[1] < trained_on[2]
