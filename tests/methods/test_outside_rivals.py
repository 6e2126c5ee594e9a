"""The benchmark's shortcuts give the answers of the libraries that they stand for."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.svm import LinearSVC

from hierloss import Hierarchy

hiclass = pytest.importorskip("hiclass")
pytest.importorskip("hierarchicalsoftmax")

from benchmarks.quality import rivals, text_rivals  # noqa: E402

TREE = Hierarchy.from_paths(["a", "b > c", "b > d > e", "b > d > f", "g > h > i"], internal_labels=True)


def rows(tree, noise, copies):
    target = tree.labels.repeat(copies)
    features = 6 * torch.eye(len(tree))[target] + noise * torch.randn(len(target), len(tree))
    return rivals.Rows(features, [f"about topic{node}" for node in target.tolist()], target)


@pytest.mark.parametrize("tree", [TREE, Hierarchy.from_paths(["a", "b", "c"])], ids=["uneven", "flat"])
@pytest.mark.parametrize("name", rivals.RIVALS)
def test_every_label_is_learnt(name, tree):
    rival, test = rivals.RIVALS[name], rows(tree, 0.1, 2)
    predict = rival.fit(tree, rows(tree, 0.1, 100), rows(tree, 0.1, 5), rival.grid[0], 0)
    assert torch.equal(predict(test), test.target)


@pytest.mark.parametrize(("name", "library"), [("tfidf_svm", "sklearn"), ("fasttext", "fasttext")])
def test_every_label_is_learnt_from_its_texts(name, library):
    pytest.importorskip(library)
    rival, test = text_rivals.TEXT_RIVALS[name], rows(TREE, 0.1, 2)
    predict = rival.fit(TREE, rows(TREE, 0.1, 100), test, rival.grid[0], 0)
    assert torch.equal(TREE.labels[predict(test).argmax(1)], test.target)


def test_hiclass_answers_as_it_does_unchanged(monkeypatch):
    train, test = rows(TREE, 4, 20), rows(TREE, 4, 20)
    quick = rivals.RIVALS["hiclass"].fit(TREE, train, train, 1.0, 0)
    monkeypatch.setattr(rivals, "_QuickHiClass", hiclass.LocalClassifierPerParentNode)
    assert torch.equal(quick(test), rivals.RIVALS["hiclass"].fit(TREE, train, train, 1.0, 0)(test))


def test_the_svm_of_a_few_rows_is_that_of_all():
    counts = sparse.random(5000, 300, density=0.02, format="csr", random_state=0)
    positive = (counts[:, :3].sum(1).A1 > 0.5) ^ (np.arange(5000) % 200 == 0)
    exact = LinearSVC(C=1.0).fit(counts, positive).decision_function(counts)
    found = text_rivals._one_vs_rest(counts, positive, 1.0).decision_function(counts)
    assert np.abs(found - exact).mean() < 0.03
