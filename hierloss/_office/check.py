"""`hierloss check`: an archive's rows that cannot be trained on, and its labels that are likely wrong."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hierloss._core.graph import LabelGraph, coded_name
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import join_path
from hierloss._data.columns import Columns, as_names, is_review
from hierloss._data.gather import open_taxonomy
from hierloss._data.labels import Labels, path_of
from hierloss._data.rows import SHEET_COLUMNS, as_frame, labels_in, read_review
from hierloss._data.splits import plain_text
from hierloss._data.targets import LabelReader
from hierloss._settings import FileData, Settings, TextData, taxonomy_settings
from hierloss._tables.reading import read_table
from hierloss._tables.spelling import fold, quote_all
from hierloss._tables.table import Table, frame_table

_HINTS = 200  # the unknown labels that get the hint of a similar name
_FOLDS = 4
_DOUBTFUL = 0.05  # the probability of its label below which a row is a suspect
_WORTH_SUGGESTING = 0.1


class Problems(NamedTuple):
    """What was found in a table."""

    table: Table  # the rows that were checked; of a review workbook, the lines that have a final code
    found: pd.DataFrame  # for each row that has a problem: its `line`, its `problem` and the `reason`
    notes: list[str]  # how the taxonomy was read, and what could not be checked


def check(
    table: Any,
    *,
    text: str | Sequence[str] | None = None,
    label: str | Sequence[str] = "label",
    taxonomy: str | PathLike[str] | Hierarchy | LabelGraph | None = None,
    taxonomy_options: Any = None,
    label_sep: str | None = None,
    graph: bool = False,
    suspects: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """The rows with a problem, as `hierloss check` finds them: their `line`, the `problem` and the `reason`.

    Args:
        table: Labelled rows: a file, or a DataFrame, whose rows count from 1.
        text: As for `hierloss.fit`, and so are the next five.
        suspects: Also list the labels that are likely wrong, the likeliest first, each with a `suggestion`
            and the `probability` that a model which has not seen the row gives to its label.
        **options: Other keywords of `hierloss.fit` for that model, such as `encoder`. Any imply `suspects`.
    """
    table, names = as_frame(table), as_names(label) + as_names(text or "text")
    given: dict[str, Any] = {
        "text": text,
        "label": label,
        "taxonomy": taxonomy,
        "label_sep": label_sep,
        "graph": graph,
    }
    data, settings = TextData(**given, taxonomy_options=taxonomy_settings(taxonomy_options)), None
    if isinstance(table, pd.DataFrame):
        cells = frame_table(table, "the table", np.arange(1, len(table) + 1), names + SHEET_COLUMNS)
        cells = cells.take(np.flatnonzero(table.notna().any(axis=1)))
    else:
        cells = read_table(table, expect=names)
    if suspects or options:
        from hierloss.training._fit import settings_of

        settings = settings_of(train=table, **given, taxonomy_options=taxonomy_options, **options)
    return find_problems(cells, data, settings).found


def find_problems(
    table: Table, data: FileData, settings: Settings | None, say: Callable[[str], None] | None = None
) -> Problems:
    """`data` says how to read the table. With the `settings` of a model of it, its suspects come first."""
    text, sep = getattr(data, "text", None), data.taxonomy_options.sep
    columns = Columns(
        None, as_names(data.label or "label"), "text", sep, sets=data.has_sets, label_sep=data.label_sep
    )
    if is_review(table):
        filled, labels, *_ = read_review(table, data.label_sep)
        table = table.take(filled)
    else:
        labels = labels_in(table, columns.label, columns)
    tree, taxonomy = open_taxonomy(data.taxonomy, data.taxonomy_options, columns, [labels])
    notes, texts = [taxonomy.description] if taxonomy else [], None
    if text not in (None, "text") or table.find("text"):
        texts = table.texts(as_names(text or "text"))
    else:
        notes.append("There is no column 'text', so only the labels are checked; --text names another.")
    found = _unusable(labels, texts, LabelReader(tree, columns), taxonomy.retired if taxonomy else {})
    if settings:
        suspects = _suspects(settings, say)
        found = pd.concat([suspects, found[~found.line.isin(suspects.line)]], ignore_index=True)
    return Problems(table, found, notes)


def _unusable(
    labels: Labels, texts: list[str] | None, reader: LabelReader, retired: Mapping[str, str]
) -> pd.DataFrame:
    """The rows that training would refuse, leave out or be confused by."""
    (members, rows), check = reader.members(labels), reader.check([labels], retired)
    faults = {}
    for at, (label, kind) in enumerate(check.kinds.items()):
        problem = kind.removeprefix("with ") if " " in kind else f"{kind} label"
        faults[label] = problem, check.reason(label, with_hint=at < _HINTS)
    found: dict[int, tuple[str, str]] = {}
    meant = [
        dict[str, str]() for _ in range(len(labels))
    ]  # each row's labels as they are spelt, by their node
    for row, at in zip(rows.tolist(), members.index.tolist(), strict=True):
        if (label := members.distinct[at]) in faults:
            found.setdefault(row, faults[label])
        else:
            spelt = join_path(path_of(label))
            meant[row][str(check.nodes.get(label) or fold(spelt))] = spelt
    groups: dict[str, list[int]] = {}
    for row, text in enumerate(texts or ()):
        if not text:
            found.setdefault(row, ("no text", "the text is empty, so training leaves the row out"))
        elif row not in found:
            groups.setdefault(plain_text(text), []).append(row)
    for group in groups.values():
        if len(uses := Counter(frozenset(meant[row]) for row in group)) > 1:
            cells = {frozenset(meant[row]): "; ".join(meant[row].values()) for row in group}
            listed = quote_all((cells[nodes] for nodes, _ in uses.most_common()), most=5)
            first = labels.lines[group[0]]
            reason = f"{len(group):,} rows have this text, first on line {first}, with the labels {listed}"
            found |= dict.fromkeys(group, ("one text, several labels", reason))
    frame = pd.DataFrame([found[row] for row in sorted(found)], columns=["problem", "reason"], dtype=object)
    frame.insert(0, "line", labels.lines[sorted(found)])
    return frame


def _suspects(settings: Settings, say: Callable[[str], None] | None) -> pd.DataFrame:
    """The rows of `data.train` whose label is least probable out of fold. The encoder is frozen."""
    from hierloss.training._features import FeatureStore
    from hierloss.training._run import read_and_plan
    from hierloss.training._stages import build_body, train_folds
    from hierloss.training._trainer import quietly

    all_rows: Any = {
        "val": None,
        "test": None,
        "val_fraction": None,
        "test_fraction": 0,
        "skip_invalid": True,
    }
    frozen: Any = {"freeze": True} if getattr(settings.encoder, "freeze", False) is None else {}
    data = replace(settings.data, **all_rows, folds=settings.data.folds or _FOLDS)
    with quietly():
        corpus, plan, _ = read_and_plan(
            replace(settings, data=data, encoder=replace(settings.encoder, **frozen))
        )
        store = FeatureStore(corpus, settings.cache_dir, settings.cache_gb)
        folds = train_folds(plan, store, build_body(plan, store), say)
    decider = plan.task.decider.untuned(folds.unseen.method, corpus)
    decider.fit(folds.unseen, corpus)
    labels, own, best, nodes = decider.label_fits(folds.unseen.tuning)
    order = (own / best).argsort(stable=True)
    order = order[((own < _DOUBTFUL) & (own < best / 2))[order]]
    reasons = [f"from the other rows, a model gives {p:.0%} to another label" for p in best[order].tolist()]
    if corpus.columns.sets:
        reasons = [
            f"a model of the other rows doubts {coded_name(corpus.tree, x)}" for x in labels[order].tolist()
        ]
    suggested = zip(nodes[order].tolist(), best[order].tolist(), strict=True)
    return pd.DataFrame(
        {
            "line": folds.unseen.rows.places[order, 1].numpy(),
            "problem": "likely wrong label",
            "reason": reasons,
            "suggestion": [
                coded_name(corpus.tree, x) if p >= _WORTH_SUGGESTING and x != corpus.tree.root else ""
                for x, p in suggested
            ],
            "probability": [float(f"{p:.2g}") for p in own[order].tolist()],
        }
    )
