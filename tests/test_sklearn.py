import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import hierloss
from hierloss.encoders import TextEncoder
from hierloss.io import read_hierarchy
from hierloss.sklearn import HierarchicalClassifier, tree_distance_scorer
from tests.toy import LABELS, WORDS, toy_features, toy_rows


@parametrize_with_checks([HierarchicalClassifier(max_epochs=1)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_paths_and_levels_give_the_model_of_fit():
    train, new = toy_features(400), toy_features(300, 1)
    model = hierloss.fit(train, encoder="linear", max_epochs=3, test_fraction=0, folds=0)
    expected, scores = model.predict(new).prediction, model.evaluate(new)
    assert set(expected) - set(LABELS)

    paths = HierarchicalClassifier(max_epochs=3).fit(train[WORDS], train.label)
    assert list(paths.predict(new[WORDS])) == list(expected)
    levels = clone(paths).fit(train[WORDS], train.label.str.split(" > ", expand=True))
    assert [" > ".join(filter(None, row)) for row in levels.predict(new[WORDS])] == list(expected)
    assert levels.predict(new[WORDS]).shape == (300, 3)
    for estimator, y in ((paths, new.label), (levels, new.label.str.split(" > "))):
        assert list(estimator.classes_) == sorted(LABELS)
        assert tree_distance_scorer(estimator, new[WORDS], y) == pytest.approx(-scores["tree_distance"])
        assert estimator.score(new[WORDS], y) == pytest.approx(scores["accuracy"])
        p = model.probabilities(new)[:, model.tree.encode(estimator.classes_)]
        np.testing.assert_allclose(estimator.predict_proba(new[WORDS]), p, atol=1e-5)
    best = paths.set_params(back_off=False).predict(new[WORDS])
    assert list(best) == list(model.predict(new, top_k=1).top1)


def test_a_label_that_training_never_saw_is_scored_by_its_path():
    train = toy_features(200)
    estimator = HierarchicalClassifier(max_epochs=2).fit(train[WORDS], train.label)
    dog = train[WORDS][estimator.predict(train[WORDS]) == "Animal > Dog"][:2]
    assert tree_distance_scorer(estimator, dog, ["Animal > Cat", "Rock > Flint > Grey"]) == -(2 + 5) / 2


def test_codes_are_answered_with_codes_and_an_inner_label_has_its_own_probability(tmp_path):
    (file := tmp_path / "codes.csv").write_text("code,title\n1,A\n11,B\n111,C\n12,D\n2,E\n21,F\n22,G\n23,H\n")
    train = toy_features(400).replace(dict(zip(LABELS, ["11", "111", "12", "21", "22", "23"], strict=True)))
    estimator = HierarchicalClassifier(taxonomy=read_hierarchy(file), max_epochs=3).fit(
        train[WORDS], train.label
    )
    new = toy_features(300, 1)[WORDS]
    assert list(estimator.predict(new)) == list(estimator.model_.predict(new).code)
    assert estimator.predict_proba(train[WORDS])[train.label == "111"].mean(0).argmax() == 1


def test_texts_in_a_grid_search_alone_or_after_a_vectorizer(tiny_encoder):
    rows = toy_rows(200)
    pipeline = make_pipeline(TfidfVectorizer(), HierarchicalClassifier(max_epochs=1))
    grid = {"hierarchicalclassifier__method": ["root", "cascade"]}
    search = GridSearchCV(pipeline, grid, scoring=tree_distance_scorer, cv=2, error_score="raise")
    search.fit(rows.text, rows.label)
    root, cascade = search.cv_results_["mean_test_score"]
    assert root == pytest.approx(-(rows.label.str.count(">") + 1).mean())
    assert cascade > -0.8

    estimator = clone(HierarchicalClassifier(TextEncoder(tiny_encoder, freeze=True), max_epochs=2))
    estimator = pickle.loads(pickle.dumps(estimator.fit(list(rows.text), rows.label)))
    for texts in (["dog bark bone", None], pd.DataFrame({"a": ["dog", None], "b": ["bark bone", ""]})):
        assert list(estimator.predict(texts)) == ["Animal > Dog", ""]


def test_broader_answers_keep_the_separator_and_mixed_columns_are_refused():
    train = toy_features(400).replace({"label": {" > ": "#"}}, regex=True)
    estimator = HierarchicalClassifier(max_epochs=3, options={"taxonomy_options": {"sep": "#"}})
    answers = set(estimator.fit(train[WORDS], train.label).predict(toy_features(2000, 1)[WORDS]))
    assert answers & {"Animal#Bird", "Plant#Tree"}
    with pytest.raises(ValueError, match="texts and of numbers"):
        estimator.fit(train, train.label)


def test_levels_of_integers_stay_integers_and_the_model_knows_its_columns():
    train = toy_features(300)
    leaf = train.label.map({label: at for at, label in enumerate(LABELS)}).to_numpy()
    estimator = HierarchicalClassifier(max_epochs=2).fit(train[WORDS], y := np.stack([leaf // 3, leaf], 1))
    assert (estimator.predict(train[WORDS]) == y).all(1).mean() == estimator.score(train[WORDS], y) > 0.8
    assert estimator.model_.predict(train[WORDS[::-1]]).equals(estimator.model_.predict(train[WORDS]))
