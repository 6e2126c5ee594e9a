"""One training run, from rows to a saved model."""

import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.parts import encoder_key
from hierloss._data.corpus import read_corpus
from hierloss._settings import Settings, TextEncoderSettings
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._folder import RunFolder
from hierloss.training._recipe import (
    RecipeModule,
    build_encoder,
    check_method,
    for_taxonomy_alone,
    input_kind,
    remarks_on,
)
from hierloss.training._results import Results
from hierloss.training._trainer import build_trainer, is_first_process, quietly


def train(settings: Settings, *, verbose: bool = True) -> Classifier:
    """Read and check the rows, train, calibrate, test and save. Only the first process prints and writes."""
    first = is_first_process(settings)
    say = _say if verbose and first else lambda text: None
    with quietly(), RunFolder(settings, first=first).claimed() as folder:
        earlier = _earlier_model(settings)
        if folder.resumes_format_1 and isinstance(text := settings.encoder, TextEncoderSettings):
            settings = replace(settings, encoder=replace(text, **folder.format_1_encoder))
        seen = earlier.trained_on if earlier else None
        corpus = read_corpus(
            settings.data, input_kind(settings), earlier=seen, by_position=folder.resumes_format_1
        )
        settings = for_taxonomy_alone(corpus, settings)
        check_method(settings.method, corpus)
        say(corpus.describe())

        data = CorpusDataModule(corpus, settings.data.batch_size, settings)
        encoder = build_encoder(settings, data, earlier)
        for remark in remarks_on(encoder, corpus):
            corpus.notes.append(remark)
            say(remark)
        module = RecipeModule(settings, data, encoder, earlier)
        module.best.verbose = verbose
        if module.warm_start:
            say(module.warm_start.describe())

        trainer = build_trainer(settings, data, encoder, checkpoint=folder.checkpoint, verbose=verbose)
        say(folder.begin())
        trainer.fit(module, data, ckpt_path=folder.resume_from, weights_only=True)

        model = module.to(trainer.strategy.root_device).classifier(data)
        scored = corpus.rows["validation"] or corpus.rows["test"]
        results = Results(model, data, module.best) if scored else None
        model.metrics = results.metrics() if results else {}
        folder.finish(model, partial(results.findings, settings) if results else None)
        for logger in trainer.loggers:
            logger.log_metrics(model.metrics, trainer.global_step)
            logger.finalize("success")
        say(results.summary() if results else "There are no coded rows to score it on.")
        if settings.output_dir:
            say(_next_steps(folder.path, model))
        if results and first:
            results.warn_if_useless()
    return model


def _say(text: str) -> None:
    """Users' texts need not fit the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _earlier_model(settings: Settings) -> Classifier | None:
    if settings.start_from is None:
        return None
    own = settings.given_encoder if settings.encoder.kind == "own" else None
    return Classifier.load(settings.start_from, device="cpu", encoder=own)


def _next_steps(folder: Path, model: Classifier) -> str:
    report = f"\nReport: {folder / 'report.html'}\n" if model.metrics else "\n"
    if encoder_key(model.encoder) == "own":
        return report + f"To use it again: hierloss.Classifier.load({str(folder / 'model')!r}, encoder=…)"
    command = ["hierloss", "predict", str(folder / "model"), "new.csv", "-o", "coded.csv"]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return f"{report}To code a file: {join(command)}"
