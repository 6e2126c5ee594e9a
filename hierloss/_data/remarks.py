"""What the user should know about a run's rows."""

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, full_labels
from hierloss._data.splits import Split

_FEW_TUNING_ROWS = 100
_READINGS = {False: '"exactly this node"', True: '"somewhere below"'}


def on_repeats(given: dict[str, Split], splits: dict[str, Split], trained_on: Tensor) -> list[str]:
    notes, keys = [], given["train"].keys
    if "val" not in given and (repeats := len(keys) - len(keys.unique())):
        notes.append(f"Rows that repeat an earlier row, and share its split: {repeats:,}.")
        if repeats > 0.9 * len(keys) and len(splits["tuning"].keys):
            notes.append(
                f"There are only {len(keys) - repeats:,} distinct inputs, and those split off are never "
                "trained on. If new rows will repeat them too, give data.val and data.test_fraction=0."
            )
    return notes + on_overlap(given, splits, trained_on)


def on_overlap(given: dict[str, Split], splits: dict[str, Split], trained_on: Tensor) -> list[str]:
    val, test = torch.cat([splits["tuning"].keys, splits["held_out"].keys]), splits["test"].keys
    found = [
        f"{count:,} of {len(rows):,} {name} rows repeat {other} row"
        for name, rows, other, count in (
            ("validation", val, "a training", int(torch.isin(val, trained_on).sum())),
            ("validation", val, "another validation", len(val) - len(val.unique()) if "val" in given else 0),
            ("test", test, "a training", int(torch.isin(test, trained_on).sum())),
            ("test", test, "a validation", int(torch.isin(test, val).sum())),
        )
        if count
    ]
    warning = "Unless new rows do so as often, the figures and --precision will be too hopeful."
    return [f"{'; '.join(found)}. {warning}"] if found else []


def on_labels(tree: Hierarchy, splits: dict[str, Split], used: Tensor) -> list[str]:
    notes, labels = [], torch.cat([full_labels(tree), used]).unique()
    if 0 < (tuning := len(splits["tuning"].target)) < _FEW_TUNING_ROWS:
        notes.append(
            f"Only {tuning} validation rows tune and calibrate, so confidences will be rough. "
            "A larger data.val_fraction helps."
        )
    if len(unseen := labels[~torch.isin(labels, splits["train"].target)]):
        elsewhere = int(torch.isin(unseen, used).sum())
        notes.append(
            f"Labels without training rows: {len(unseen):,}, of which {elsewhere:,} are in other splits."
        )
    if tree.height == 1:
        notes.append(
            "The tree is flat. If the labels are codes, add data.taxonomy=FILE, or data.nest_codes=true to "
            "nest them by their digits; if they are paths such as A/B, add data.taxonomy_options.sep=/."
        )
    return notes


def on_inner_labels(rows: int, partial_labels: bool) -> list[str]:
    note = (
        f"Rows labelled with an inner node: {rows:,}, read as {_READINGS[partial_labels]}. "
        f"For {_READINGS[not partial_labels]}, set data.partial_labels={str(not partial_labels).lower()}."
    )
    return [note] if rows else []


def on_partial_branches(tree: Hierarchy, target: Tensor, full: Tensor) -> list[str]:
    """`target` has the training rows' labels, and `full` those that are leaves."""
    if not len(unchecked := target[~torch.isin(target, tree.ancestors[full])].unique()):
        return []
    return [
        f"Branches that have only partial labels: {len(unchecked):,}, such as "
        f"{tree.decode(unchecked[:1])[0]!r}. Answers within them are guesses, which no figure covers."
    ]
