import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from scipy import sparse

import hierloss
from hierloss.encoders import TextEncoder
from hierloss.encoders._encoder import Whitening
from hierloss.encoders._numeric import LinearEncoder
from hierloss.encoders._own import load_encoder, save_encoder
from hierloss.training import HierarchicalModule
from tests.toy import ARCHITECTURES, save_architecture, toy_rows

TEXTS = ["dog", "owl night hoot egg", "rose thorn"]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_ignore_padding_and_survive_saving(tiny_encoder, tmp_path, kind):
    encoder = TextEncoder(save_architecture(kind, tiny_encoder, tmp_path))
    encoder(encoder.tokenize(TEXTS)).square().sum().backward()
    assert all(
        weight.requires_grad == (weight.grad is not None) for weight in encoder.parameters()
    )  # for DDP
    assert {parameter.dtype for parameter in encoder.parameters()} == {torch.float32}
    features = encoder.embed(TEXTS)
    torch.testing.assert_close(features, torch.cat([encoder.embed([text]) for text in TEXTS]))
    save_encoder(encoder, tmp_path / "saved")
    torch.testing.assert_close(load_encoder("text", tmp_path / "saved", None).embed(TEXTS), features)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("dpr", {"intermediate_size": 8}, "does not give a vector"),
        ("m2m_100", {"decoder_layers": 1, "decoder_attention_heads": 2}, "cannot run on token ids alone"),
    ],
)
def test_a_model_that_cannot_encode_is_refused_when_opened(tiny_encoder, tmp_path, kind, settings, cause):
    with pytest.raises(ValueError, match=cause):
        TextEncoder(save_architecture(kind, tiny_encoder, tmp_path, **settings))


def test_roberta_is_cut_to_the_positions_that_it_has(tiny_encoder, tmp_path):
    encoder = TextEncoder(save_architecture("roberta", tiny_encoder, tmp_path, max_position_embeddings=14))
    assert encoder.max_length == 12
    assert encoder.embed(["dog " * 30]).isfinite().all()


@pytest.mark.parametrize(
    "change", [{"model_type": "deberta-v2"}, {"num_hidden_layers": 2}, {"intermediate_size": 9}]
)
def test_weights_that_do_not_fit_are_named(tiny_encoder, tmp_path, change):
    file = shutil.copytree(tiny_encoder, tmp_path / "copy") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=r"lack \d+ weights.*encoder\.layer\.\d"):
        TextEncoder(file.parent)


def test_an_unused_weight_may_be_missing_and_no_kernel_is_fetched(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy")
    hf.BertModel.from_pretrained(folder, add_pooling_layer=False).save_pretrained(folder)
    with torch.inference_mode(), mock.patch.object(hf.PreTrainedModel, "set_use_kernels") as kernels:
        encoder = TextEncoder(folder)
    assert not any(call.args[0] for call in kernels.call_args_list)
    assert encoder.embed(TEXTS).equal(TextEncoder(tiny_encoder).embed(TEXTS))
    assert not encoder.frozen


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_model_with_lora_saves_and_loads(tiny_encoder, tmp_path, wrapped):
    import peft

    encoder, lora = TextEncoder(tiny_encoder), peft.LoraConfig(r=2, init_lora_weights=False)
    if wrapped:
        encoder.model = peft.get_peft_model(encoder.model, lora)
    else:
        encoder.model.add_adapter(lora)
    model = hierloss.fit(toy_rows(100), encoder=encoder, max_epochs=1, output_dir=tmp_path)
    features = model.encoder.embed(TEXTS)
    assert all(
        "lora" in name for name, weight in model.encoder.text.named_parameters() if weight.requires_grad
    )
    for opened in (
        hierloss.Classifier.load(tmp_path / "model"),
        HierarchicalModule.load_from_checkpoint(next(tmp_path.rglob("*.ckpt"))),
    ):
        torch.testing.assert_close(opened.encoder.embed(TEXTS), features, atol=1e-3, rtol=1e-3)


def test_features_are_the_mean_state_beside_the_weighted_words(tiny_encoder):
    encoder = TextEncoder(tiny_encoder, freeze=True).eval()
    encoder.fit_statistics(["owl owl", "owl night", "rose"], torch.ones(3))
    state = encoder.model(**encoder.tokenizer(TEXTS[1], return_tensors="pt")).last_hidden_state[0].mean(0)
    owl, night = encoder.model.get_input_embeddings().weight[encoder.tokenize(["owl night"])[0, 1:3]]
    words = (1 + np.log(4 / 3)) * owl / owl.norm() + (1 + np.log(4 / 2)) * night / night.norm()
    expected = 6 * torch.cat([state / state.norm(), 0.7 * words / words.norm()])
    torch.testing.assert_close(encoder(encoder.tokenize([*TEXTS, "dog " * 9]))[1], expected)
    torch.testing.assert_close(encoder.embed([*TEXTS, TEXTS[1]])[[1, 3]], expected.expand(2, -1))
    assert TextEncoder(tiny_encoder, words=0).embed(TEXTS).shape == (3, 24)


def test_whitening_plays_down_what_varies_within_a_label():
    target = torch.arange(2).repeat(500)
    features = torch.randn(1000, 2) * torch.tensor([0.1, 1.0]) + target[:, None]
    whitening = Whitening(2)
    whitening.fit(features, target)
    within = (features[::2].T.cov() + features[1::2].T.cov()) / 2
    found, expected = (
        whitening.matrix @ whitening.matrix,
        (within + within.trace() / 2 * torch.eye(2)).inverse(),
    )
    torch.testing.assert_close(found / found.trace(), expected / expected.trace())
    assert whitening(features).square().sum(1).mean().sqrt() == pytest.approx(6, rel=1e-4)
    whitening.fit(features[:2], target[:2])  # one row a label: nothing varies
    assert whitening(features).isfinite().all()


def test_a_folder_without_a_tokenizer_is_refused(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match="tokenizer"):
        TextEncoder(folder)


def test_an_encoders_own_code_is_never_run(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(ValueError, match="cannot load the encoder"):
        TextEncoder(folder)
    assert not (tmp_path / "ran").exists()


def fitted(values):
    encoder = LinearEncoder()
    encoder.fit_statistics(values, torch.ones(values.shape[0]))
    return encoder


def test_numeric_scaling_is_the_same_dense_or_sparse():
    values = np.random.default_rng(0).poisson(0.5, (50, 4)).astype("float32") * [1, 1000, 0, 3]
    dense = fitted(values).embed(values)
    assert dense.square().sum(1).mean().sqrt() == pytest.approx(6)
    assert dense.std(0)[[1, 3]].tolist() == pytest.approx([float(dense.std(0)[0])] * 2)
    rows = sparse.csr_array(values)
    wider = sparse.hstack([rows, np.ones((50, 1))], format="csr")  # a feature unseen in training
    torch.testing.assert_close(fitted(rows).embed(wider), dense[:, [0, 1, 3]])
    with pytest.raises(ValueError, match="rows of 4 features"):
        fitted(values).embed(wider)
