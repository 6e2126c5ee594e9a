"""A trained encoder and method into a `Classifier`."""

from typing import NamedTuple

import torch
from torch import Tensor

from hierloss._calibration.calibrator import Calibrator
from hierloss._classifier.archive import Archive
from hierloss._classifier.calibrating import familiarity_of, fit_confidence, tune, usual_of
from hierloss._classifier.cases import Cases, cases_of
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.familiarity import signs_of
from hierloss._classifier.judge import Judge
from hierloss._classifier.memory import Memory
from hierloss._core.tensors import concatenated, taken
from hierloss._data import splits
from hierloss._data.corpus import Corpus
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import device_of
from hierloss.methods import Method
from hierloss.training._datamodule import CorpusDataModule

_UNCHECKED_SCALE = 2.0  # on the logits of a model of titles alone; about right on three taxonomies
# Softer logits let more of a row's rival labels count against its answer. On naics that halves the mistakes
# among the surest rows, which are those that a promise rests on.
_SOFTNESS = 0.75


class Unseen(NamedTuple):
    """Labelled rows, and a method that was not trained on them."""

    method: Method
    cases: Cases
    rows: splits.Split
    typical: int  # how many of the first rows are answered by a method that trained as long as the final one


def cases_in(encoder: Encoder, data: CorpusDataModule, split: str, archive: Archive | None) -> Cases:
    """The archive holds the rows that were split off too, so it answers only the user's own splits."""
    corpus, (inputs, target, *_) = data.corpus, data.corpus.splits[split]
    archive = archive if corpus.was_given(split) else None
    features = data.features(encoder, split)
    signs = signs_of(encoder, inputs, features)
    cases = cases_of(inputs, features, signs, corpus.columns, corpus.tree.root, archive)
    return cases._replace(target=target)


@torch.no_grad()
def calibrated(
    encoder: Encoder,
    method: Method,
    data: CorpusDataModule,
    *,
    out_of_fold: Unseen | None = None,
    earlier: Archive | None = None,
) -> Classifier:
    """Tuned and calibrated on `data`'s validation rows, or on its training rows `out_of_fold`."""
    corpus, calibrator = data.corpus, Calibrator(method.tree, method.tree.labels).to(device_of(method))
    memory = Memory(_archive(corpus, earlier), softness=_SOFTNESS, trained_on_all=out_of_fold is not None)
    model = Classifier(encoder, method, calibrator, corpus.columns, corpus.trained_on, memory)
    if not (out_of_fold or corpus.has_tuning_rows):
        calibrator.logit_scale.fill_(_UNCHECKED_SCALE)
        return model

    final = Judge(method, calibrator, memory)
    if out_of_fold:
        tuner, tuning = Judge(out_of_fold.method, calibrator, memory), out_of_fold.cases
    else:
        tuner, tuning = final, cases_in(encoder, data, "tuning", memory.archive)
    tune(tuner, tuning)
    typical = taken(tuning, slice(out_of_fold.typical if out_of_fold else None))
    memory.familiarity = familiarity_of(tuner.method, typical, of_texts=corpus.columns.kind == "text")
    if out_of_fold and not corpus.was_given("held_out"):
        memory.approximate, usual = True, tuning
        distinct = taken(tuning, splits.first_of_each(out_of_fold.rows.keys))  # repeats are no more evidence
        voucher, calibrator.evidence = tuner, [tuner.observe(distinct)] * 2
    else:
        voucher, held_out = final, cases_in(encoder, data, "held_out", memory.archive)
        calibrator.evidence = [tuner.observe(tuning), final.observe(held_out)]
        usual = held_out if out_of_fold else concatenated([tuning, held_out])
    memory.unchecked = _unchecked(corpus, usual.target)
    fit_confidence(tuner, tuning)
    memory.usual = usual_of(voucher, usual)
    return model


def _unchecked(corpus: Corpus, validated: Tensor) -> Tensor | None:
    """The nodes that tell the parts of a split code apart, unless a validation row is under them."""
    if not corpus.source.choices:
        return None
    ancestors = corpus.tree.ancestors
    paths = (ancestors[list(parts)] for parts in corpus.source.choices)
    nodes = torch.cat([each[:, (each != each[0]).any(0)].flatten() for each in paths]).unique()
    return nodes[~torch.isin(nodes, ancestors[validated])]


def _archive(corpus: Corpus, earlier: Archive | None) -> Archive | None:
    """Of the user's training files, with any rows that were split off from them."""
    coded = [rows for name, rows in corpus.source.splits.items() if name in ("train", "picked")]
    if corpus.columns.kind != "text" or not corpus.rows["train"]:
        return None
    rows = splits.joined(coded)
    rows = rows.where(torch.isin(rows.target, corpus.tree.labels))
    return Archive.of(rows.inputs, rows.target, corpus.tree.root, earlier)
