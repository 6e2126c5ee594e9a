"""What goes into a decider and what comes out of it: rows ready to be answered, and their answers."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._classifier.archive import RULED, Archive
from hierloss._core.tensors import concatenated, to_device
from hierloss._data.columns import Columns
from hierloss._data.inputs import Texts
from hierloss._data.splits import plain_text
from hierloss.encoders._encoder import device_of


class Reason(IntEnum):
    """What decided a row or, from `UNSURE` on, why it is flagged. The last that applies is given."""

    MODEL = 0
    WITHIN = 1
    ARCHIVE = 2
    RULING = 3
    UNSURE = 4
    ARCHIVE_UNSURE = 5
    UNFAMILIAR = 6
    NON_ANSWER = 7
    NO_MAIN_TEXT = 8
    NO_TEXT = 9

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Cases(NamedTuple):
    """Some rows, as a tensor for each thing that is known of them. The first two may be on a device."""

    features: Tensor
    signs: Tensor  # the encoder's `unfamiliarity`
    doubt: Tensor  # the `Reason` to flag the row for its input alone, or 0
    recalled: Tensor  # the node that the archive gives it, or the root
    agreement: Tensor  # that of this node, or inf
    mixed: Tensor  # whether the archive has several labels for the text
    within: Tensor  # the node that the answer must be at or under
    target: Tensor  # a node, or a set's labels `[rows, any]`; the root if it is not known
    cluster: Tensor  # as in `Evidence`

    def with_entries(self, entries: Archive) -> "Cases":
        """With what the archive says of each row. A ruling leaves no doubt."""
        doubt = self.doubt.maximum(entries.disputed * Reason.ARCHIVE_UNSURE) * (entries.agreement != RULED)
        return self._replace(
            doubt=doubt, recalled=entries.nodes, agreement=entries.agreement, mixed=entries.mixed
        )

    def clustered(self, keys: Tensor) -> "Cases":
        """With the rows of one key as a cluster."""
        _, groups, sizes = keys.unique(return_inverse=True, return_counts=True)
        return self._replace(cluster=sizes[groups])


class Answers(NamedTuple):
    """What a model says of some rows, as tensors with an entry for each."""

    nodes: Tensor  # for sets `[rows, k]`: the most specific nodes, the likeliest first, and then roots
    confidence: Tensor  # of each; NaN for the root
    reason: Tensor  # a `Reason`
    top_nodes: Tensor  # [rows, k]: the likeliest labels
    top_confidence: Tensor
    sureness: Tensor  # the probability of the likeliest label
    probabilities: Tensor  # if asked for in a tree: those of exactly the root and of each node of level 1

    @property
    def flagged(self) -> Tensor:
        return self.reason >= Reason.UNSURE

    @staticmethod
    def joined(parts: Sequence["Answers"]) -> "Answers":
        """The rows of all parts, on the CPU."""
        if parts[0].nodes.ndim == 1:
            return concatenated(parts)
        width = max(part.nodes.shape[1] for part in parts)

        def padded(part: Answers) -> Answers:
            more = (0, width - part.nodes.shape[1])
            confidence = F.pad(part.confidence, more, value=torch.nan)
            return part._replace(nodes=F.pad(part.nodes, more), confidence=confidence)

        return concatenated(list(map(padded, parts)))


def cases_of(inputs: Any, features: Tensor, signs: Tensor, columns: Columns, root: int) -> Cases:
    """The cases of these rows, without the archive, and with the root as their `within` and `target`."""
    roots = torch.full((len(features),), root)
    doubt = torch.zeros_like(roots)
    if columns.kind == "text":
        doubt = _doubts(Texts.of(inputs), columns)
    elif columns.allows_gaps and isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        doubt = torch.from_numpy(np.isnan(inputs).all(1)) * Reason.NO_TEXT
    return Cases(
        features, signs, doubt, roots, roots + torch.inf, roots < 0, roots, roots, torch.ones_like(roots)
    )


def in_batches(method: Any, *columns: Tensor, whole: bool = False) -> Sequence[tuple[Tensor, ...]]:
    """Rows on the method's device, in batches whose scores take little memory, even if they are `whole`."""
    width = len(method.tree) if whole else min(len(method.tree), 256 * method.scored_labels)
    rows, device = min(1024, max(16, 2**24 // width)), device_of(method)
    return list(zip(*(to_device(column, device).split(rows) for column in columns), strict=True))


def _doubts(texts: Texts, columns: Columns) -> Tensor:
    def key(text: str) -> str:
        return plain_text(text) or text  # so that "?" is not "-"

    def doubt(text: str, main: str) -> int:
        if not main:
            return Reason.NO_MAIN_TEXT if text else Reason.NO_TEXT
        return Reason.NON_ANSWER if listed and key(main) in listed else 0

    listed = set(map(key, columns.non_answers))
    return torch.tensor(list(map(doubt, texts, texts.column(columns.main))), dtype=torch.long)
