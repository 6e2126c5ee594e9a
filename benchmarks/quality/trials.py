"""One system on one data set: the test figures of each seed, kept in a cache."""

import json
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.quality.rivals import RIVALS, Rows
from hierloss._classifier.answers import answer, score
from hierloss._cli.launch import compose_settings
from hierloss._data.corpus import Corpus, read_corpus
from hierloss._data.splits import joined
from hierloss.encoders import Encoder
from hierloss.training._compare import trial
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._recipe import build_encoder, input_kind
from hierloss.training._results import Results

Figures = dict[str, float]
T = TypeVar("T")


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
        trials = self._rival if system in RIVALS else self._own
        return self.kept(f"{system} ({seeds} seeds)", lambda: list(trials(system, seeds)))

    def kept(self, name: str, measure: Callable[[], T]) -> T:
        """What `measure` gives, from the cache if it has run before."""
        file = self.cache / f"{name}.json"
        if not file.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())

    def without_label_names(self) -> Corpus:
        settings = compose_settings([*self.overrides, *["data.label_names=false"] * self.is_text])
        return read_corpus(settings.data, input_kind(settings))

    @cached_property
    def data(self) -> CorpusDataModule:
        settings = compose_settings(self.overrides)
        return CorpusDataModule(read_corpus(settings.data, input_kind(settings)), None, settings)

    @cached_property
    def frozen_encoder(self) -> Encoder:
        """With the features of every split at hand, so that no system's time includes them."""
        encoder = build_encoder(compose_settings(self.overrides), self.data)
        self.data.fit_whitening(encoder.to("cuda" if torch.cuda.is_available() else "cpu"))
        for split in self.data.corpus.splits:
            self.data.features(encoder, split)
        return encoder

    def _own(self, system: str, seeds: int) -> Iterator[Figures]:
        method, *overrides = system.split()
        for seed in range(seeds):
            settings = compose_settings([*self.overrides, f"method={method}", f"seed={seed}", *overrides])
            shared = None if any(key.startswith("encoder") for key in overrides) else self.frozen_encoder
            start = time.process_time()
            results, _ = trial(settings, self.data, shared)
            seconds = time.process_time() - start
            yield results.metrics() | _promised(results) | {"seconds": seconds}

    def _rival(self, system: str, seeds: int) -> Iterator[Figures]:
        rival, tree = RIVALS[system], self.data.tree
        train, val, test = self._rows("train"), self._rows("tuning", "held_out"), self._rows("test")

        def attempt(setting: float, seed: int) -> Figures:
            start = time.process_time()
            predict = rival.fit(tree, train, val, setting, seed)
            found = {"setting": setting, "seconds": time.process_time() - start}
            for split, rows in (("val", val), ("test", test)):
                found[f"{split}/tree_distance"] = float(tree.distance(predict(rows), rows.target).mean())
            return found

        best = min(
            (attempt(setting, 0) for setting in rival.grid), key=lambda found: found["val/tree_distance"]
        )
        yield best
        yield from (attempt(best["setting"], seed) for seed in range(1, seeds if rival.seeded else 1))

    def _rows(self, *splits: str) -> Rows:
        features = torch.cat([self.data.features(self.frozen_encoder, split) for split in splits])
        texts, target, _ = joined([self.data.corpus.splits[split] for split in splits])
        return Rows(features, texts if self.is_text else None, target)


def _promised(results: Results) -> Figures:
    """What `--precision 0.95` gives on the test rows; nothing if the model refuses it."""
    model = results.model
    try:
        rule = model.calibrator.rule(0.95)
    except ValueError:
        return {}
    answers = answer(model.method, model.calibrator, results.features, rule)
    return {f"promised/{k}": v for k, v in score(model.tree, answers, results.target, rule).items()}
