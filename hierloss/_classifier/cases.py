"""What goes into a decider and what comes out of it: rows ready to be answered, and their answers."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._classifier.archive import Archive, hash_texts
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
    UNSURE = 3
    ARCHIVE_UNSURE = 4
    UNFAMILIAR = 5
    NON_ANSWER = 6
    NO_MAIN_TEXT = 7
    NO_TEXT = 8

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Cases(NamedTuple):
    """Some rows, as a tensor for each thing that is known of them. The first two may be on a device."""

    features: Tensor
    signs: Tensor  # the encoder's `unfamiliarity`
    doubt: Tensor  # the `Reason` to flag the row for its input alone, or 0
    recalled: Tensor  # the node that the archive gives it, or the root
    agreement: Tensor  # that of this node, or inf
    within: Tensor  # the node that the answer must be at or under
    target: Tensor  # a node, or a set `[rows, n - 1]`; the root if it is not known


class Answers(NamedTuple):
    """What a model says of some rows, as tensors with an entry for each."""

    nodes: Tensor  # for sets `[rows, k]`: the most specific nodes, the likeliest first, and then roots
    confidence: Tensor  # of each; NaN for the root
    reason: Tensor  # a `Reason`
    top_nodes: Tensor  # [rows, k]: the likeliest labels
    top_confidence: Tensor
    sureness: Tensor  # the probability of the likeliest label
    # If asked for. In a tree, those of exactly the root and of each node of level 1; for sets, every node's.
    probabilities: Tensor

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


def cases_of(
    inputs: Any, features: Tensor, signs: Tensor, columns: Columns, root: int, archive: Archive | None = None
) -> Cases:
    """The cases of these rows, with the root as their `within` and their `target`."""
    roots = torch.full((len(features),), root)
    recalled = archive.recall(hash_texts(inputs), root) if archive else (roots, roots + torch.inf)
    doubt = torch.zeros_like(roots)
    if columns.kind == "text":
        doubt = _doubts(Texts.of(inputs), columns)
    elif columns.allows_gaps and isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        doubt = torch.from_numpy(np.isnan(inputs).all(1)) * Reason.NO_TEXT
    return Cases(features, signs, doubt, *recalled, roots, roots)


def in_batches(method: Any, *columns: Tensor) -> Sequence[tuple[Tensor, ...]]:
    """Rows on the method's device, in batches whose scores take little memory."""
    width = getattr(method.tree, "num_scores", len(method.tree))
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
