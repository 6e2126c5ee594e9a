"""How the lines of a taxonomy fall into cells: at a delimiter, or by what else sets their parts apart."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence

from hierloss._core.paths import split_path
from hierloss._settings import TaxonomyOptions
from hierloss._tables.delimited import SEPARATORS
from hierloss._tables.source import Row
from hierloss._taxonomies.grid import indent
from hierloss._taxonomies.words import are_codes, bare_code, is_code, is_number

OTHER_MARKS = ("»", "›", "::", "|", "\\", "/", ":", ".")
_ARROW = re.compile(r"-+>|=>|→")
_CODE_FIRST = re.compile(r"(\S+?)(\s+[-–:=|]\s+|[:,;]\s+|\s+)(\S.*)", re.DOTALL)
_BULLETS = ("- ", "* ", "• ")
_BULLET = re.compile(r"^(\s*)[-*+•]\s+|:$")


def without_comments(rows: Sequence[Row]) -> list[Row]:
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


def guess_delimiter(head: list[str], options: TaxonomyOptions) -> str | None:
    """What separates the cells, if anything. A comma with a space after it is usually part of a name."""
    lines = [line[:100_000] for line in head if line.strip() and not line.startswith("#")]
    if all(line.lstrip().startswith(_BULLETS) for line in lines):
        return None
    paths, fits = options.kind == "paths" or options.sep or path_mark(lines), {}
    for sep in SEPARATORS:
        all_rows = list(csv.reader((line.rstrip() + "\n" for line in lines), delimiter=sep))
        if not (rows := [row for row in all_rows if len(row) > 1]) or sep == options.sep:
            continue
        # Of the rows that it splits, `tight` have no space after it, and `even` have the usual width.
        tight = sum(sep in "\t|" or not all(cell.startswith(" ") for cell in row[1:]) for row in rows)
        width, even = Counter(map(len, rows)).most_common(1)[0]
        nearly_all = min(0.9 * len(all_rows), max(len(all_rows) - 2, 2))
        if sep == "\t":
            fit = 3 * len(rows) > len(all_rows)
        elif paths:
            quoted = all(f'{sep} "' in line for line in lines if ">" in line)
            fit = (even if quoted else min(tight, even)) >= nearly_all
            fit &= len(rows) == 1 or any(row[0] != rows[0][0] for row in rows)  # or it is in the top name
        else:
            prose = _are_coded([row[0] for row in rows]) or ": " in rows[-1][0]
            fit = tight >= 0.4 * len(all_rows) or (len(rows) >= 0.8 * len(all_rows) and not prose)
        if fit:
            is_tabbed = sep == "\t" and tight >= nearly_all
            fits[sep] = (is_tabbed, tight / len(all_rows), even / len(all_rows), width)
    return max(fits, key=fits.__getitem__, default=None)


def guess_split(lines: list[str], options: TaxonomyOptions) -> str | None:
    """How rows of one cell are to be cut up, if at all: a key of `SPLITS`."""
    texts, indents = [line.strip() for line in lines], list(map(indent, lines))
    indented = 4 * (len(indents) - indents.count(min(indents))) > len(lines)
    if not options.sep and 2 * sum(_ARROW.search(text) is not None for text in texts) > len(texts):
        return "arrows"
    if options.sep or options.kind == "paths" or path_mark(texts):
        return "code" if _are_coded_paths(texts, options.sep or ">") else None
    if options.kind in ("edges", "parents") or (not indented and _are_edges([x.split() for x in texts])):
        return "spaces"
    if indented or all(text.startswith(_BULLETS) for text in texts):
        return "outline"
    if _are_coded(texts):
        return "code"
    listed = [text.partition(": ") for text in texts]
    linked = {head for head, _, _ in listed} & {x.strip() for *_, rest in listed for x in rest.split(",")}
    return "colon" if all(rest for *_, rest in listed) and (linked or all("," in x for x in texts)) else None


def _are_edges(rows: list[list[str]]) -> bool:
    """Whether lines are `parent child`, `parent child length` or a parent and its children, and not names."""
    parents, later = {row[0] for row in rows}, {word for row in rows for word in row[1:]}
    pairs = sum(len(row) == 2 or (len(row) == 3 and is_number(row[2])) for row in rows)
    if pairs == len(rows) and all(is_code(word) or "_" in word for word in parents | later):
        return not all(map(str.isalpha, parents))
    shaped = pairs >= len(rows) - 2 or len(parents) == len(rows)
    linked = len(parents & later)
    return shaped and len(rows) > 1 and linked > 0 and 2 * linked >= len(parents) - (len(rows) > len(parents))


def _are_coded(texts: list[str]) -> bool:
    """Whether most texts are a code of their own and then a title."""
    codes = [cells[0] for cells in _code_and_rest(texts) if len(cells) == 2 and cells[0]]
    return len(set(codes)) > 0.7 * len(texts) and are_codes(codes)


def _are_coded_paths(texts: list[str], mark: str) -> bool:
    """Whether an id stands before most paths, rather than being part of the first name."""
    found = [m for m in map(_CODE_FIRST.fullmatch, texts) if m and not m[3].startswith(mark)]
    ids = [match[1] for match in found]
    if len(found) <= 0.7 * len(texts) or 2 * len(set(ids)) <= len({match[0] for match in found}):
        return False
    marked, coded = all(match[2].strip() for match in found[2:] or found), are_codes(ids)
    shared = len({split_path(match[3], mark)[0] for match in found}) < len(set(ids))
    return (shared and (marked or coded)) or (marked and coded and len(set(ids)) == len(ids))


def _code_and_rest(lines: list[str]) -> list[list[str]]:
    """Each line's code, which keeps its indentation and is empty if it has none, and the rest."""
    matches = [_CODE_FIRST.fullmatch(line.strip()) for line in lines]
    marked = sum(bool(match and match[2].strip()) for match in matches) > 0.9 * len(lines)
    rows = []
    for line, match in zip(lines, matches, strict=True):
        ranked = re.fullmatch(r"(\S+ \S+?)[ :.–-]+ (.+)|(\S+ \S+) (.+)", line.strip())
        if match and (is_code(match[1]) or (marked and match[2].strip())) and not match[3].startswith(">"):
            rows.append([" " * indent(line) + match[1], match[3]])
        elif ranked and bare_code(code := ranked[1] or ranked[3]) != code and ">" not in line:
            rows.append([" " * indent(line) + code, ranked[2] or ranked[4]])
        else:
            rows.append(["", line])
    return rows


def _outline(lines: list[str]) -> list[list[str]]:
    bare = [_BULLET.sub(r"\1", line.rstrip()) for line in lines]
    return _code_and_rest(bare) if _are_coded(bare) else [[line] for line in bare]


SPLITS: dict[str, Callable[[list[str]], list[list[str]]]] = {
    "none": lambda lines: [[line] for line in lines],
    "spaces": lambda lines: [line.split() for line in lines],
    "arrows": lambda lines: [[x.strip() for x in _ARROW.split(line)] for line in lines],
    "colon": lambda lines: [[x.strip() for x in line.replace(": ", ",", 1).split(",")] for line in lines],
    "code": _code_and_rest,
    "outline": _outline,
}
