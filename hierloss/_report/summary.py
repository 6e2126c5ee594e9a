"""The page for a month's rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hierloss._core.hierarchy import Hierarchy
from hierloss._report.page import write_page


class Count(NamedTuple):
    """The rows under one node of level 1. What is None needs validation rows that the model lacks."""

    node: int
    coded: int  # that are not flagged
    estimate: float  # of all that truly belong there
    low: float | None
    high: float | None
    usual: float | None  # its share of the validation rows


@dataclass(frozen=True, kw_only=True)
class Month:
    """What became of one file."""

    tree: Hierarchy
    file: str
    rows: int
    with_text: int
    coded: int
    recalled: int  # of the coded rows, those that the archive decided
    precision: float  # 0 if none was asked for
    expected: float | None  # the share of the validation rows that would not be flagged
    approximate: bool  # whether those were answered by the folds' models
    reasons: dict[str, int]  # the flagged rows
    counts: list[Count]  # the largest first
    warnings: list[str]  # how the rows are unlike the validation rows


def write_summary(path: str | Path, month: Month) -> None:
    """Write the page, whole or not at all."""
    write_page(path, "summary.html", month.tree, month=month)
