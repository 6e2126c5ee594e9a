"""The LightningModule and the DataModule, without Hydra."""

from copy import deepcopy

import lightning as L
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hierloss import Classifier, Hierarchy
from hierloss.encoders import TextEncoder
from hierloss.encoders._text import Tokens
from hierloss.methods import Cascade
from hierloss.training import HierarchicalModule, TextDataModule
from hierloss.training._batches import loader


def trainer(folder, **options):
    return L.Trainer(
        default_root_dir=folder, logger=False, enable_progress_bar=False, accelerator="cpu", **options
    )


@pytest.mark.parametrize("freeze", [False, True])
def test_fit_test_checkpoint_and_save(toy, tiny_encoder, tmp_path, freeze):
    data = TextDataModule(toy / "train.csv", toy / "val.csv", toy / "test.csv", batch_size=32, cache_gb=0)
    encoder = TextEncoder(tiny_encoder, freeze=freeze)
    before, calls = encoder.model.embeddings.word_embeddings.weight.clone(), []
    encoder.model.register_forward_hook(lambda model, _, out: calls.append((model.training, len(out[0]))))
    module = HierarchicalModule(encoder, Cascade(encoder.out_features, data.tree), lr=2e-2, encoder_lr=3e-3)
    fitting = trainer(tmp_path, max_epochs=3)
    fitting.fit(module, data)

    assert torch.equal(before, encoder.model.embeddings.word_embeddings.weight) == freeze
    assert any(dropout for dropout, _ in calls) != freeze
    if freeze:
        distinct = (len({*data.corpus.splits[split].inputs}) for split in ("train", "tuning"))
        assert 500 < sum(rows for _, rows in calls) <= sum(distinct)

    distance = fitting.test(module, data, verbose=False)[0]["test/tree_distance"]
    assert distance < 0.9
    module.save_model(tmp_path / "model", data)
    with pytest.raises(FileExistsError):
        module.save_model(tmp_path / "model", data)
    rows = pd.read_csv(toy / "test.csv")
    answers = Classifier.load(tmp_path / "model").predict(rows.text).prediction
    nodes = data.tree.encode([answer or () for answer in answers])
    assert data.tree.distance(nodes, data.tree.encode(rows.label)).mean() == pytest.approx(distance)

    loaded = HierarchicalModule.load_from_checkpoint(fitting.checkpoint_callback.best_model_path).eval()
    assert torch.equal(loaded(loaded.encoder.tokenize(list(rows.text))), nodes)
    assert (loaded.hparams.lr, loaded.encoder.frozen) == (2e-2, freeze)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_any_encoder_and_any_loader(tmp_path, precision):
    tree = Hierarchy.from_paths(["A", "A > B", "A > C"], internal_labels=True)
    target = tree.encode(["A", "B", "C"]).repeat(20)
    rows = DataLoader(TensorDataset(torch.eye(4)[target] + 0.05 * torch.randn(60, 4), target), 10)
    module = HierarchicalModule(torch.nn.Linear(4, 8), Cascade(8, tree), lr=0.05, encoder_lr=0.05)
    fitting = trainer(tmp_path, max_epochs=6, precision=precision)
    fitting.fit(module, rows, rows)
    assert torch.equal(torch.cat(fitting.predict(module, rows)), target)
    path = fitting.checkpoint_callback.best_model_path
    loaded = HierarchicalModule.load_from_checkpoint(path, encoder=torch.nn.Linear(4, 8))
    assert torch.equal(loaded(rows.dataset.tensors[0]), target)


def test_a_stream_needs_max_steps_and_then_trains(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(torch.eye(3).repeat(40, 1), torch.arange(3).repeat(40), strict=True)

    tree, rows = Hierarchy.from_classes(["b > c", "a", "b > d"]), DataLoader(Stream(), 6)
    module = HierarchicalModule(torch.nn.Linear(3, 8), Cascade(8, tree), lr=0.05, encoder_lr=0.05)
    with pytest.raises(ValueError, match="max_steps"):
        trainer(tmp_path, max_epochs=3).fit(module, rows)
    with pytest.raises(ValueError, match="give max_steps=60"):
        trainer(tmp_path, max_epochs=3, max_steps=10**6).fit(module, rows)
    trainer(tmp_path, max_epochs=3, max_steps=60).fit(module, rows)
    assert trainer(tmp_path).predict(module, DataLoader(torch.eye(3), 3))[0].tolist() == [0, 1, 2]


def test_a_method_on_another_tree_of_the_same_size_is_refused(toy, tiny_encoder, tmp_path):
    data, encoder = TextDataModule(toy / "train.csv"), TextEncoder(tiny_encoder, freeze=True)
    other = Hierarchy.from_paths(path.replace("Animal", "Zoo") for path in data.tree.decode(data.tree.labels))
    module = HierarchicalModule(encoder, Cascade(encoder.out_features, other))
    for call in (
        lambda: trainer(tmp_path).fit(module, data),
        lambda: module.save_model(tmp_path / "m", data),
    ):
        with pytest.raises(ValueError, match="another tree"):
            call()


def test_a_frozen_method_stays_and_the_encoder_is_trained(toy, tiny_encoder, tmp_path):
    data, encoder = TextDataModule(toy / "train.csv"), TextEncoder(tiny_encoder)
    module = HierarchicalModule(encoder, Cascade(encoder.out_features, data.tree))
    watched = module.method.requires_grad_(False).head.weight, encoder.model.get_input_embeddings().weight
    before = [weight.clone() for weight in watched]
    trainer(tmp_path, max_epochs=1).fit(module, data)
    assert list(map(torch.equal, before, watched)) == [True, False]


def test_asking_for_a_loader_fits_nothing(toy, tiny_encoder, tmp_path):
    data, encoder = TextDataModule(toy / "train.csv"), TextEncoder(tiny_encoder, freeze=True)
    before = deepcopy(encoder.state_dict())
    trainer(tmp_path).test(HierarchicalModule(encoder, Cascade(encoder.out_features, data.tree)), data)
    next(iter(data.train_dataloader()))
    torch.testing.assert_close(encoder.state_dict(), before)


def test_batches_hold_each_row_once_group_lengths_and_change_with_the_epoch():
    sizes = torch.randint(1, 50, (497,))
    batches = loader(Tokens(torch.ones(int(sizes.sum())), sizes), torch.arange(497), batch_size=16, seed=0)
    first = list(batches)
    assert torch.cat([rows for _, rows in first]).sort().values.tolist() == list(range(497))
    assert {len(rows) for _, rows in first} == {16, 17}
    assert all(torch.equal((tokens >= 0).sum(1), sizes[rows]) for tokens, rows in first)
    assert sum(tokens.numel() for tokens, _ in first) < 1.1 * sizes.sum()
    assert torch.equal(next(iter(batches))[1], first[0][1])
    batches.sampler.set_epoch(1)
    assert not torch.equal(next(iter(batches))[1], first[0][1])
