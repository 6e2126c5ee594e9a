import pandas as pd
import pytest
import torch

from hierloss import Hierarchy
from hierloss.encoders._encoder import Tokens
from hierloss.training import TextDataModule
from hierloss.training._batches import loader
from hierloss.training._corpus import Splitting
from hierloss.training._demo import demo_corpus
from hierloss.training._names import name_as_text
from tests.toy import toy_rows


def write(path, table):
    pd.DataFrame(table).to_csv(path, index=False)
    return path


def test_missing_splits_are_cut_from_the_training_rows_without_overlap(tmp_path):
    rows = toy_rows(100).assign(text=[f"row {i}" for i in range(100)])
    file = write(tmp_path / "all.csv.gz", rows)
    corpus = TextDataModule(file, label_names=False)._corpus
    assert {name: len(split.target) for name, split in corpus.splits.items()} == {
        "train": 80,
        "test": 10,
        "tuning": 5,
        "held_out": 5,
    }
    pairs = [
        pair
        for texts, target in corpus.splits.values()
        for pair in zip(texts, corpus.tree.decode(target), strict=True)
    ]
    assert sorted(pairs) == sorted(rows.itertuples(index=False, name=None))
    assert TextDataModule(file, label_names=False, seed=1)._corpus.digest() == corpus.digest()
    assert TextDataModule(file, label_names=False, split_seed=1)._corpus.digest() != corpus.digest()


def test_the_tree_holds_the_labels_of_all_splits_and_the_run_counts_those_without_rows(toy, tmp_path):
    test = write(
        tmp_path / "test.csv",
        {"text": ["moss", " ", "beast"], "label": ["Plant > Moss", "Animal > Dog", "Animal"]},
    )
    data = TextDataModule(toy / "train.csv", toy / "val.csv", test)
    assert data.tree.internal_labels
    assert ("Plant", "Moss") in data.tree.paths
    assert "no text: 1, first on line 3" in data._corpus.notes[0]
    assert "without training rows: 2, of which 2" in data._corpus.notes[-1]


def test_label_names_become_training_rows_without_their_codes(tmp_path):
    labels = ["11 Farms > 1111 Soy, wheat", "11 Farms > 1112", "21 Mines > coal_mine.0042"] * 5
    corpus = TextDataModule(write(tmp_path / "a.csv", {"text": "x", "label": labels}))._corpus
    texts, target = corpus.splits["train"]
    assert texts[-3:] == ["x", "Soy, wheat", "coal mine"]
    assert corpus.tree.decode(target[-2:]) == [labels[0], labels[2]]
    assert sum(corpus.rows.values()) == 15


@pytest.mark.parametrize(
    ("rows", "options"), [(3, {}), (0, {}), (50, {"val_fraction": 0}), (50, {"test_fraction": 0.95})]
)
def test_too_few_rows(tmp_path, rows, options):
    with pytest.raises(ValueError, match="rows"):
        TextDataModule(write(tmp_path / "a.csv", toy_rows(rows)), **options)


def test_batches_hold_each_row_once_group_lengths_and_change_with_the_epoch():
    sizes = torch.randint(1, 50, (500,))
    batches = loader(
        Tokens(torch.ones(int(sizes.sum())), sizes), torch.arange(500), embedded=False, batch_size=16, seed=0
    )
    first = list(batches)
    assert torch.cat([rows for _, rows in first]).sort().values.tolist() == list(range(500))
    assert all(torch.equal((tokens >= 0).sum(1), sizes[rows]) for tokens, rows in first)
    assert sum(tokens.numel() for tokens, _ in first) < 1.1 * sizes.sum()
    assert torch.equal(next(iter(batches))[1], first[0][1])
    batches.sampler.set_epoch(1)
    assert not torch.equal(next(iter(batches))[1], first[0][1])


def test_the_demo_has_categories_under_blocks_and_chapters():
    corpus = demo_corpus(Splitting())
    assert 2000 < sum(corpus.rows.values()) < 3000
    ancestors = corpus.tree.ancestors[corpus.tree.encode(["I21"])[0]]
    assert [corpus.tree.codes[node] for node in ancestors] == ["", "9", "I20-I25", "I21"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("11-1011 Chief Executives", "Chief Executives"),
        ("I21 Type 2 diabetes (mild)", "Type 2 diabetes mild"),
        ("3D Printers", "3D Printers"),
        ("खाद्य उत्पाद", "खाद्य उत्पाद"),
        ("米", "米"),
        ("31-112", ""),
    ],
)
def test_a_name_keeps_its_words(name, text):
    assert name_as_text(Hierarchy.from_paths([name]), 1) == text


def test_labels_in_another_notation_and_titles_that_an_only_child_repeats(tmp_path):
    (tmp_path / "tree.txt").write_text("Farm/Soy/Soy\nFarm/Grain/Grain\nFarm/Grain/Rye\nMine/Coal\n")
    rows = write(tmp_path / "a.csv", {"text": list("abcdef"), "label": ["Soy", "mine/coal"] * 3})
    corpus = TextDataModule(rows, rows, rows, taxonomy=tmp_path / "tree.txt")._corpus
    assert corpus.tree.decode(corpus.splits["test"].target[:2]) == ["Farm > Soy > Soy", "Mine > Coal"]
    assert "6 of 6 val rows repeat a training row" in corpus.notes[0]
    assert any("Only 3 validation rows" in note for note in corpus.notes)
    assert ("mine", "coal") in TextDataModule(rows, taxonomy_options={"sep": "/"}).tree.paths
    with pytest.raises(ValueError, match="'Grain' names 2 nodes"):
        TextDataModule(write(rows, {"text": ["a"], "label": ["Grain"]}), taxonomy=tmp_path / "tree.txt")
