"""One training run, from rows to a saved model."""

import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import lightning as L

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.job import APPROXIMATE
from hierloss._classifier.parts import encoder_key
from hierloss._data.corpus import Corpus, read_source, split_corpus
from hierloss._data.sets import read_set_corpus
from hierloss._report import write_report
from hierloss._settings import FileData, Settings, TextEncoderSettings
from hierloss._tables.spelling import printable
from hierloss.encoders import Encoder
from hierloss.encoders._views import body_of
from hierloss.training._calibrate import calibrated
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._findings import findings_of
from hierloss.training._folder import RunFolder
from hierloss.training._folds import count_folds, train_folds
from hierloss.training._head_first import train_head_first, wants_head_first
from hierloss.training._recipe import (
    RecipeModule,
    build_encoder,
    check_method,
    for_taxonomy_alone,
    input_kind,
    remarks_on,
)
from hierloss.training._results import Results
from hierloss.training._set_module import SetModule
from hierloss.training._set_recipe import (
    build_set_encoder,
    calibrate_on_a_copy,
    check_set_settings,
    trains_on_all,
    with_all_rows,
    with_set_defaults,
)
from hierloss.training._set_results import SetResults
from hierloss.training._start import Start
from hierloss.training._trainer import build_trainer, describe_device, fit_for, is_first_process, quietly

Say = Callable[[str], None]


def train(settings: Settings, *, verbose: bool = True) -> Classifier:
    """Read and check the rows, train, calibrate, test and save. Only the first process prints and writes."""
    first = is_first_process(settings)
    say = _say if verbose and first else lambda text: None
    with quietly(), RunFolder(settings, first=first).claimed() as folder:
        run = _train_sets if settings.data.has_sets else _train_tree
        model, results, trainer = run(settings, folder, say, verbose=verbose, first=first)
        for logger in trainer.loggers:
            logger.log_metrics(model.metrics, trainer.global_step)
            logger.finalize("success")
        say(results.summary() if results else "There are no coded rows to score it on.")
        if model.memory.approximate:
            say(f"\n{APPROXIMATE}")
        if settings.output_dir:
            say(_next_steps(folder.path, model))
        if results and first:
            results.warn_if_useless()
    return model


def _train_tree(
    settings: Settings, folder: RunFolder, say: Say, *, verbose: bool, first: bool
) -> tuple[Classifier, Results | SetResults | None, L.Trainer]:
    if folder.resumes_format_1 and isinstance(text := settings.encoder, TextEncoderSettings):
        settings = replace(settings, encoder=replace(text, **folder.format_1_encoder))
    corpus, start = _read(settings, by_position=folder.resumes_format_1)
    settings = for_taxonomy_alone(corpus, start.adapt(settings) if start else settings)
    check_method(settings.method, corpus)
    earlier_scores = start.scores(corpus, settings.trainer) if start and first else {}
    say(corpus.describe())

    data = CorpusDataModule(corpus, settings.data.batch_size, settings)
    encoder = build_encoder(settings, data, start.warm if start else None)
    if start:
        say(start.describe())
    trainer = _begin(settings, data, encoder, folder, say, verbose=verbose)
    model, results = fit_model(
        settings,
        data,
        encoder,
        trainer,
        start=start,
        resume_from=folder.resume_from,
        say=say if verbose else None,
    )
    if results:
        results.earlier = earlier_scores
        model.metrics = results.metrics()
    folder.finish(
        model, (lambda file: write_report(file, findings_of(results, settings, start))) if results else None
    )
    return model, results, trainer


def _train_sets(
    settings: Settings, folder: RunFolder, say: Say, *, verbose: bool, first: bool
) -> tuple[Classifier, Results | SetResults | None, L.Trainer]:
    assert isinstance(settings.data, FileData)
    check_set_settings(settings)
    corpus = read_set_corpus(settings.data, input_kind(settings))
    settings = with_set_defaults(corpus, settings)
    say(corpus.describe())

    on_all = trains_on_all(settings, corpus)
    data = CorpusDataModule(with_all_rows(corpus) if on_all else corpus, settings.data.batch_size, settings)
    encoder, calibration, distance = build_set_encoder(settings, data), None, None
    trainer = _begin(settings, data, encoder, folder, say, verbose=verbose)
    if on_all:
        say("A shorter run calibrates on the validation rows, and the model then trains on those too.")
        calibration, distance = calibrate_on_a_copy(settings, corpus)
    module = SetModule(settings, data, encoder)
    module.best.verbose = verbose
    fit_for(settings.trainer.max_epochs or module.epochs, trainer, module, data, folder.resume_from)
    model = module.to(trainer.strategy.root_device).classifier(data, calibration)
    module.best.distance = module.best.distance if distance is None else distance
    results = SetResults(model, data, module.best)
    model.metrics = results.metrics()
    folder.finish(model, results.write_report)
    return model, results, trainer


def _begin(
    settings: Settings,
    data: CorpusDataModule,
    encoder: Encoder,
    folder: RunFolder,
    say: Say,
    *,
    verbose: bool,
) -> L.Trainer:
    """Say how the encoder reads the rows, build the trainer, and only then write to the folder."""
    for remark in remarks_on(encoder, data.corpus):
        data.corpus.notes.append(remark)
        say(remark)
    trainer = build_trainer(settings, data, checkpoint=folder.checkpoint, verbose=verbose)
    say(describe_device(trainer))
    say(folder.begin())
    return trainer


def fit_model(
    settings: Settings,
    data: CorpusDataModule,
    encoder: Encoder,
    trainer: L.Trainer,
    *,
    start: Start | None = None,
    resume_from: Path | None = None,
    say: Say | None = None,
) -> tuple[Classifier, Results | None]:
    """Train any folds, and then the model. It has results if there are rows to score it on."""
    corpus, folds = data.corpus, None
    if corpus.fold_count:
        folds = train_folds(settings, data, body_of(encoder), say or (lambda text: None))
    module = RecipeModule(
        settings, data, encoder, start.warm if start else None, epochs=folds.epochs if folds else None
    )
    module.best.verbose = say is not None
    for name, values in folds.tuned.items() if folds else ():
        module.get_buffer(name).copy_(values)
    if not (start or resume_from) and wants_head_first(settings, corpus, encoder):
        train_head_first(settings, data, module, encoder)
        if say:
            say(f"Epoch 0, with the encoder frozen: validation tree distance {module.best.distance:.3f}")
    fit_for(settings.trainer.max_epochs or module.epochs, trainer, module, data, resume_from)

    module.to(trainer.strategy.root_device)
    earlier = start.archive(corpus) if start else None
    model = calibrated(
        encoder, module.method, data, out_of_fold=folds.unseen if folds else None, earlier=earlier
    )
    is_scored = folds or corpus.rows["validation"] or corpus.rows["test"]
    return model, Results(model, data, module.best, folds) if is_scored else None


def _read(settings: Settings, *, by_position: bool) -> tuple[Corpus, Start | None]:
    source = read_source(settings.data, input_kind(settings))
    start = Start(settings, source) if settings.start_from is not None else None
    if start:  # a text that said nothing then says nothing now
        listed = [*start.model.columns.non_answers, *source.columns.non_answers]
        source = source._replace(columns=source.columns._replace(non_answers=list(dict.fromkeys(listed))))
    folds, note = (0, None) if by_position else count_folds(settings, warm=bool(start and start.warm))
    if note and "train" in source.splits:
        source.notes.append(note)
    # A run that starts afresh may validate on rows that the earlier model has seen.
    seen = start.model.trained_on if start and (start.warm or folds) else None
    return split_corpus(source, settings.data, earlier=seen, by_position=by_position, folds=folds), start


def _say(text: str) -> None:
    """Users' texts need not fit the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _next_steps(folder: Path, model: Classifier) -> str:
    report = f"\nReport: {folder / 'report.html'}\n" if model.metrics else "\n"
    if encoder_key(model.encoder) == "own":
        return report + f"To use it again: hierloss.Classifier.load({str(folder / 'model')!r}, encoder=…)"
    command = ["hierloss", "predict", str(folder / "model"), "new.csv", "-o", "coded.csv"]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return f"{report}To code a file: {join(command)}"
