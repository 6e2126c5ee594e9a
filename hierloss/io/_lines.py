"""The lines of a taxonomy in text into rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

from hierloss._core.paths import split_path
from hierloss._settings import TaxonomyOptions
from hierloss.io._delimited import SEPARATORS, WHOLE_LINE, Misquoted, split_rows
from hierloss.io._grid import is_number
from hierloss.io._source import Row, Source
from hierloss.io._words import are_codes, is_code

OTHER_MARKS = ("»", "›", "::", "|", "\\", "/", ":", ".")
_ARROW = re.compile(r"-+>|=>|→")
_CODE_FIRST = re.compile(r"(\S+?)(\s+[-–:=|]\s+|[:,;]\s+|\s+)(\S.*)", re.DOTALL)
_BULLET = re.compile(r"^[-*+•]\s+|:$")


def text_rows(source: Source, options: TaxonomyOptions) -> list[Row]:
    """The rows of delimited text, or each line as one cell."""
    sep = _separator([line for line in source.head if line.strip() and not line.startswith("#")], options)
    try:
        return list(split_rows(source, sep, skipinitialspace=sep != WHOLE_LINE))
    except Misquoted:
        if sep not in ("\t", WHOLE_LINE):
            raise
        return list(split_rows(source, sep, quoting=csv.QUOTE_NONE))


def without_comments(rows: list[Row]) -> list[Row]:
    """Drop empty rows and comments. Below the top, `#1 Fan` and `#hashtag` are names."""
    kept: list[Row] = []
    for row in rows:
        text = "".join(row[1]).strip()
        if text and not (text[0] == "#" and re.match(r"#+(\s|$)" if kept else r"#(?![0-9])", text)):
            kept.append(row)
    return kept


def path_mark(texts: Sequence[str], *, unusual: bool = False) -> str | None:
    """What separates the names, if these texts are paths: `>` or, if `unusual`, another mark."""
    sample = [text.strip() for text in texts[:: len(texts) // 2000 + 1] if text]
    paths = [text for text in sample if ">" in text]
    if 4 * len(paths) > len(sample) or {text.split(">")[0].strip() for text in paths} & set(sample):
        return ">"
    for mark in OTHER_MARKS if unusual and not are_codes(sample) else ():
        tops = [text.strip(mark).split(mark)[0].strip() for text in sample]
        if 2 * sum(mark in text for text in sample) >= len(sample) > len(set(tops)):
            return mark
    return None


def split_lines(rows: list[Row], options: TaxonomyOptions) -> list[Row]:
    """Rows of one cell each into the cells that arrows, spaces or indentation set apart."""
    raw = ["".join(cells).rstrip() for _, cells in rows]
    texts = [text.lstrip() for text in raw]
    indents = [len(line) - len(line.lstrip()) for line in map(str.expandtabs, raw)]
    margin = min(indents)
    indented = 4 * sum(indent > margin for indent in indents) > len(raw)
    if not options.sep and 2 * sum(_ARROW.search(text) is not None for text in texts) > len(texts):
        split = [_ARROW.split(text) for text in texts]
    elif options.sep or options.kind == "paths" or path_mark(texts):
        split = _code_and_path(texts, options.sep or ">")
    elif options.kind in ("edges", "parents") or _are_edges([text.split() for text in texts], indented):
        split = [text.split() for text in texts]
    elif indented:
        names = _code_and_title([_BULLET.sub("", text) for text in texts])
        split = [[""] * depth + cells for depth, cells in zip(depths(indents), names, strict=True)]
    else:
        split = _code_and_title(texts)
        if all(len(cells) == 1 and ": " in cells[0] for cells in split):  # parent: child, child
            split = [[head, *rest.split(",")] for head, _, rest in (text.partition(": ") for text in texts)]
    return [(line, cells) for (line, _), cells in zip(rows, split, strict=True)]


def depths(indents: Sequence[int]) -> list[int]:
    """The number of rows that each row of an outline stands under."""
    above: list[int] = []
    result = []
    for indent in indents:
        while above and above[-1] >= indent:
            above.pop()
        result.append(len(above))
        above.append(indent)
    return result


def _separator(lines: list[str], options: TaxonomyOptions) -> str:
    """A comma with a space after it is usually part of a name, and one without usually is not."""
    if 3 * sum("\t" in line.rstrip() for line in lines) > len(lines):
        return "\t"
    paths = options.kind == "paths" or options.sep or path_mark(lines)
    fits = {}
    for sep in SEPARATORS[1:]:
        rows = [row for row in csv.reader((line[:100_000] for line in lines), delimiter=sep) if len(row) > 1]
        if not rows or sep == options.sep:
            continue
        tight = sum(sep == "|" or not all(cell.startswith(" ") for cell in row[1:]) for row in rows)
        even = Counter(map(len, rows)).most_common(1)[0][1]
        nearly_all = min(0.9 * len(lines), max(len(lines) - 2, 2))
        if paths:
            fit = min(tight, even) >= nearly_all or (
                even >= nearly_all and all(f'{sep} "' in line for line in lines if ">" in line)
            )
        else:
            prose = len(_code_and_title(starts := [row[0] for row in rows])[-1]) > 1 or ": " in starts[-1]
            fit = tight >= 0.4 * len(lines) or (len(rows) >= 0.8 * len(lines) and not prose)
        if fit:
            fits[sep] = (tight, even)
    return max(fits, key=fits.__getitem__, default=WHOLE_LINE)


def _are_edges(rows: list[list[str]], indented: bool) -> bool:
    """Whether lines are `parent child`, `parent child length` or a parent and all its children."""
    if not indented and all(len(row) == 2 or (len(row) == 3 and is_number(row[2])) for row in rows):
        return True
    later = {word for row in rows for word in row[1:]}
    parents = {row[0] for row in rows}
    pairs = sum(len(row) == 2 for row in rows) >= len(rows) - 2
    return (pairs or len(parents) == len(rows)) and 2 * len(parents & later) >= len(parents) > 1


def _code_and_path(texts: list[str], mark: str) -> list[list[str]]:
    """Take an id off the front of each path, unless it is part of the first name."""
    matches = [_CODE_FIRST.fullmatch(text) for text in texts]
    found = [match for match in matches if match and not match[3].startswith(mark)]
    ids = [match[1] for match in found]
    if len(found) > 0.7 * len(texts) and 2 * len(set(ids)) > len({match[0] for match in found}):
        marked = all(match[2].strip() for match in found[2:] or found)
        shared = len({split_path(match[3], mark)[0] for match in found}) < len(set(ids))
        coded = are_codes(ids)
        if (shared and (marked or coded)) or (marked and coded and len(set(ids)) == len(ids)):
            taken = {match[0]: [match[1], match[3]] for match in found if match[2].strip() or not marked}
            return [taken.get(text, ["", text]) for text in texts]
    return [[text] for text in texts]


def _code_and_title(texts: list[str]) -> list[list[str]]:
    matches = [_CODE_FIRST.fullmatch(text) for text in texts]
    split = [
        [match[1], match[3]] if match and is_code(match[1]) else [text]
        for match, text in zip(matches, texts, strict=True)
    ]
    codes = [cells[0] for cells in split if len(cells) == 2]
    return split if len(set(codes)) > 0.7 * len(texts) and are_codes(codes) else [[text] for text in texts]
