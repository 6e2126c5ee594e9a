"""hierloss as a scikit-learn estimator."""

import warnings
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)
from torch import Tensor, nn

from hierloss._core.hierarchy import Hierarchy
from hierloss._data.rows import given_labels
from hierloss._data.targets import encode_labels, tree_from_labels
from hierloss._settings import SPLIT_OFF
from hierloss._tables.table import cell_text
from hierloss.training._fit import fit

__all__ = ["HierarchicalClassifier", "tree_distance_scorer"]


class HierarchicalClassifier(ClassifierMixin, BaseEstimator):
    """`hierloss.fit` behind scikit-learn's calls.

    `X` is a matrix of features, dense or sparse, or texts. `y` is a label for each row (a path such as
    `"A > B"`, or with a taxonomy a code or a name), or a column for each level as in HiClass. Answers come
    in the same form, and may stop above the leaves: a path is then shorter or empty, and a row of levels
    ends in empty strings.

    Args:
        encoder: As for `hierloss.fit`; by default `"text"` for texts and `"linear"` for features.
        method: The key of a method, or a class of your own.
        taxonomy: A taxonomy file or a tree; by default the tree of `y`.
        back_off: Whether an answer may be broader than `classes_`. If not, it is the likeliest of them,
            as it always is where the labels are numbers or a flat list.
        max_epochs: By default the recipe's.
        lr: The method's learning rate; by default the recipe's, and so are the next two.
        weight_decay: The method's weight decay.
        batch_size: Rows in a step.
        val_fraction: The share of the rows that tunes and calibrates the model instead of training it.
        options: Any other keywords of `hierloss.fit`.
        random_state: Gives the seed and the split seed.

    Attributes:
        model_: The `hierloss.Classifier`.
        classes_: The labels in `y`, sorted; for columns of levels, their paths.
    """

    def __init__(
        self,
        encoder: str | nn.Module | None = None,
        method: Any = "cascade",
        *,
        taxonomy: str | PathLike[str] | Hierarchy | None = None,
        back_off: bool = True,
        max_epochs: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        val_fraction: float = SPLIT_OFF,
        options: dict[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.encoder, self.method, self.taxonomy, self.back_off = encoder, method, taxonomy, back_off
        self.max_epochs, self.batch_size = max_epochs, batch_size
        self.lr, self.weight_decay = lr, weight_decay
        self.val_fraction, self.options, self.random_state = val_fraction, options, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the rows, less `val_fraction` of them."""
        self._reads_text = _is_text(X)
        X, y = self._checked(X, reset=True), _checked_labels(y)
        check_consistent_length(X, y)
        if len(np.unique(y.astype(str), axis=0)) < 2:
            raise ValueError("y has only one class; a model needs two or more")
        seed = self.random_state
        seed = int(seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31))
        options = {
            "test_fraction": 0,
            "folds": 0,
            "split_seed": seed,
            "verbose": False,
            **(self.options or {}),
        }
        if options.get("label_sep") or options.get("graph"):
            raise ValueError("this estimator gives one label a row; for sets of labels, use hierloss.fit")
        rates = {key: value for key in ("lr", "weight_decay") if (value := getattr(self, key)) is not None}
        options["method_options"] = {**(options.get("method_options") or {}), **rates}
        passed = ["encoder", "method", "taxonomy", "max_epochs", "batch_size"]
        if not options["folds"]:  # or those validate
            passed.append("val_fraction")
        if isinstance(X, np.ndarray) and hasattr(self, "feature_names_in_"):
            options["columns"] = list(self.feature_names_in_)  # so that `model_` goes by name too
            X = pd.DataFrame(X, columns=self.feature_names_in_)
        self.model_ = fit((X, y), seed=seed, **{key: getattr(self, key) for key in passed} | options)
        if len(self.model_.trained_on) < 0.1 * len(y):
            warnings.warn(
                "X has few distinct rows, and those kept for validation are never trained on", stacklevel=2
            )

        tree, sep = self.model_.tree, self.model_.columns.sep
        nodes = encode_labels(given_labels(y, "y", sep), tree)
        self.classes_, first = np.unique(tree.decode(nodes) if y.ndim == 2 else y, return_index=True)
        self._class_nodes, self._class_labels = nodes[first].numpy(), y[first]
        self._answers = _as_written(tree, nodes[first], y[first], sep)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """An answer for each row, in the form of `y`."""
        check_is_fitted(self)
        tree = self.model_.tree
        if not (self.back_off and isinstance(self._class_labels.flat[0], str) and tree.height > 1):
            return self._class_labels[self.predict_proba(X).argmax(1)]
        paths = self.model_.predict(self._checked(X)).prediction
        return self._answers[tree.encode([path or () for path in paths]).numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`: the probability of exactly each of `classes_`, given that it is one of them."""
        check_is_fitted(self)
        within = self.model_.probabilities(self._checked(X)).astype(float)
        exactly = within.copy()
        below_root = self.model_.tree.levels.numpy() > 0
        np.subtract.at(exactly.T, self.model_.tree.parents.numpy()[below_root], within.T[below_root])
        p = np.nan_to_num(exactly[:, self._class_nodes]).clip(1e-30)  # an empty text leaves all as likely
        return p / p.sum(1, keepdims=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the answers that are exactly right. `tree_distance_scorer` weighs the mistakes."""
        return float(np.average(_distances(self, y, self.predict(X)) == 0, weights=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        if not self._reads_text:
            own = isinstance(self.encoder, nn.Module)
            return validate_data(self, X, reset=reset, accept_sparse="csr", dtype=np.float32, allow_nd=own)
        if isinstance(X, str):
            raise ValueError(f"expected a list of texts, got the one text {X!r:.80}")
        if (cells := np.asarray(X, dtype=object)).ndim == 2:
            validate_data(self, X, reset=reset, skip_check_array=True)
        texts = pd.DataFrame(cells).fillna("").astype(str)
        return [". ".join(filter(None, row)) for row in texts.itertuples(index=False)]


def tree_distance_scorer(estimator: Any, X: Any, y: Any) -> float:
    """Minus the mean tree distance, for `scoring=`. It takes a `HierarchicalClassifier` or a pipeline."""
    last = estimator
    while isinstance(last, Pipeline) or hasattr(last, "best_estimator_"):
        last = last[-1] if isinstance(last, Pipeline) else last.best_estimator_
    return -float(_distances(last, y, estimator.predict(X)).mean())


def _distances(estimator: HierarchicalClassifier, y: Any, answers: np.ndarray) -> np.ndarray:
    """Without a taxonomy, `y` may hold labels that the training rows did not, so the tree is of both."""
    check_consistent_length(y := _checked_labels(y), answers)
    answered = (answers[:, 0] if answers.ndim == 2 else answers).astype(str) != ""
    sep, tree = estimator.model_.columns.sep, estimator.model_.tree
    labels = [given_labels(rows, "y", sep) for rows in (y, answers[answered]) if len(rows)]
    tree = tree_from_labels(labels) if estimator.taxonomy is None else tree
    truth, *found = (encode_labels(rows, tree) for rows in labels)
    nodes = torch.full_like(truth, tree.root).masked_scatter(
        torch.from_numpy(answered), found[0] if found else truth
    )
    return tree.distance(nodes, truth).double().numpy()


def _as_written(tree: Hierarchy, class_nodes: Tensor, classes: np.ndarray, sep: str | None) -> np.ndarray:
    """Each node in the form of `y`: by its code if `y` has codes, and as `y` spells it if it is there."""
    by_code = tree.codes and set(classes.astype(str).flat) <= {"", *tree.codes}
    names = list(tree.codes if tree.codes and by_code else tree.names)
    names[tree.root] = ""
    if classes.ndim == 2:
        steps = np.array(names, dtype=object)[tree.ancestors[:, 1:].numpy()]
        steps[np.arange(tree.height) >= tree.levels.numpy()[:, None]] = ""
        return np.pad(steps, [(0, 0), (0, max(classes.shape[1] - tree.height, 0))], constant_values="")
    paths = [sep.join(path) for path in tree.paths] if sep else tree.decode(list(range(len(tree))))
    written = np.array(names if by_code else paths, dtype=object)
    written[class_nodes.numpy()] = classes
    return written


def _is_text(X: Any) -> bool:
    """By the first rows. Texts beside numbers are refused, since either reading would spoil the other."""
    if sparse.issparse(X) or (isinstance(X, np.ndarray) and X.dtype.kind not in "OUS"):
        return False
    cells = np.asarray(X[:100] if isinstance(X, list | np.ndarray | pd.DataFrame) else X, dtype=object)
    columns: Any = cells.reshape(len(cells), -1).T if cells.size and cells.ndim else []
    has_texts = [
        any(isinstance(cell, str) for cell in column) for column in columns if pd.notna(column).any()
    ]
    if any(has_texts) and not all(has_texts):
        raise ValueError("X has columns of texts and of numbers; give one kind, or use a ColumnTransformer")
    return any(has_texts)


def _checked_labels(y: Any) -> np.ndarray:
    """One label a row, or `[rows, levels]` with empty strings after a path's end."""
    if y is None:
        raise ValueError("HierarchicalClassifier requires y to be passed, but the target y is None")
    if isinstance(y, list | pd.Series) and len(y) and isinstance(next(iter(y)), list | tuple):
        y = pd.DataFrame(list(y))  # paths may differ in length
    if np.asarray(y).ndim == 2 and np.asarray(y).shape[1] > 1:
        if np.asarray(y).dtype.kind in "iu":
            return np.asarray(y)
        cells = pd.DataFrame(y).astype(object)
        return cells.where(cells.notna(), None).map(cell_text).to_numpy(object)
    check_classification_targets(y := column_or_1d(y, warn=True))
    return y
