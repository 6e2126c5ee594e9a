"""One training run, from rows to a saved model."""

import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.decider import APPROXIMATE
from hierloss._data.corpus import Corpus, read_source
from hierloss._settings import Settings
from hierloss._tables.spelling import printable
from hierloss._upgrade import is_before_format_5, upgraded_run
from hierloss.encoders._own import encoder_key
from hierloss.methods._keys import method_key
from hierloss.training._features import FeatureStore
from hierloss.training._folder import RunFolder
from hierloss.training._plan import Plan, choose_folds, input_kind, make_plan
from hierloss.training._results import model_and_results
from hierloss.training._stages import build_body, train_stages, with_views
from hierloss.training._start import Start
from hierloss.training._trainer import build_trainer, describe_device, is_first_process, quietly


def train(settings: Settings, *, verbose: bool = True) -> Classifier:
    """Read, plan, build, train, calibrate, score and save. Only the first process prints and writes."""
    first = is_first_process(settings)
    say = _say if verbose and first else lambda text: None
    with quietly(), RunFolder(settings, first=first).claimed() as folder:
        corpus, plan, start = read_and_plan(settings, folder.resumed_config)
        earlier_scores = start.scores(corpus, plan) if start and first else {}
        say(corpus.describe())
        if start:
            say(start.describe())

        store = FeatureStore(corpus, settings.cache_dir, settings.cache_gb)
        encoder = (start and start.encoder(plan, store)) or with_views(build_body(plan, store), plan, store)
        plan = plan.as_built(encoder)
        trainer = build_trainer(
            plan, corpus, folder=folder.path_given, checkpoint=folder.checkpoint, verbose=verbose
        )
        corpus.notes.extend(remarks := encoder.remarks_on(store.inputs("train")))
        say("\n".join([*remarks, plan.describe(), describe_device(trainer), folder.begin(plan.record)]))

        module, folds = train_stages(
            plan,
            store,
            encoder,
            trainer,
            callbacks=start.callbacks() if start else (),
            resume_from=folder.resume_from,
            say=say if verbose else None,
        )
        model, results = model_and_results(
            encoder, module, store, folds, start.archive(corpus) if start else None
        )
        if results:
            results.earlier = earlier_scores
            model.metrics = results.metrics()
        folder.finish(model, partial(results.write_report, plan=plan, start=start) if results else None)
        for logger in trainer.loggers:
            logger.log_metrics(model.metrics, trainer.global_step)
            logger.finalize("success")

        say(results.summary() if results else "There are no coded rows to score it on.")
        if start and (comparison := start.compare_shares(model)):
            say(f"\n{comparison}")
        if model.decider.approximate:
            say(f"\n{APPROXIMATE}")
        if settings.output_dir:
            say(_next_steps(folder.path, model))
        if results and first:
            results.warn_if_useless()
    return model


def read_and_plan(settings: Settings, resumed_config: str = "") -> tuple[Corpus, Plan, Start | None]:
    """`resumed_config` is the config.yaml of the run that is to go on, if there is one."""
    settings, split = upgraded_run(resumed_config, settings)
    earlier = Start.open(settings)
    source = read_source(settings.data, input_kind(settings), earlier.columns if earlier else None)
    source = source._replace(origin=source.origin.including(settings.start_from))
    start = Start(earlier, source) if earlier else None
    warm = bool(start and start.is_warm)
    is_old = is_before_format_5(resumed_config)
    folds, note = choose_folds(settings, source, warm=warm, any_size=is_old)
    source.notes.extend(filter(None, [note]))
    # A run that starts afresh may validate on rows that the earlier model has seen.
    seen = earlier.trained_on if earlier and (warm or folds) else None
    corpus = split(source, settings.data, earlier=seen, folds=folds)
    return corpus, make_plan(settings, corpus, earlier, warm=warm, frozen_first=not is_old), start


def _say(text: str) -> None:
    """Users' texts need not fit the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _next_steps(folder: Path, model: Classifier) -> str:
    report = f"\nReport: {folder / 'report.html'}\n" if model.metrics else "\n"
    keys = {"encoder": encoder_key(model.encoder), "method": method_key(model.method)}
    if own := "".join(f", {part}=…" for part, key in keys.items() if key == "own"):
        return f"{report}To use it again: hierloss.Classifier.load({str(folder / 'model')!r}{own})"
    command = ["hierloss", "predict", str(folder / "model"), "new.csv", "-o", "coded.csv"]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return f"{report}To code a file: {join(command)}"
