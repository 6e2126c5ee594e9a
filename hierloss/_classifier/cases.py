"""Rows ready to be answered: their features, and what their texts and the archive say of them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hierloss._classifier.archive import Archive, hash_texts
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import Columns
from hierloss._data.labels import Labels
from hierloss._data.records import main_text
from hierloss._data.splits import plain_text
from hierloss._data.targets import encode_labels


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
    signs: Tensor  # for `Familiarity`
    doubt: Tensor  # the `Reason` to flag the row for its text alone, or 0
    recalled: Tensor  # the node that the archive gives it, or the root
    agreement: Tensor  # that of this node, or inf
    within: Tensor  # the node that the answer must be at or under
    target: Tensor  # the root if it is not known


def cases_of(
    inputs: Any,
    features: Tensor,
    signs: Tensor,
    columns: Columns,
    root: int,
    archive: Archive | None = None,
) -> Cases:
    """The cases of these rows, with the root as their `within` and their `target`."""
    none = torch.zeros(len(features), dtype=torch.long)
    doubt = _doubts(inputs, columns) if columns.kind == "text" else none
    roots = none + root
    recalled = archive.recall(hash_texts(inputs), root) if archive else (roots, none + torch.inf)
    return Cases(features, signs, doubt, *recalled, roots, roots)


def encode_within(labels: Labels, tree: Hierarchy) -> Tensor:
    """The node that each row's cell names; the root for an empty one."""
    rows = np.flatnonzero(np.array([label not in ("", ()) for label in labels.distinct], bool)[labels.index])
    nodes = torch.full((len(labels),), tree.root)
    nodes[rows] = encode_labels(labels.take(rows), tree)
    return nodes


def _doubts(texts: Sequence[str], columns: Columns) -> Tensor:
    def key(text: str) -> str:
        return plain_text(text) or text  # so that "?" is not "-"

    def doubt(text: str) -> int:
        if not (main := main_text(text, columns.main)):
            return Reason.NO_MAIN_TEXT if text else Reason.NO_TEXT
        return Reason.NON_ANSWER if listed and key(main) in listed else 0

    listed = set(map(key, columns.non_answers))
    return torch.tensor(list(map(doubt, texts)), dtype=torch.long)
