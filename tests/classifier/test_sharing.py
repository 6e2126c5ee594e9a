"""A model's card, its folder as a git repository, and opening it from a hub."""

import os
import shutil

import pytest
import yaml

import hierloss
from hierloss import Classifier
from tests.toy import office_rows, toy_features


def test_the_card_has_the_figures_and_says_what_the_files_reveal(office, coder):
    card = (office / "run/model/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "hierloss"
    assert f"{coder.metrics['test/tree_distance']:.3f}" in card and "the label of each such text" in card
    assert str(office) not in card and not any(text in card for text in office_rows(1200).text)


def test_a_columns_name_stays_text_in_the_card(tmp_path):
    rows = toy_features(100).rename(columns={"dog": "x\n<script>`[a](b)"})
    hierloss.fit(rows, encoder="linear", max_epochs=1, folds=0).save(tmp_path)
    (line,) = (line for line in (tmp_path / "README.md").read_text().splitlines() if "<script>" in line)
    assert line.startswith("    ") and "values of single rows" in (tmp_path / "README.md").read_text()


def test_saving_keeps_hidden_files_and_a_card_of_ones_own(coder, tmp_path, recwarn):
    (folder := tmp_path / "repository/.git").mkdir(parents=True)
    files = [folder / "HEAD", folder.parent / ".gitattributes", folder.parent / "LICENSE"]
    for file in files:
        file.write_text("mine")
    for _ in range(2):
        coder.save(folder.parent)
    assert not recwarn.list and [file.read_text() for file in files] == ["mine"] * 3
    (card := folder.parent / "README.md").write_text("my card")
    Classifier.load(folder.parent)
    for _ in range(2):
        with pytest.warns(UserWarning, match="is yours, so it was kept"):
            coder.save(folder.parent)
    assert card.read_text() == "my card" and [x.name for x in tmp_path.iterdir()] == ["repository"]


def test_a_file_of_ones_own_beside_the_encoders_is_not_deleted(coder, tmp_path):
    coder.save(tmp_path)
    (tmp_path / "encoder/notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"encoder/notes\.txt"):
        coder.save(tmp_path)


def test_what_a_killed_save_left_of_them_is_not_lost(coder, tmp_path):
    (tmp_path / ".model.replaced/.git").mkdir(parents=True)
    coder.save(tmp_path / "model")
    assert (tmp_path / "model/.git").is_dir()


def test_from_pretrained_opens_a_hubs_snapshot(office, coder, tmp_path, monkeypatch):
    """From the hub's cache, offline, in which a snapshot's files are links."""
    repository, commit = tmp_path / "models--owner--coder", "a" * 40
    shutil.copytree(office / "run/model", repository / "blobs")
    shutil.copytree(repository / "blobs", repository / "snapshots" / commit, copy_function=os.symlink)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    rows = office_rows(20, 3)
    for name in ("owner/coder", office / "run/model", str(office / "run/model")):
        assert Classifier.from_pretrained(name, device="cpu").predict(rows).equals(coder.predict(rows))
    with pytest.raises(ValueError, match="'owner/other' is no folder, and no hierloss model on the hub"):
        Classifier.from_pretrained("owner/other")
