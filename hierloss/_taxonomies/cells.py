"""The titles, definitions and notes in a table's rows, whichever way its nodes nest."""

import re
from collections import Counter
from collections.abc import Sequence

from hierloss._core.nodes import Nodes
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import Reading, Spec, Text, line_ranges
from hierloss._taxonomies.words import is_sentence

_GLUED_CAPITAL = re.compile(r"(?<=[a-z]{3})[A-Z]$")
_FOOTNOTE_SIGN = re.compile(r"(?:(?<=[^\W\d]{3})|(?<=\))) ?[*†‡¹²³⁴⁵⁶⁷⁸⁹]+$")


def plain_titles(grid: Grid, spec: Spec) -> Sequence[str]:
    """The titles of coded nodes without a footnote's mark, or their own code before them."""
    titles, codes = grid[spec.title], grid[spec.code]
    if spec.code is None and not any(level.code is not None for level in spec.levels):
        return titles  # they tell the nodes apart
    bare = [
        re.sub(r"^\s*[-–:.]? ", "", title[len(code) :]) if code and title.startswith(code + " ") else title
        for code, title in zip(codes, titles, strict=True)
    ]
    if sum(a != b for a, b in zip(bare, titles, strict=True)) > 0.9 * len(titles):
        titles = bare
    glued = {match[0] for match in map(_GLUED_CAPITAL.search, titles) if match}
    if len(glued) == 1:  # as in `Crop ProductionT`
        titles = [re.sub(rf"(?<=[a-z).]) ?{min(glued)}$", "", title) for title in titles]
    return [_FOOTNOTE_SIGN.sub("", title) for title in titles]


def joined_titles(lines: list[int], codes: list[str], titles: Sequence[str]) -> tuple[list[str], list[int]]:
    """Whole titles, if a printed page broke the long ones, and the lines that held their ends."""
    uses, width = Counter(titles), max(map(len, titles))
    uncoded = [
        row for row in range(1, len(lines)) if titles[row] and not codes[row] and uses[titles[row]] < 10
    ]
    ends = [
        row
        for row in uncoded
        if lines[row] == lines[row - 1] + 1
        and 2 * len(titles[row - 1]) > width
        and titles[row - 1][-1] != "."
    ]
    if width > 150 or len(ends) < max(5, 0.8 * len(uncoded)):
        return list(titles), []
    whole = list(titles)
    for row in reversed(ends):
        whole[row - 1], whole[row] = f"{whole[row - 1]} {whole[row]}", ""
    return whole, [lines[row] for row in ends]


def row_texts(grid: Grid, spec: Spec, keys: Sequence[str]) -> dict[str, list[Text]]:
    """The definitions, notes and synonyms of the rows, by the key of each row's node."""
    texts: dict[str, list[Text]] = {}
    for at, kind in spec.texts:
        for key, cell in zip(keys, grid[at], strict=True):
            if key and cell:
                texts.setdefault(key, []).append(Text(kind, cell))
    return texts


class UncodedRows:
    """The rows without a code among coded ones. Prose is a note on the node above; the rest is unused."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[str, str]] = {}  # by line: the node's key, and the text
        self._unused: list[int] = []

    def add(self, line: int, text: str, above: str) -> None:
        is_prose = is_sentence(text) or (" " in text and re.search(r"^[-–•a-z]|[.:;]$", text))
        if text and above and (is_prose or line - 1 in self._notes):
            self._notes[line] = above, text
        elif text:
            self._unused.append(line)

    def reading(self, nodes: Nodes, texts: dict[str, list[Text]]) -> Reading:
        """The reading of these nodes, with the notes added to their texts."""
        for key, text in self._notes.values():
            texts.setdefault(key, []).append(Text("note", text))
        lines = line_ranges(list(self._notes))
        remarks = [f"Lines without a code, read as notes: {lines}."] if lines else []
        return Reading(nodes, texts, unused=self._unused, remarks=remarks)
