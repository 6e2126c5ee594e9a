"""A frozen encoder's vectors on disk."""

import sqlite3
from contextlib import closing

import pytest
import torch

from hierloss.encoders import TextEncoder
from hierloss.encoders._cache import VectorCache
from tests.toy import toy_rows

TEXTS = list(toy_rows(200).text.unique())


def embedded(encoder, texts, folder):
    """The raw features by way of the cache in `folder`, and how many rows the model ran on."""
    rows = []
    with encoder.model.register_forward_hook(lambda model, inputs, output: rows.append(len(output[0]))):
        return encoder.embed_raw(texts, VectorCache(folder, 1, encoder.cache_key())), sum(rows)


def test_only_new_texts_are_embedded_and_the_word_weights_may_differ(tiny_encoder, tmp_path):
    encoder = TextEncoder(tiny_encoder, freeze=True)
    assert embedded(encoder, TEXTS[:100], tmp_path)[1] == 100
    encoder = TextEncoder(tiny_encoder, freeze=True, words=0.3)
    encoder.fit_statistics(TEXTS[:20], torch.ones(20))
    features, rows = embedded(encoder, TEXTS[::-1], tmp_path)
    assert rows == len(TEXTS) - 100
    torch.testing.assert_close(features, encoder.embed_raw(TEXTS[::-1]))
    assert not any(b"bone" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("change", ["weights", {"pooling": "cls"}, {"max_length": 3}])
def test_another_model_under_the_same_name_gets_its_own_vectors(tiny_encoder, tmp_path, change):
    embedded(TextEncoder(tiny_encoder, freeze=True), TEXTS, tmp_path)
    encoder = TextEncoder(tiny_encoder, freeze=True, **{} if change == "weights" else change)
    if change == "weights":
        encoder.model.encoder.layer[0].output.dense.bias[0] += 1
    torch.testing.assert_close(embedded(encoder, TEXTS, tmp_path)[0], encoder.embed_raw(TEXTS))


def test_it_keeps_to_its_size_by_dropping_what_was_not_used(tmp_path):
    cache, vectors = VectorCache(tmp_path, 0.002, b"model"), torch.randn(3000, 384)
    keys = [b"%d" % row for row in range(3000)]
    for start in range(0, 3000, 200):
        cache.write(keys[start : start + 200], vectors[start : start + 200])
        assert cache.read(keys[:10], torch.empty(10, 384)).all()
    assert 1e6 < cache.file.stat().st_size < 2.1e6
    found = cache.read(keys, read := torch.empty(3000, 384))
    assert found[-200:].all() and not found[10:1000].any()
    assert torch.equal(read[found], vectors[found])


@pytest.mark.parametrize("in_the_way", ["cache/vectors.sqlite", "cache"])
def test_a_cache_that_cannot_be_used_gives_one_warning(tiny_encoder, tmp_path, in_the_way):
    (tmp_path / in_the_way).parent.mkdir(exist_ok=True)
    (tmp_path / in_the_way).write_text("no database " * 99)
    encoder = TextEncoder(tiny_encoder, freeze=True)
    with pytest.warns(UserWarning, match="without the cache") as warnings:
        features = embedded(encoder, TEXTS, tmp_path / "cache")[0]
    assert len(warnings) == 1
    assert torch.equal(features, encoder.embed_raw(TEXTS))


@pytest.mark.parametrize("damage", ["zeroblob(length(vector))", "substr(vector, 5)", "NULL"])
def test_damaged_vectors_are_embedded_again(tiny_encoder, tmp_path, damage):
    encoder = TextEncoder(tiny_encoder, freeze=True)
    features, _ = embedded(encoder, TEXTS, tmp_path)
    with closing(sqlite3.connect(tmp_path / "vectors.sqlite")) as database, database:
        database.execute(f"UPDATE vectors SET vector = {damage} WHERE rowid <= 7")
    again, rows = embedded(encoder, TEXTS, tmp_path)
    torch.testing.assert_close(again, features)
    assert (rows, embedded(encoder, TEXTS, tmp_path)[1]) == (7, 0)
