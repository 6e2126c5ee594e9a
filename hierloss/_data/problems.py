"""The labels that cannot be trained on, each with its kind of problem and its reason."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import join_path, split_path
from hierloss._data.labels import Labels, NoValue, listed_in, path_of
from hierloss._data.matching import Label, Matcher
from hierloss._tables.spelling import fold, quote
from hierloss._taxonomies.builders import MAX_DEPTH, too_deep

_BETWEEN_LABELS = re.compile(r"[;|,]")
_EXAMPLES = 3  # of each kind, in a refusal


class LabelCheck:
    """The problems of some files' labels.

    Args:
        files: The labels of each.
        tree: What they must be in; None if they are to make the tree.
        retired: The titles of the codes that the taxonomy marks as obsolete.
    """

    def __init__(
        self, files: Sequence[Labels], tree: Hierarchy | None, retired: Mapping[str, str] = {}
    ) -> None:
        self.files, self.retired, self.matcher = files, retired, Matcher(tree) if tree else None
        labels = dict.fromkeys(label for labels in files for label in labels.distinct)
        self._paths = set() if tree else {tuple(map(fold, path_of(label))) for label in labels}
        self._tops = {path[0] for path in self._paths if path}
        self.nodes = {label: self.matcher.find(label) for label in labels if label and self.matcher}
        self.kinds = {label: kind for label in labels if (kind := self._kind(label))}

    def faulty(self, labels: Labels) -> np.ndarray:
        """Whether each row has a problem."""
        return np.array([label in self.kinds for label in labels.distinct], bool)[labels.index]

    def counts(self, *files: Labels) -> str:
        """The rows of each kind, as `3 unknown, 1 blank`."""
        rows: Counter[str] = Counter()
        for labels in files:
            for label, uses in zip(labels.distinct, np.bincount(labels.index).tolist(), strict=True):
                rows[self.kinds.get(label, "")] += uses
        return ", ".join(f"{uses:,} {kind}" for kind, uses in rows.most_common() if kind)

    def refuse(self, advice: str = "", *, can_list: bool = True) -> None:
        """If there are problems, raise an error that counts them all and gives a few of each kind.

        `can_list` says whether `hierloss check` can read these labels.
        """
        examples: dict[str, list[str]] = {}
        for labels in self.files:
            _, first_rows = np.unique(labels.index, return_index=True)
            for label, line in zip(labels.distinct, labels.lines[first_rows], strict=True):
                if (
                    label in self.kinds
                    and len(found := examples.setdefault(self.kinds[label], [])) < _EXAMPLES
                ):
                    found.append(f"{labels.file}, line {line}: {self.reason(label)}")
        if examples:
            lines = [line for found in examples.values() for line in found]
            lines.append(f"Rows with a bad label: {self.counts(*self.files)}.")
            if can_list and any(isinstance(labels.file, Path) for labels in self.files):
                lines.append("`hierloss check FILE --taxonomy FILE -o problems.xlsx` writes them all out.")
            raise ValueError(f"{chr(10).join(lines)} {advice}".strip())

    def reason(self, label: Label, *, with_hint: bool = True) -> str:
        """What is wrong with a label, and what to do. The hint of a similar name takes time to find."""
        written, path = quote(label if isinstance(label, str) else join_path(label)), path_of(label)
        match self.kinds[label]:
            case "blank" if isinstance(label, NoValue):
                return f"the label's cell {label} has no value; fill it in or remove the row"
            case "blank":
                return "the label is empty; fill it in or remove the row"
            case "retired":
                return f"the label {written} ({quote(self.retired[str(label)])}) is retired in the taxonomy"
            case "with several labels":
                return (
                    f"{written} is several labels; keep one, give each a row, or train on sets of labels "
                    "with data.label_sep set to the mark between them"
                )
            case "malformed" if len(path) > MAX_DEPTH:
                return too_deep(len(path))
            case "malformed" if isinstance(label, str):
                return rf"the label {written} holds an empty name; write a > in a name as \>"
            case "malformed":
                return f"the label {list(label)} skips a level; fill it in"
        assert self.matcher is not None
        return self.matcher.explain(label, with_hint=with_hint)

    def _kind(self, label: Label) -> str | None:
        if not label or isinstance(label, NoValue):
            return "blank"
        path, nodes = path_of(label), self.nodes.get(label)
        if nodes and all(path):
            return "ambiguous" if len(nodes) > 1 else None
        if len(path) > MAX_DEPTH or not (all(path) or nodes):
            return "malformed"
        if self._is_several(label):
            return "with several labels"
        if self.matcher is None or (nodes and len(nodes) == 1):
            return None
        return "retired" if label in self.retired else "unknown"

    def _is_several(self, label: Label) -> bool:
        """Whether a label that is no node falls into pieces that are labels."""
        if isinstance(label, str) and label.startswith("{") and listed_in(label):
            return True
        pieces = [x.strip() for x in (_BETWEEN_LABELS.split(label) if isinstance(label, str) else label)]
        if len(pieces := list(filter(None, pieces))) < 2:
            return False
        are_paths = all(">" in piece for piece in pieces)
        if not isinstance(label, str):
            return are_paths
        if self.matcher:
            return all(map(self.matcher.find, pieces))
        paths = [tuple(map(fold, split_path(piece))) for piece in pieces]
        if are_paths:  # but in `A > Horses; live > X`, nothing else starts with `live`
            is_name = any(x[:1].islower() for x in pieces[1:]) and not pieces[0][0].islower()
            is_name |= ";" not in label and "|" not in label
            known = paths[0] in self._paths or all(path[0] in self._tops for path in paths[1:])
            return known or not is_name
        return "," not in label and all(path in self._paths for path in paths)
