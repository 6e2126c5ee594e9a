"""Libraries for very many labels, on the TF-IDF of words and their pairs, with their defaults."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import MultiLabelBinarizer

Ranker = Callable[[list[str]], list[list[str]]]  # from texts to each one's five likeliest labels


def fit(library: str, texts: list[str], labels: list[list[str]]) -> Ranker:
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2, dtype=np.float32)
    binarizer = MultiLabelBinarizer(sparse_output=True)
    rank = RIVALS[library](vectorizer.fit_transform(texts), binarizer.fit_transform(labels))
    return lambda new: [list(binarizer.classes_[list(top)]) for top in rank(vectorizer.transform(new))]


def _omikuji(rows: sparse.csr_matrix, labels: sparse.csr_matrix) -> Callable[..., list[list[int]]]:
    import omikuji

    rows, labels = (x[rows.getnnz(1) > 0] for x in (rows, labels))  # it cannot read a row without features
    with TemporaryDirectory() as folder, (file := Path(folder, "rows.txt")).open("wb") as out:
        out.write(b"%d %d %d\n" % (*rows.shape, labels.shape[1]))
        dump_svmlight_file(rows, labels, out, multilabel=True)
        out.flush()
        model = omikuji.Model.train_on_data(str(file), n_threads=1)
    model.init_prediction_thread_pool(1)
    return lambda new: [
        [
            label
            for label, _ in model.predict(
                list(zip(x.indices.tolist(), x.data.tolist(), strict=True)), top_k=5
            )
        ]
        for x in new
    ]


def _napkinxc(rows: sparse.csr_matrix, labels: sparse.csr_matrix) -> Callable[..., list[list[int]]]:
    from napkinxc.models import PLT

    folder = TemporaryDirectory()
    model = PLT(folder.name, threads=1)
    model.fit(rows, labels.tolil().rows.tolist())
    return lambda new, kept=folder: model.predict(new, top_k=5)


RIVALS = {"Omikuji": _omikuji, "napkinXC": _napkinxc}
