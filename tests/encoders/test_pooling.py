"""A sentence-transformers model gives the vectors that its own library does."""

import json
from unittest import mock

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

from hierloss.encoders import TextEncoder
from hierloss.encoders._own import describe_encoder, load_encoder, rebuild_encoder, save_encoder
from hierloss.encoders._pretrained import _PLAIN_ATTENTION, attention_mask
from tests.toy import save_architecture, toy_rows

TEXTS = ["dog", "owl night hoot egg", "rose thorn " * 9]


def saved(tiny_encoder, folder, pooling, *layers, prompt=None, **options):
    parts = [modules.Transformer(str(tiny_encoder), max_seq_length=10), pooling, *layers]
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    SentenceTransformer(modules=parts, device="cpu", **prompts, **options).save(
        str(folder), create_model_card=False
    )
    return folder


def assert_own_vectors(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, normalize_embeddings=True)
    encoder = TextEncoder(folder, words=0)
    torch.testing.assert_close(encoder.embed_raw(TEXTS), torch.from_numpy(expected))
    return encoder


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_a_prompt(tiny_encoder, tmp_path, include_prompt):
    pooling = modules.Pooling(24, list(modules.Pooling.POOLING_MODES), include_prompt=include_prompt)
    assert_own_vectors(saved(tiny_encoder, tmp_path, pooling, prompt="hen coop "))


def test_dense_layers_are_applied_trained_and_saved(tiny_encoder, tmp_path):
    layers = [
        modules.Dense(24, 7, use_residual=True),
        modules.Normalize(),
        modules.Dense(7, 5, bias=False, activation_function=nn.GELU()),
        modules.Normalize(),
    ]
    folder = saved(tiny_encoder, tmp_path / "st", modules.Pooling(24, "lasttoken"), *layers, prompt="fir ")
    encoder, plain = assert_own_vectors(folder), TextEncoder(folder, pooling="mean", words=0)
    assert (encoder.out_features, plain.out_features, plain.usage.prompt) == (5, 24, "")
    before = encoder.cache_key()
    encoder(encoder.tokenize(TEXTS))[:, 0].sum().backward()
    torch.optim.SGD(encoder.pool.parameters(), lr=1).step()
    assert encoder.cache_key() != before
    save_encoder(encoder, tmp_path / "saved")
    rebuilt = rebuild_encoder("text", describe_encoder(encoder), None)
    rebuilt.load_state_dict(encoder.state_dict())
    for opened in (load_encoder("text", tmp_path / "saved", None), rebuilt):
        torch.testing.assert_close(opened.embed(TEXTS), encoder.embed(TEXTS))


@pytest.mark.parametrize(("kept", "width"), [(8, 8), (100, 24)])
def test_a_truncated_model_gives_its_own_width(tiny_encoder, tmp_path, kept, width):
    folder = saved(tiny_encoder, tmp_path / "st", modules.Pooling(24), modules.Normalize(), truncate_dim=kept)
    encoder = assert_own_vectors(folder)
    save_encoder(encoder, tmp_path / "saved")
    assert load_encoder("text", tmp_path / "saved", None).embed(TEXTS).shape == (3, width)
    assert encoder.cache_key() != TextEncoder(folder, pooling="mean", words=0).cache_key()


@pytest.mark.parametrize("kind", _PLAIN_ATTENTION)
def test_an_expanded_mask_gives_the_vectors_of_a_plain_one(tiny_encoder, tmp_path, kind):
    encoder = TextEncoder(save_architecture(kind, tiny_encoder, tmp_path, intermediate_size=8), words=0)
    tokens = encoder.eval().tokenize(TEXTS)
    mask = tokens >= 0
    assert attention_mask(encoder.model.config, mask).ndim == 4
    states = encoder.model(tokens.clamp_min(0), attention_mask=mask.long())[0]
    torch.testing.assert_close(encoder._raw(tokens), encoder.pool(states, mask))


def test_older_files(tiny_encoder, tmp_path):
    folder = saved(tiny_encoder, tmp_path, modules.Pooling(24))
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 24, **flags}))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 5, "do_lower_case": true}')
    assert assert_own_vectors(folder).max_length == 5
    assert TextEncoder(folder, max_length=8).max_length == 8


def test_a_module_that_it_cannot_follow_is_refused(tiny_encoder, tmp_path):
    folder = saved(tiny_encoder, tmp_path, modules.Pooling(24), modules.LayerNorm(24))
    with pytest.raises(ValueError, match=r"LayerNorm.*set pooling to mean"):
        TextEncoder(folder)
    assert TextEncoder(folder, pooling="mean").out_features == 48


def test_so_is_a_model_whose_pooling_file_is_missing(tiny_encoder, tmp_path):
    (saved(tiny_encoder, tmp_path, modules.Pooling(24, "cls")) / "1_Pooling/config.json").unlink()
    with pytest.raises(ValueError, match=r"no config\.json in 1_Pooling"):
        TextEncoder(tmp_path)


def test_every_file_is_of_the_revision(tiny_encoder):
    with mock.patch.object(hf.utils.hub, "cached_files", wraps=hf.utils.hub.cached_files) as fetch:
        TextEncoder(tiny_encoder, revision="v2")
    asked = {
        (name, call.kwargs.get("revision"))
        for call in fetch.call_args_list
        for name in call.kwargs["filenames"]
    }
    assert {("config.json", "v2"), ("tokenizer_config.json", "v2"), ("modules.json", "v2")} <= asked


def test_the_word_part_is_balanced_against_how_much_the_pooled_part_varies(tiny_encoder):
    encoder, raw, target = TextEncoder(tiny_encoder), torch.randn(500, 48), torch.arange(5).repeat(100)
    crowded = torch.cat([1 + raw[:, :24] / 20, raw[:, 24:]], 1)  # as e5's and GPT-2's vectors are
    features = []
    for rows in (raw, crowded):
        encoder.fit_whitening(rows, target)
        features.append(encoder.whitening(rows))
    torch.testing.assert_close(*features, atol=1e-3, rtol=0)


def test_texts_that_are_cut_get_a_note(tiny_encoder):
    encoder, texts = TextEncoder(tiny_encoder), list(toy_rows(30).text)
    assert encoder.remarks_on(texts) == []
    assert encoder.remarks_on(texts + ["dog " * 20] * 10)[0].startswith(
        "25% of the texts are cut short at 16"
    )
