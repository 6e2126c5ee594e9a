"""Other libraries' classifiers that read the texts themselves. Each gives a logit for each label."""

import logging
import re
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC
from torch import Tensor

from benchmarks.quality.rivals import Predictor, Rival, Rows
from hierloss import Hierarchy


def _tfidf_svm(tree: Hierarchy, train: Rows, val: Rows, c: float, seed: int) -> Predictor:
    vectorizer = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    counts, labels = vectorizer.fit_transform(train.texts), train.target.unique()
    svms = (_one_vs_rest(counts, (train.target == label).numpy(), c) for label in labels)
    # Kept sparse: LinearSVC's own dense weights for all labels would take gigabytes.
    weights, biases = zip(*((sparse.csr_array(svm.coef_), svm.intercept_[0]) for svm in svms), strict=True)
    weight = sparse.vstack(weights).T.tocsr()
    return lambda rows: of_all_labels(
        tree, labels, (vectorizer.transform(rows.texts) @ weight).toarray() + biases
    )


def _one_vs_rest(counts: sparse.csr_matrix, positive: np.ndarray, c: float) -> LinearSVC:
    """The SVM of all rows, fitted on a growing few: a row outside the margin has no say in the solution."""
    tolerance = 0.1  # LIBLINEAR's own default
    svm = LinearSVC(C=c, dual=True, tol=tolerance, random_state=0)
    likeness = counts @ np.asarray(counts[positive].sum(0))[0]
    used = positive.copy()
    used[np.argsort(np.where(positive, np.inf, -likeness))[:500]] = True
    used[:: max(1, len(used) // 500)] = True
    while True:
        svm.fit(counts[used], positive[used])
        within_margin = ~used & (counts @ svm.coef_[0] + svm.intercept_[0] > tolerance - 1)
        if not within_margin.any():
            return svm
        used |= within_margin


def _fasttext(tree: Hierarchy, train: Rows, val: Rows, epochs: int, seed: int) -> Predictor:
    import fasttext

    def spaced(text: str) -> str:
        return " ".join(re.findall(r"\w+|[^\w\s]", text.lower()))

    order = np.random.default_rng(seed).permutation(len(train.texts))  # fastText does not shuffle
    lines = (f"__label__{int(train.target[row])} {spaced(train.texts[row])}\n" for row in order)
    options = {"minn": 3, "maxn": 5, "wordNgrams": 2, "bucket": 500_000, "lr": 1.0, "epoch": epochs}
    with TemporaryDirectory() as folder:
        (file := Path(folder, "rows.txt")).write_text("".join(lines), encoding="utf-8")
        model = fasttext.train_supervised(str(file), **options, seed=seed, thread=1, verbose=0)
    labels = torch.tensor([int(label.removeprefix("__label__")) for label in model.labels])
    weight = model.get_output_matrix().T
    return lambda rows: of_all_labels(
        tree, labels, np.stack([model.get_sentence_vector(spaced(text)) for text in rows.texts]) @ weight
    )


def _torch_text_classifiers(tree: Hierarchy, train: Rows, val: Rows, lr: float, seed: int) -> Predictor:
    import torchTextClassifiers as ttc

    logging.disable(logging.INFO)
    torch.manual_seed(seed)
    trainer = {"enable_progress_bar": False, "enable_model_summary": False}
    recipe = ttc.TrainingConfig(30, 128, lr, raw_labels=False, num_workers=0, trainer_params=trainer)
    (x, y), (x_val, y_val) = (
        (np.array(rows.texts), torch.searchsorted(tree.labels, rows.target).numpy()) for rows in (train, val)
    )
    with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(None):
        tokenizer = ttc.tokenizers.NGramTokenizer(1, 3, 5, 50_000, 2, training_text=train.texts)
        model = ttc.torchTextClassifiers(tokenizer, ttc.ModelConfig(100, len(tree.labels)))
        model.train(x, y, recipe, x_val, y_val)

    @torch.no_grad()
    def logits(texts: list[str]) -> Tensor:
        tokens = tokenizer.tokenize(texts)
        return model.pytorch_model(tokens.input_ids, tokens.attention_mask, torch.empty(len(texts), 0))

    return lambda rows: torch.cat(
        [logits(rows.texts[at : at + 256]) for at in range(0, len(rows.texts), 256)]
    )


def of_all_labels(tree: Hierarchy, labels: Tensor, scores: np.ndarray) -> Tensor:
    """The scores of some labels as those of all. A label without training rows gets the lowest."""
    logits = torch.full((len(scores), len(tree.labels)), float(scores.min()))
    return logits.index_copy_(1, torch.searchsorted(tree.labels, labels), torch.from_numpy(scores).float())


TEXT_RIVALS: dict[str, Rival] = {
    "tfidf_svm": Rival(_tfidf_svm, (1.0, 0.3, 3.0), needs_text=True),
    "fasttext": Rival(_fasttext, (50, 25, 100), needs_text=True),
    "torchtextclassifiers": Rival(_torch_text_classifiers, (1e-2, 3e-3, 3e-2), needs_text=True),
}
