"""A run's labelled rows as they would have arrived, one by one, at a model that has all the others.

New rows repeat old texts at some rate, and the archive answers those. A row of the user's own `val` or `test`
is simply looked up. One of the training files is answered by the other rows of its text, if there are any.
"""

from typing import Any

import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import Evidence
from hierloss._classifier.archive import RULED, Archive, Records
from hierloss._classifier.cases import Cases, cases_of
from hierloss._core.tensors import concatenated, taken
from hierloss._data.corpus import Corpus
from hierloss._data.splits import Split, joined

_AT_ONCE = 2**16  # rows


class Arrivals:
    """The archive of a corpus, and its rows' cases with and without it.

    Args:
        corpus: The archive is of its training files, with any rows that were split off from them.
        earlier: The archive of the model to start from, which fills in for the texts that are not here.
        judged: Rows that a model has not seen, and the probability that it gives each one's label.
    """

    def __init__(
        self, corpus: Corpus, earlier: Archive | None, judged: tuple[Split, Tensor] | None = None
    ) -> None:
        self._corpus, self._records, self.earlier = corpus, None, earlier
        source, tree, root = corpus.source, corpus.tree, corpus.tree.root
        archives = [earlier.where(earlier.nodes != root)] if earlier else []
        if source.rulings:
            if (inner := ~torch.isin(source.rulings[1], tree.labels)).any():
                raise ValueError(
                    f"data.rulings has the label {tree.decode(source.rulings[1][inner])[0]!r}, which no "
                    "training row has and which is no full code; give a full code"
                )
            rulings = [Archive.of_rulings(*source.rulings)]
        else:
            rulings = [x.where(x.agreement == RULED) for x in archives]
        archives = [x.where(x.agreement != RULED) for x in archives]
        if corpus.columns.kind == "text" and corpus.rows["train"]:
            self._records = records = _records_of(corpus, judged)
            decided = _is_reviewed(records.rows, corpus)
            archives.insert(
                0, records.archive.overruled(records.hashes[decided], records.rows.target[decided], root)
            )
        self.archive = Archive.first_of(*rulings, *archives) if rulings or archives else None

    def cases(self, cases: Cases, rows: Split, decider: Any) -> Cases:
        """With the answers that the archive would have given."""
        entries, at = decider.entries(rows.inputs, self._corpus.columns), self._places(rows)
        if not self._is_training_file(rows):
            return (cases.with_entries(entries) if entries else cases).clustered(rows.addresses)
        if not self._records:
            return cases.clustered(rows.keys)
        entries = entries.otherwise(taken(self._records.left_out, at), entries.agreement == RULED)
        is_new = entries.nodes == decider.root  # the same text may still come with other numbers
        return cases.with_entries(entries).clustered(rows.keys.where(is_new, torch.arange(len(at))))

    def of_new_texts(self, cases: Cases, rows: Split, decider: Any) -> Cases:
        """Those that stand for the rows which the archive will not know."""
        arrived = self.cases(cases, rows, decider)
        if not (self._records and self._is_training_file(rows)):
            return taken(arrived, arrived.recalled == decider.root)
        is_rare = self._records.is_rare[self._places(rows)] & (arrived.agreement != RULED)
        return taken(cases, is_rare).clustered(rows.keys[is_rare])

    def of_repeats(self, decider: Any) -> tuple[list[Evidence], float]:
        """The archive's answers to its own repeated rows, and the share of its rows that those are."""
        if not (records := self._records):
            return [], 0.0
        tree, parts, unruled = self._corpus.tree, [], 0
        for some in records.is_random.nonzero()[:, 0].split(_AT_ONCE):
            rows, nothing = records.rows.take(some), torch.zeros(len(some), 0)
            cases = cases_of(rows.inputs, nothing, nothing, self._corpus.columns, tree.root)
            cases = self.cases(cases._replace(target=rows.target), rows, decider)
            parts.append(taken(cases, (cases.recalled != tree.root) & (cases.agreement != RULED)))
            unruled += int((cases.agreement != RULED).sum())
        cases = concatenated(parts)
        nodes = cases.recalled[:, None].expand(-1, tree.height)
        correct = is_correct(tree, nodes, cases.target[:, None])
        evidence = Evidence(
            nodes, torch.full(nodes.shape, torch.nan), correct, promised(cases), cases.cluster, cases.mixed
        )
        return [evidence], len(nodes) / max(unruled, 1)

    def is_sample(self, rows: Split) -> Tensor:
        """The mask of the rows that were drawn to stand for new ones: the user's `val`, and the audits."""
        return _is_reviewed(rows, self._corpus) | (not self._is_training_file(rows))

    def _is_training_file(self, rows: Split) -> bool:
        return bool(torch.isin(rows.places[:1, 0], self._corpus.source.training_files).all())

    def _places(self, rows: Split) -> Tensor:
        return _find(rows, self._records.rows)[0] if self._records else torch.zeros(0)


def promised(cases: Cases) -> Tensor:
    """`Evidence.agreement`. A promise is about no row that is always flagged, and about no ruling."""
    is_outside = (cases.doubt > 0) | (cases.agreement == RULED)
    return cases.agreement.masked_fill(is_outside & cases.agreement.isfinite(), -1)


def _records_of(corpus: Corpus, judged: tuple[Split, Tensor] | None) -> Records:
    splits = corpus.source.splits
    rows = joined([splits[name] for name in ("train", "picked") if name in splits])
    order = rows.addresses.argsort()
    order = order[torch.isin(rows.target[order], corpus.tree.labels)]
    rows, p = rows.take(order), torch.full((len(order),), 0.5)
    if judged:  # a row that was only trained on gets the others' mean
        at, is_there = _find(judged[0], rows)
        p.fill_(judged[1].mean())[at[is_there]] = judged[1][is_there]
    return Records(rows, p, order < len(splits["train"].keys), corpus.tree.root)


def _is_reviewed(rows: Split, corpus: Corpus) -> Tensor:
    return torch.isin(rows.places[:, 0], corpus.source.workbooks)


def _find(rows: Split, among: Split) -> tuple[Tensor, Tensor]:
    """Where each row is `among` others that are in the order of their files, and whether it is there."""
    known, wanted = among.addresses, rows.addresses
    at = torch.searchsorted(known, wanted).clamp_max(len(known) - 1)
    return at, known[at] == wanted
