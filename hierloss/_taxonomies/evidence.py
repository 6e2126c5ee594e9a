"""Whether a reading accounts for its table. One that does not is ruled out, however likely it looked."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from operator import eq

from hierloss._tables.spelling import fold, quote
from hierloss._taxonomies.codes import Parents, code_parents, lost_zeros, many_nest, nest_by_design, orphans
from hierloss._taxonomies.grid import Column, Grid
from hierloss._taxonomies.layouts import level_ranks
from hierloss._taxonomies.levels import within
from hierloss._taxonomies.spec import Reading, Spec, line_ranges, option
from hierloss._taxonomies.words import are_row_numbers, is_code, is_sentence

_SYNTAX = re.compile(
    r'^(</?[A-Za-z?!][^ ]*[ >]|[{}]|\[\w+\]$|@\w+ |"[^"]*" ?[:,;@]|".*"$)|(="|::=|[;{]$| [.=] ?$|\w\(\))'
)
_TITLE_LINES = 40  # that may be skipped without counting as lost


def check_codes(grid: Grid, spec: Spec) -> None:
    """Refuse codes that a spreadsheet has changed, or that nest only in part."""
    codes = list(filter(None, grid[spec.code]))

    def refuse(found: list[str], problem: str) -> None:
        if found:
            line = next(line for line, (code,) in grid.read(spec.code) if code.endswith(found[0]))
            raise ValueError(
                f"line {line}: {len(found):,} codes such as {quote(found[0])} {problem}, or set "
                f"{option('kind', str(spec.kind))} if they are right"
            )

    as_text = "in a spreadsheet; format them as text and restore them"
    refuse([x for x in codes if re.fullmatch(r"\d[.,]\d+E[-+]\d+", x)], f"have become numbers {as_text}")
    if spec.kind == "codes" or spec.level is not None:
        refuse(lost_zeros(codes), f"seem to have lost a leading zero {as_text}")
    if spec.kind != "codes" or spec.doubt:
        return
    parents = code_parents(codes)
    refuse(orphans(parents), "extend no other, though others like them do; restore any missing rows or zeros")
    sections = [code for code in parents if code.isalpha() and not parents[code]]
    empty = sorted(set(sections) - set(parents.values()))
    if 2 < len(sections) < min(len(parents) / 2, 2 * len(empty)):
        refuse(empty, "are sections that no codes follow; put each above its codes")
    strays, depths = _strays(parents)
    is_partly_ordered = max(10, 0.05 * len(parents)) < len(strays) < 0.8 * len(parents)
    if is_partly_ordered and depths != sorted(depths) and len(set(map(len, parents))) == 1:
        refuse(strays, "do not follow the code that they extend, as the others do; add a column of parents")


def _strays(parents: Parents) -> tuple[list[str], list[int]]:
    """The codes that stand outside their parent's branch, and the depth of each code."""
    strays, depths, branch = [], [], list[str]()
    for code, parent in parents.items():
        if parent and parent not in branch:
            strays.append(code)
        branch = [code]
        while up := parents.get(branch[-1]):
            branch.append(up)
        depths.append(len(branch))
    return strays, depths


def has_second_sign(reading: Reading) -> bool:
    """Whether more than the look of the codes says that they nest."""
    keys, edges = reading.nodes.keys, [(node, up) for node, up in enumerate(reading.nodes.parents) if up]
    titles = map(fold, reading.nodes.titles or keys)
    stems = [set(re.findall(r"(?=([^\W\d]{5}|[^\x00-\u2e7f]{2}))", title)) for title in titles]
    echoes, by_chance = (
        sum(not stems[node].isdisjoint(stems[edges[at - shift][1]]) for at, (node, _) in enumerate(edges))
        for shift in (0, len(edges) // 2)
    )
    if echoes > max(2 * by_chance, 0.1 * len(edges), 3):  # titles take up their parent's words
        return True
    if 2 * sum(len(keys[node]) == len(keys[up]) for node, up in edges) > len(edges):
        return False  # codes of one width are in the tree's order whenever they are sorted
    # Else that order is a sign; and so it is if the longer codes find their parents among few shorter ones.
    sizes = Counter(map(len, keys))
    chance = math.prod(min(sizes[len(keys[up])] / 10 ** len(keys[up]), 1) for _, up in edges)
    return chance < 0.01 or len(_strays(reading.above)[0]) <= 0.05 * len(keys)


def why_ruled_out(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    """How a reading makes nodes of what is none, or loses rows or ids, if it does."""
    return _odd_names(reading) or _lost_rows(reading, spec, grid) or _odd_shape(reading, spec, grid)


def _odd_names(reading: Reading) -> str | None:
    nodes = reading.nodes
    names, is_flat = (nodes.titles or nodes.keys)[1:2000], not any(nodes.parents)
    syntax = sorted(filter(_SYNTAX.search, {*names, *nodes.keys[1:2000]}))
    if 5 * len(syntax) > len(names):
        return f"its names look like the syntax of another format, as {quote(syntax[0])} does"
    sentences = list(filter(is_sentence, names))
    if (is_flat or not nodes.titles) and 2 * len(sentences) > len(names):
        return f"its names are sentences, such as {quote(sentences[0])}"
    starts = code_parents(name.split()[0] for name in names if is_flat and " " in name)
    nested = [code for code, up in starts.items() if up and is_code(code)]
    return (
        f"its names start with nested codes like {quote(nested[0])}" if 3 * len(nested) > len(names) else None
    )


def _lost_rows(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    skipped = spec.skip[_TITLE_LINES:]
    if 10 * len(lost := sorted([*reading.unused, *skipped])) >= len(grid) + len(skipped):
        return f"a tenth of the lines or more have no code or give no node: line {line_ranges(lost)}"
    keys, empty = set(reading.nodes.keys), [row for row, node in enumerate(reading.rows) if not node]
    for column in (column for column in grid.columns if reading.rows and not column.aside):
        is_used = column.at in spec.used
        ids = [row for row in empty if is_code(column.cells[row]) and column.cells[row] not in keys]
        if (
            column.coded
            and len(ids) > (0 if is_used else len(keys) / 20)
            and not are_row_numbers(column.values)
        ):
            first = f"{quote(column.cells[ids[0]])} on line {grid.lines[ids[0]]}"
            return f"{len(ids):,} ids such as {first} are in no node"
        may_differ = is_used or spec.kind == "codes" or (column.coded and column.variety > 0.9)
        if not (may_differ or within(reading.rows, column.cells, 1.1)):
            return f"{spec.column(column.at)} tells apart rows that are one node"
    return None


def _odd_shape(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    size, tops = len(reading.nodes.keys) - 1, reading.nodes.parents.count(0) - 1
    is_loose = (spec.levels and not grid.header) or spec.sep not in (None, ">")
    too_few = spec.level is not None and spec.code is None and 10 * size < 9 * len(set(grid.rows))
    too_many = (is_loose and size > 3 * max(len(grid), 10)) or (
        spec.levels and tops > max(0.8 * len(grid), 20)
    )
    if too_few or too_many:
        return f"{len(grid):,} rows make {size:,} nodes, {tops:,} of them at the top"
    if spec.kind == "levels":
        differing = _differences(reading)
        loose = [code for code, (ours, _) in differing.items() if not ours]
        if len(loose) >= max(5, size / 50):
            return f"{quote(loose[0])} and {len(loose) - 1:,} more at the top extend other codes"
        if spec.levels and 4 * sum(len(code) > len(up) for code, (_, up) in differing.items()) > size:
            return "many codes stand apart from those that they extend"
    return None


def unused_column(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    """How a column that the reading does not use tells against it, if one does."""
    nodes = reading.nodes
    untitled = sum(map(eq, nodes.keys[1:], (nodes.titles or [])[1:]))
    for column in (column for column in grid.columns if column.at not in spec.used and not column.aside):
        name, is_names = spec.column(column.at), column.says("name") and not column.coded
        if is_names and 2 * len(column.values) > untitled > len(nodes.keys) / 3:
            return f"{untitled:,} codes have no title, and {name} is left out"
        if not reading.rows:  # parents were stated, which need nothing else
            continue
        if spec.kind == "codes" and column.says("depth") and len(column.values) <= 20:
            ranks = level_ranks(column.cells)
            level = {x: ranks[cell] for x, cell in zip(reading.rows, column.cells, strict=True) if x and cell}
            odd = [code for code in level if level[code] <= level.get(reading.above.get(code), -1)]
            if 10 * len(odd) > len(grid):
                return f"{len(odd):,} nodes such as {odd[0]!r} have no lower {name} than their parent"
        if 2 * column.cells.count("") < len(grid) and _nests_like_a_level(column, reading, spec):
            return f"{name} seems to be a level, and is left out"
    return None


def _nests_like_a_level(column: Column, reading: Reading, spec: Spec) -> bool:
    held: dict[Hashable, set[str]] = {}  # the first two values in each node's subtree
    for node, cell in zip(reading.rows, column.cells, strict=True):
        while node and cell and len(held.setdefault(node, set())) < 2:
            held[node].add(cell)
            node = reading.above.get(node)
    # The highest branches that have one value throughout, and the groups of siblings among them.
    heads = [x for x in held if len(held[x]) == 1 != len(held.get(reading.above.get(x), ()))]
    groups = {(min(held[x]), reading.above.get(x)) for x in heads}
    values = {value for value, _ in groups}
    is_nested = len(values) > 2 and len(heads) >= 10 and len(groups) <= 1.1 * len(values)
    if len(heads) < 1.5 * len(groups):  # it gathers none, but may name branches that the digits misplace
        are_new = (
            2 * len(values.intersection(reading.nodes.titles or ())) < len(values) < len(column.cells) / 4
        )
        return is_nested and are_new and spec.kind == "codes" and column.full and not column.coded
    named = [level.name for level in spec.levels if level.code is None and level.name is not None]
    is_placed = bool(named) and (
        min(named) < column.at < max(named) or not column.header or column.says("rank")
    )
    return is_nested or (is_placed and not column.coded and len(values) > 1)


def remark_on_digits(reading: Reading) -> list[str]:
    if not (differing := _differences(reading)):
        return []
    code, (ours, theirs) = next(iter(differing.items()))
    return [
        f"Nodes that would have another parent if nested by the codes' digits: {len(differing):,}, such as "
        f"{quote(code)} under {quote(theirs)}, not {quote(ours) if ours else 'at the top'}."
    ]


def beside_their_parents(reading: Reading) -> str | None:
    """The objection to nested JSON or XML in which many codes stand beside those that they extend."""
    keys, above, differing = reading.nodes.keys, _parents_by_key(reading), _differences(reading)
    beside = [code for code, (ours, theirs) in differing.items() if above[theirs] == ours]
    return (
        f"{len(beside):,} codes stand beside one that they extend" if 4 * len(beside) >= len(keys) else None
    )


def _parents_by_key(reading: Reading) -> dict[str, str]:
    keys = reading.nodes.keys
    return {key: keys[up] if up else "" for key, up in zip(keys[1:], reading.nodes.parents[1:], strict=True)}


def _differences(reading: Reading) -> dict[str, tuple[str, str]]:
    """For each code whose digits give another parent, the reading's and that one."""
    ours = _parents_by_key(reading)
    codes = list(filter(is_code, ours)) if reading.nodes.titles else []
    digits = {} if are_row_numbers(codes) else code_parents(codes)
    nests = many_nest(digits) and nest_by_design(digits)
    extending = {
        x: up for x, up in digits.items() if nests and up and x.startswith(up.rstrip("0")) and not x.isalpha()
    }
    return {code: (ours[code], up) for code, up in extending.items() if up != ours[code]}
