"""One training run, from files to a model folder."""

import math
import shlex
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from hierloss._classifier.model import Model
from hierloss._classifier.parts import key_of
from hierloss._report import write_report
from hierloss.encoders import _ENCODERS, TextEncoder
from hierloss.encoders._encoder import Encoder
from hierloss.methods import _METHODS
from hierloss.training._callbacks import BestEpoch
from hierloss.training._corpus import Corpus
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._fit import (
    Settings,
    build_encoder,
    build_method,
    build_module,
    build_trainer,
    read_corpus,
)
from hierloss.training._outputs import checkpoint_of, choose_folder, start_folder, write_json
from hierloss.training._results import Results
from hierloss.training._warm_start import WarmStart

say = rank_zero_only(print)


def train(settings: Settings) -> None:
    """Check everything, train, calibrate, test and save. Only the first process writes."""
    first = rank_zero_only.rank == 0  # type: ignore[attr-defined]
    folder = choose_folder(settings) if first else Path(settings["output_dir"] or "runs").expanduser()
    corpus = read_corpus(settings)
    data = CorpusDataModule(corpus, batch_size=settings["data"]["batch_size"], seed=settings["seed"])
    build_method(settings, 1, corpus.tree)  # so that its errors come before the encoder loads
    say(describe_corpus(corpus), flush=True)

    earlier = settings["start_from"] and Model.load(Path(settings["start_from"]).expanduser())
    encoder = _earlier_encoder(earlier, settings, corpus) if earlier else build_encoder(settings, corpus)
    method = build_method(
        _like(earlier, settings) if earlier else settings, encoder.out_features, corpus.tree
    )
    module, best = build_module(settings, encoder, method), BestEpoch(verbose=True)
    warm_start = [WarmStart(earlier.method, method)] if earlier else []
    for change in warm_start:
        say(change.describe())
    checkpoint = checkpoint_of(folder)
    trainer = build_trainer(settings, data, encoder, [best, *warm_start], checkpoint=checkpoint)

    if first:
        start_folder(folder, settings | {"output_dir": str(folder)})
        print(f"Training in {folder}.", flush=True)
    resume_from = checkpoint if settings["resume"] and checkpoint.exists() else None
    trainer.fit(module, data, ckpt_path=resume_from, weights_only=True)
    if not trainer.is_global_zero:
        return

    model = module.to(trainer.strategy.root_device)._model(data)
    model.save(folder / "model")
    results = Results(model, data)
    validation = {
        "val/tree_distance": best.history[best.epoch - 1]["val/tree_distance"],
        "best_epoch": best.epoch,
    }
    write_json(
        folder / "metrics.json",
        results.metrics() | {k: v for k, v in validation.items() if not math.isnan(v)},
    )
    source = settings["start_from"] or settings["encoder"].get("name", settings["encoder"]["kind"])
    write_report(folder / "report.html", results.findings(best, settings["method"]["name"], source))
    print(f"Kept epoch {best.epoch}.\n\n{results.summary()}\n\nReport: {folder / 'report.html'}")
    print(f"To code a file: hierloss predict {shlex.quote(str(folder / 'model'))} new.csv -o coded.csv")


def describe_corpus(corpus: Corpus) -> str:
    tree, rows = corpus.tree, ", ".join(f"{count:,} {split}" for split, count in corpus.rows.items())
    labels = f"{len(tree.labels):,} labels" + (" (internal nodes too)" if tree.internal_labels else "")
    lines = [f"Rows: {rows}. Tree: {len(tree):,} nodes, {labels}, height {tree.height}.", *corpus.notes]
    if tree.height == 1:
        lines.append(
            "The tree is flat. If the labels are codes, add data.taxonomy=FILE; "
            "if they are paths such as A/B, add data.taxonomy_options.sep=/."
        )
    return "\n".join(lines)


def _like(earlier: Model, settings: Settings) -> Settings:
    """The settings with the earlier model's method options, which its weights depend on."""
    if (name := key_of(earlier.method, _METHODS)) != settings["method"]["name"]:
        raise ValueError(f"start_from holds a model with method={name}; set the same")
    return settings | {"method": settings["method"] | earlier.method.options}


def _earlier_encoder(earlier: Model, settings: Settings, corpus: Corpus) -> Encoder:
    encoder, kind = earlier.encoder, key_of(earlier.encoder, _ENCODERS)
    if kind != settings["encoder"]["kind"]:
        raise ValueError(f"start_from holds a model with encoder={kind}; set the same")
    if isinstance(encoder, TextEncoder):
        encoder._set_frozen(settings["encoder"]["freeze"])
    elif earlier.columns.inputs != corpus.columns.inputs:
        raise ValueError(f"start_from was trained on other feature columns: {earlier.columns.inputs}")
    return encoder
