"""One system on one data set: the test figures of each seed, kept in a cache."""

import json
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch

from benchmarks.quality.rivals import RIVALS, Rows
from hierloss._classifier.classifier import Policy
from hierloss._classifier.scoring import score
from hierloss._cli.config import compose_settings
from hierloss.encoders._encoder import Encoder
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._fit import build_encoder, fit_quietly, read_corpus
from hierloss.training._results import Results

Figures = dict[str, float]
_SPLITS = ("train", "tuning", "held_out", "test")


class DataSet:
    """A folder of the data collection. A system is a rival's name, or a method's followed by overrides."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self.name, self.cache = folder.name, cache / folder.name
        files = {file.name.partition(".")[0]: file for file in folder.iterdir()}
        self.is_text = "taxonomy" in files
        self.overrides = ["data=text", "encoder.freeze=true"] if self.is_text else ["data=features"]
        self.overrides += [f"data.{split}={files[split]}" for split in ("train", "val", "test")]
        if taxonomy := files.get("taxonomy") or files.get("hierarchy"):
            self.overrides.append(f"data.taxonomy={taxonomy}")

    def figures(self, system: str, seeds: int) -> list[Figures]:
        file = self.cache / f"{system} ({seeds} seeds).json"
        if not file.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            trials = self._rival(system, seeds) if system in RIVALS else self._own(system, seeds)
            file.write_text(json.dumps(list(trials)))
        return json.loads(file.read_text())

    @cached_property
    def data(self) -> CorpusDataModule:
        return CorpusDataModule(read_corpus(compose_settings(self.overrides)))

    @cached_property
    def frozen_encoder(self) -> Encoder:
        """With the features of every split at hand, so that no system's time includes them."""
        encoder, file = (
            build_encoder(compose_settings(self.overrides), self.data._corpus),
            self.cache / "features.pt",
        )
        if file.exists():
            statistics, features = torch.load(file)
            encoder.load_state_dict(statistics, strict=False)
            self.data._embeddings |= {(encoder, split): features[split] for split in _SPLITS}
        else:
            encoder.to("cuda" if torch.cuda.is_available() else "cpu")
            for split in _SPLITS:
                self.data._rows(encoder, split)
            statistics = {
                key: value for key, value in encoder.cpu().state_dict().items() if "model." not in key
            }
            torch.save(
                (statistics, {split: self.data._embeddings[encoder, split] for split in _SPLITS}), file
            )
        return encoder

    def _own(self, system: str, seeds: int) -> Iterator[Figures]:
        method, *overrides = system.split()
        for seed in range(seeds):
            settings = compose_settings([*self.overrides, f"method={method}", f"seed={seed}", *overrides])
            shared = not any(override.startswith("encoder") for override in overrides)
            encoder = self.frozen_encoder if shared else build_encoder(settings, self.data._corpus)
            start = time.process_time()
            model = fit_quietly(settings, self.data, encoder)._model(self.data)
            seconds = time.process_time() - start
            results = Results(model, self.data)
            yield results.metrics() | _promised(results) | {"seconds": seconds}

    def _rival(self, system: str, seeds: int) -> Iterator[Figures]:
        rival, tree = RIVALS[system], self.data.tree
        train, val, test = self._rows("train"), self._rows("tuning", "held_out"), self._rows("test")

        def trial(setting: float, seed: int) -> Figures:
            start = time.process_time()
            predict = rival.fit(tree, train, val, setting, seed)
            found = {"setting": setting, "seconds": time.process_time() - start}
            for split, rows in (("val", val), ("test", test)):
                found[f"{split}/tree_distance"] = float(tree.distance(predict(rows), rows.target).mean())
            return found

        best = min(
            (trial(setting, 0) for setting in rival.grid), key=lambda found: found["val/tree_distance"]
        )
        yield best
        yield from (trial(best["setting"], seed) for seed in range(1, seeds if rival.seeded else 1))

    def _rows(self, *splits: str) -> Rows:
        features, target = map(
            torch.cat, zip(*(self.data._rows(self.frozen_encoder, s) for s in splits), strict=True)
        )
        texts = (
            [text for split in splits for text in self.data._corpus.splits[split].inputs]
            if self.is_text
            else None
        )
        return Rows(features, texts, target)


def _promised(results: Results) -> Figures:
    """What `--precision 0.95` gives on the test rows; nothing if the model refuses it."""
    try:
        policy = Policy(results.model, precision=0.95)
    except ValueError:
        return {}
    answers = results.model.answer(results.features, cut=policy.cut)
    return {
        f"promised/{k}": v
        for k, v in score(results.model.tree, answers, results.target, policy.acceptable).items()
    }
