import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.preprocessing import normalize
from torch.testing import assert_close

from hierloss._calibration.temperature import fit_logit_weights
from hierloss.encoders._encoder import Labelled
from hierloss.encoders._names import Names
from hierloss.encoders._spelling import Spelling, code_points

TITLES = ["Bakery", "Bicycle repair", "Dentist", "Zoo"]
ROWS = ["fresh bread", "bread and rolls", "mends flat tyres", "pulls teeth", "teeth and gums"]
LABELS = [0, 1, 2, 3, 0, 0, 1, 2, 2]
NEW = ["bakerys", "repairs flat bicycle tyres tyres", "sore teeth", "", "?"]


def fitted(rows=slice(None), earlier=None):
    spelling, names, texts = Spelling(4), Names(4, means=True), [*TITLES, *ROWS]
    spelling.fit_statistics(texts, None)
    labels, is_title = sparse.csr_array(np.eye(4, dtype="f4")[LABELS]), np.arange(9) < 4
    names.fit(spelling, Labelled(texts[rows], labels[rows], is_title[rows]), earlier)
    return spelling, names


def leads(matches, number):
    columns, values = (x.split(4, 1)[number] for x in matches)
    return torch.zeros(len(columns), 4).scatter_add(1, columns, values)


def test_the_values_are_the_cosines_of_tf_idf_with_the_titles_and_the_means():
    spelling, names = fitted()
    counts = sparse.vstack([*spelling.counted([*TITLES, *ROWS]), *spelling.counted(NEW[:3])])
    used = np.unique(counts.tocsr().indices)
    counts = counts.tocsc()[:, used].toarray()
    uses = (counts[:9] > 0).sum(0)
    idf = np.log(11 / (1 + uses)) * np.where((used % 2 == 1) & (uses > 0), 1.5, 1)
    vectors = normalize(np.where(counts > 0, 1 + np.log(counts.clip(1)), 0) * idf)
    found = names.by_spelling(next(spelling.counted(NEW[:3])))
    for number, labels in enumerate([vectors[:4], normalize(np.eye(4)[LABELS].T @ vectors[:9])]):
        cosines = vectors[9:] @ labels.T
        np.testing.assert_allclose(leads(found, number), cosines - cosines.min(1, keepdims=True), atol=0.03)


def test_the_steps_for_onnx_find_the_same():
    spelling, names = fitted()
    found, expected = (
        names.by_characters(spelling.hashes_of(code_points(NEW))),
        names.by_spelling(*spelling.counted(NEW)),
    )
    assert_close(*([leads(x, number) for number in range(names.comparisons)] for x in (found, expected)))


def test_the_means_of_an_earlier_model_are_kept_for_the_labels_that_stay():
    spelling, names = fitted(slice(4), (fitted()[1], torch.tensor([0, -1, 2, 3])))
    means = leads(names.by_spelling(*spelling.counted(["teeth", "flat tyres"])), 1)
    assert means[0, 2] > 0.2 and means[1, 1] < 0.02


def test_a_cosine_gets_a_weight_of_either_sign_and_none_from_few_rows():
    logits = torch.cat([torch.randn(1, 4000, 6), torch.rand(2, 4000, 6)])
    pooled = torch.tensordot(torch.tensor([1.0, 4, -2]), logits, 1)
    for truth in (pooled.softmax(1).multinomial(1)[:, 0], (pooled - 3).sigmoid().bernoulli() > 0):
        assert fit_logit_weights(logits, truth, 2).tolist() == pytest.approx([1, 4, -2], abs=0.25)
    assert fit_logit_weights(logits[:, :0], truth[:0], 2).tolist() == [1, 0, 0]
