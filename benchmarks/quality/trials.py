"""One system on one data set: the test figures of each seed, kept in a cache."""

import json
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from benchmarks.quality import rivals
from benchmarks.quality.rivals import Rows
from benchmarks.quality.scoring import Figures, best_decoder, figures_of
from benchmarks.quality.text_rivals import TEXT_RIVALS
from benchmarks.quality.typos import with_typos
from hierloss._calibration.promise import Refusal
from hierloss._cli.launch import compose_settings
from hierloss._core.chances import Chances
from hierloss._data.corpus import Corpus, read_corpus
from hierloss._data.inputs import Texts
from hierloss._data.splits import joined
from hierloss._settings import AnswerOptions, Settings
from hierloss.encoders import Encoder
from hierloss.training._compare import trial
from hierloss.training._features import FeatureStore
from hierloss.training._plan import input_kind, make_plan
from hierloss.training._results import Results
from hierloss.training._stages import build_body

RIVALS = TEXT_RIVALS | rivals.RIVALS
MOST_TEST_ROWS = 5000
T = TypeVar("T")


class DataSet:
    """A folder of the data collection. A system is a rival's name, or a method's followed by overrides."""

    def __init__(self, folder: Path, cache: Path, finished_only: bool = False) -> None:
        self.folder, self.name, self.cache = folder, folder.name, cache / folder.name
        self._finished_only = finished_only
        files = {file.name.partition(".")[0]: file for file in folder.iterdir()}
        self.is_text = "taxonomy" in files
        self.overrides = ["data=text"] if self.is_text else ["data=features"]
        self.overrides += [f"data.{split}={files[split]}" for split in ("train", "val", "test")]
        if taxonomy := files.get("taxonomy") or files.get("hierarchy"):
            self.overrides.append(f"data.taxonomy={taxonomy}")

    def figures(self, system: str, seeds: int) -> list[Figures]:
        trials = self._rival if system in RIVALS else self._own
        if self._finished_only and not (self.cache / f"{system} ({seeds} seeds).json").exists():
            return []
        return self.kept(f"{system} ({seeds} seeds)", lambda: list(trials(system, seeds)))

    def kept(self, name: str, measure: Callable[[], T]) -> T:
        """What `measure` gives, from the cache if it has run before."""
        file = self.cache / f"{name}.json"
        if not file.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())

    def settings(self, system: str) -> Settings:
        """A text encoder is frozen unless the system says otherwise."""
        method, *overrides = system.split()
        frozen = ["encoder.freeze=true"] * (self.is_text and "encoder=spelling" not in overrides)
        return compose_settings([*self.overrides, *frozen, f"method={method}", *overrides])

    def without_label_names(self) -> Corpus:
        settings = compose_settings([*self.overrides, *["data.label_names=false"] * self.is_text])
        return read_corpus(settings.data, input_kind(settings))

    @cached_property
    def data(self) -> FeatureStore:
        """With at most `MOST_TEST_ROWS`; and for texts a split `typos`, which has one in each of those."""
        settings = compose_settings(self.overrides)
        corpus = read_corpus(settings.data, input_kind(settings))
        order = np.random.default_rng(0).permutation(corpus.rows["test"])
        test = corpus.splits["test"] = corpus.splits["test"].take(order[:MOST_TEST_ROWS])
        if self.is_text:
            corpus.splits["typos"] = test._replace(inputs=Texts.of(with_typos(list(test.inputs))))
        for name in ("val", "test"):  # as if split off, so that the archive answers none of them
            del corpus.source.splits[name]
        return FeatureStore(corpus, settings.cache_dir, settings.cache_gb)

    @cached_property
    def frozen_encoder(self) -> Encoder:
        """With the features of every split at hand, so that no system's time includes them."""
        encoder = build_body(make_plan(self.settings("cascade"), self.data.corpus), self.data)
        self.data.fit_whitening(encoder.to("cuda" if torch.cuda.is_available() else "cpu"))
        for split in [*self.data.corpus.splits, *["mistyped"] * self.is_text]:
            self.data.of_body(encoder, split)
        return encoder

    def _own(self, system: str, seeds: int) -> Iterator[Figures]:
        for seed in range(seeds):
            settings = self.settings(f"{system} seed={seed}")
            others = [x for x in system.split() if x.startswith("encoder")]
            shared = None if others else self.frozen_encoder
            start = time.process_time()
            results, _ = trial(make_plan(settings, self.data.corpus), self.data, shared)
            model, found = results.model, {"seconds": time.process_time() - start}
            for name in {"test", "typos"} & self.data.corpus.splits.keys():
                cases = self.data.cases(model.encoder, name)
                p = torch.cat([_of_all_labels(beliefs.chances) for beliefs in model.decider.beliefs(cases)])
                figures = figures_of(
                    model.tree, cases.target, model.decider.answer(cases, AnswerOptions()).nodes, p
                )
                found |= {f"{name}/{key}": value for key, value in figures.items()}
            yield results.metrics() | _promised(results) | found

    def _rival(self, system: str, seeds: int) -> Iterator[Figures]:
        rival, tree, splits = RIVALS[system], self.data.corpus.tree, self.data.corpus.splits

        def rows(*names: str) -> Rows:
            texts, target, *_ = joined([splits[name] for name in names])
            if rival.needs_text:
                return Rows(None, list(texts), target)
            return Rows(torch.cat([self.data.of_body(self.frozen_encoder, x) for x in names]), None, target)

        train, val = rows("train"), rows("tuning", "held_out")
        scored = {"val": val} | {name: rows(name) for name in ("test", "typos") if name in splits}

        def attempt(setting: float, seed: int) -> Figures:
            start = time.process_time()
            predict = rival.fit(tree, train, val, setting, seed)
            found = {"setting": setting, "seconds": time.process_time() - start}
            decode = best_decoder(tree, predict(val), val.target)
            for name, part in scored.items():
                figures = figures_of(tree, part.target, *decode(predict(part)))
                found |= {f"{name}/{key}": value for key, value in figures.items()}
            return found

        best = min(
            (attempt(setting, 0) for setting in rival.grid), key=lambda found: found["val/tree_distance"]
        )
        yield best
        yield from (attempt(best["setting"], seed) for seed in range(1, seeds if rival.seeded else 1))


def _of_all_labels(chances: Chances) -> torch.Tensor:
    """With 0 for those off a shortlist."""
    columns = torch.searchsorted(labels := chances.tables.labels, chances.nodes).expand_as(chances.p)
    return chances.p.new_zeros(len(columns), len(labels)).scatter_(1, columns, chances.p).cpu()


def _promised(results: Results) -> Figures:
    """What `--precision 0.95` gives on the test rows; nothing if the model refuses it."""
    try:
        answers = results.decider.answer(results.cases, AnswerOptions(precision=0.95, top_k=1))
    except Refusal:
        return {}
    return {f"promised/{key}": value for key, value in results.task.score(answers, results.target).items()}
