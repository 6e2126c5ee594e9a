"""`hierloss check`: an archive's rows that cannot be trained on, and its labels that are likely wrong."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import as_names
from hierloss._data.reviewed import SHEET_COLUMNS
from hierloss._data.unusable import Problems, find_problems, labelled_rows
from hierloss._settings import Settings, TextData, taxonomy_settings
from hierloss._tables.reading import read_table
from hierloss._tables.table import Table, frame_table
from hierloss._taxonomies.taxonomy import read_taxonomy


def check(
    table: Any,
    *,
    text: str | Sequence[str] = TextData.text,
    label: str | Sequence[str] = TextData.label,
    taxonomy: str | PathLike[str] | Hierarchy | None = None,
    taxonomy_options: Any = None,
    suspects: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """The rows with a problem, as `hierloss check` finds them: their `line`, the `problem` and the `reason`.

    Args:
        table: Labelled rows: a file, or a DataFrame, whose rows count from 1.
        text: As for `hierloss.fit`, and so are the next three.
        suspects: Also list the labels that are likely wrong, the likeliest first, each with a `suggestion`
            and the `probability` that a model which has not seen the row gives to its label.
        **options: Other keywords of `hierloss.fit` for that model, such as `encoder`. Any imply `suspects`.
    """
    reading, texts, labels = taxonomy_settings(taxonomy_options), as_names(text), as_names(label)
    if isinstance(table, pd.DataFrame):
        cells = frame_table(table, "the table", np.arange(1, len(table) + 1), texts + labels + SHEET_COLUMNS)
        cells = cells.take(np.flatnonzero(table.notna().any(axis=1)))
    else:
        cells = read_table(table, expect=labels + texts)
    file = None if isinstance(taxonomy, Hierarchy | None) else read_taxonomy(taxonomy, reading)
    tree: Any = file.tree if file else taxonomy
    cells, written = labelled_rows(cells, labels, reading.sep)
    has_text = text != TextData.text or cells.find(TextData.text)
    found = find_problems(
        written,
        cells.texts(texts) if has_text else None,
        tree,
        file.retired if file else {},
    )
    if suspects or options:
        from hierloss.training._fit import settings_of

        rows = {"train": table, "text": text, "label": label, "taxonomy": taxonomy}
        found = with_suspects(found, cells, settings_of(**rows, taxonomy_options=taxonomy_options, **options))
    return found.found


def with_suspects(
    problems: Problems, table: Table, settings: Settings, say: Callable[[str], None] = lambda text: None
) -> Problems:
    """The suspects of the `table` that `settings` train on, and then its other problems."""
    from hierloss.training._suspects import rank_suspects

    suspects = rank_suspects(settings, say)
    others = ~problems.found.line.isin(suspects.line).to_numpy()
    rows = np.concatenate([np.searchsorted(table.lines, suspects.line), problems.rows[others]])
    return Problems(rows, pd.concat([suspects, problems.found[others]], ignore_index=True))
