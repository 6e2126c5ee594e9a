"""A run on a tree of classes gives what it gives on the same tree with other ids."""

import json
import re
import zlib

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import hierloss
from hierloss._core.head import CascadeHead
from hierloss.encoders._spelling import code_points
from hierloss.io import read_hierarchy
from hierloss.sklearn import HierarchicalClassifier, tree_distance_scorer
from tests.toy import office_rows, toy_features, toy_rows

CLASSES = ["022", "011", "023", "013", "021", "012"]
RECIPE = {"encoder": "spelling", "encoder_options": {"spelling": 16}, "method_options": {"lr": 3e-2}}
RECIPE |= {"max_epochs": 4, "label_names": False, "verbose": False}  # the names' rows would come by id
MONTH = pd.concat([office_rows(150, 1), office_rows(20)], ignore_index=True)
MONTH.loc[0, "text"] = ""


def randomize_by_path(head, start, length):
    """The same draw for a node, whatever its id."""
    vectors = head._vectors().clone()
    for node, path in enumerate(head.tree.paths):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(path).encode()))
        vectors[node, start:] = length * F.normalize(
            torch.randn(vectors.shape[1] - start, generator=generator), dim=0
        )
    head.weight.data.copy_(vectors)


@pytest.fixture(scope="module")
def trees(office):
    taxonomy = read_hierarchy(office / "codes.csv")
    return taxonomy, taxonomy.with_classes(CLASSES)


@pytest.fixture(scope="module")
def runs(trees, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("run") for _ in trees]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CascadeHead, "randomize", randomize_by_path)
        for tree, folder in zip(trees, folders, strict=True):
            hierloss.fit(office_rows(800), taxonomy=tree, output_dir=folder, **RECIPE)
    return folders


@pytest.fixture(scope="module")
def models(runs):
    return [hierloss.Classifier.load(folder / "model") for folder in runs]


def assert_alike(first, second):
    pd.testing.assert_frame_equal(first, second, atol=2e-3)


def test_the_model_keeps_the_ids_and_has_the_same_figures(trees, runs, models):
    assert [model.tree for model in models] == list(trees)
    assert models[1].metrics == pytest.approx(models[0].metrics, abs=2e-3)
    columns = trees[0].encode(trees[1].paths)
    plain, ours = (model.probabilities(MONTH) for model in models)
    np.testing.assert_allclose(ours, plain[:, columns], atol=2e-3)
    words = [sorted(re.sub(r"<[^>]*>", " ", (x / "report.html").read_text()).split()) for x in runs]
    assert words[0] == words[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": 0.9, "leaves_only": True},
        {"top_k": 3, "within": ["01", None] * 85},
        {"precision": 0.97},
    ],
)
def test_it_answers_alike(models, options):
    assert_alike(*(model.predict(MONTH, reason=True, **options) for model in models))


def test_the_month_goes_alike(models, tmp_path):
    sheets = (hierloss.review(x, MONTH, tmp_path / "review.xlsx", audit=20, overwrite=True) for x in models)
    assert_alike(*(sheet.sort_values("on lines", ignore_index=True) for sheet in sheets))
    months = [hierloss.summarize_month(model, MONTH, tmp_path / "month.html") for model in models]
    assert_alike(*(pd.DataFrame(month["branches"]) for month in months))
    assert_alike(*(x.calibrate(office_rows(900, 2)).predict(MONTH, precision=0.9) for x in models))


def test_its_onnx_graph_gives_its_ids(models, tmp_path):
    models[1].export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    nodes, _ = session.run(None, {"characters": code_points(list(MONTH.text[1:])).numpy()})
    paths = json.loads(session.get_modelmeta().custom_metadata_map["paths"])
    assert [paths[node] for node in nodes] == list(models[0].predict(MONTH[1:]).prediction)
    assert 0 in nodes


@pytest.mark.parametrize("earlier", [0, 1])
def test_either_starts_the_other(trees, runs, models, earlier, capsys):
    recipe = RECIPE | {"max_epochs": 1, "method_options": {"lr": 0}, "verbose": True}
    model = hierloss.fit(
        office_rows(200, 3), taxonomy=trees[1 - earlier], start_from=runs[earlier] / "model", **recipe
    )
    assert "8 nodes stayed, 0 added, 0 moved, 0 dropped" in capsys.readouterr().out
    assert model.metrics["test_earlier/tree_distance"] < 0.6
    found, expected = (x.predict(MONTH, top_k=1, reason=True) for x in (model, models[earlier]))
    assert (found.top1 == expected.top1).mean() > 0.97
    assert found.reason.eq("archive").equals(expected.reason.eq("archive"))


def test_so_do_the_estimator_and_sets(trees):
    rows, labels = toy_features(200).drop(columns="label"), office_rows(200).label
    fitted = [HierarchicalClassifier(taxonomy=tree, max_epochs=2).fit(rows, labels) for tree in trees]
    assert list(fitted[0].predict(rows)) == list(fitted[1].predict(rows))
    np.testing.assert_allclose(*(x.predict_proba(rows) for x in fitted), atol=2e-3)
    assert tree_distance_scorer(fitted[0], rows, labels) == tree_distance_scorer(fitted[1], rows, labels)

    model = hierloss.fit(office_rows(400), taxonomy=trees[1], graph=True, **RECIPE | {"max_epochs": 12})
    assert list(model.predict(["oak acorn leaf", "hen egg coop"]).code) == ["022", "011"]


def test_a_class_above_others_leaves_the_tree_as_it_is():
    rows = toy_rows(200).replace({"Animal > Dog": "Animal"})
    tree = hierloss.Hierarchy.from_classes(list(rows.label.unique()))
    model = hierloss.fit(rows, taxonomy=tree, **RECIPE | {"max_epochs": 1})
    assert model.tree == tree
