"""Whether a reading accounts for its table. One that does not is ruled out, however likely it looked."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from operator import eq

from hierloss._tables.spelling import fold, quote
from hierloss._taxonomies.codes import Parents, code_parents, lost_zeros, many_nest, nest_by_design, orphans
from hierloss._taxonomies.grid import Column, Grid
from hierloss._taxonomies.levels import within
from hierloss._taxonomies.spec import Reading, Spec, line_ranges, option
from hierloss._taxonomies.words import are_row_numbers, is_code, is_sentence

_SYNTAX = re.compile(
    r'^(</?[A-Za-z?!][^ ]*[ >]|[{}]|\[\w+\]$|@\w+ |"[^"]*" ?[:,;@]|".*"$)|(="|::=|[;{]$| [.=] ?$|\w\(\))'
)
_ACCEPT = f"or set {option('kind', 'codes')} if they are right"


def check_codes(grid: Grid, spec: Spec) -> None:
    """Refuse codes that a spreadsheet has changed, and those that nest but for some missing rows."""
    lines = {code: line for line, (code,) in grid.read(spec.code) if code}
    if changed := [code for code in lines if re.fullmatch(r"\d[.,]\d+E[-+]\d+", code)]:
        raise ValueError(
            f"line {lines[changed[0]]}: a spreadsheet seems to have turned a code into the number "
            f"{quote(changed[0])}; format the codes as text and restore them, or set {option('kind', spec.kind or '')}"
        )
    if spec.kind != "codes" or spec.doubt:
        return
    if short := lost_zeros([x for x in grid.read(spec.code) if x[1][0]]):
        raise ValueError(
            f"line {short[0][0]}: {len(short):,} codes such as {quote(short[0][1])} seem to have lost a "
            f"leading zero in a spreadsheet; format them as text and restore it, {_ACCEPT}"
        )


def objection(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    """What rules a reading out, if anything does."""
    unused = (
        _left_out(c, reading, spec, grid) for c in grid.columns if c.at not in spec.used and not c.aside
    )
    return _odd_names(reading) or _lost_rows(reading, spec, grid) or next(filter(None, unused), None)


def _odd_names(reading: Reading) -> str | None:
    nodes, step = reading.nodes, len(reading.nodes.keys) // 2000 + 1
    names, is_flat = (nodes.titles or nodes.keys)[1::step], not any(nodes.parents)
    for texts in (names, nodes.keys[1::step]):
        if 5 * len(odd := list(filter(_SYNTAX.search, texts))) > len(texts):
            return f"its names look like the syntax of another format, as {quote(odd[0])} does"
    if (is_flat or not nodes.titles) and 2 * len(odd := list(filter(is_sentence, names))) > len(names):
        return f"its names are sentences, such as {quote(odd[0])}"
    starts = [name.split()[0] for name in (nodes.titles or nodes.keys)[1:2000] if is_flat and " " in name]
    if 3 * len(odd := [x for x, up in code_parents(filter(is_code, starts)).items() if up]) > len(names):
        return f"its names start with codes that nest, such as {quote(odd[0])}"
    return None


def _lost_rows(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    """How the nodes are too few for the rows and their ids, or too many."""
    size, skipped, unused = len(reading.nodes.keys) - 1, max(len(spec.skip) - 40, 0), set(reading.unused)
    if 10 * (len(unused) + skipped) >= len(grid) + skipped:
        lines = line_ranges(sorted([*unused, *(spec.skip if skipped else ())]))
        return f"a tenth of the lines or more have no code or give no node: line {lines}"
    coded = [c.at for c in grid.columns if unused and c.coded and c.at in spec.used]
    for line, cells in grid.read(*coded) if coded else ():
        if line in unused and (ids := [x for x in cells if is_code(x) and x not in reading.nodes.keys]):
            return f"the id {quote(ids[0])} on line {line} would be in no node"
    if spec.level is not None and spec.code is None and 10 * size < 9 * len(set(grid.rows)):
        return f"{len(grid):,} rows make only {size:,} nodes"
    if spec.levels and reading.nodes.parents.count(0) > max(0.8 * len(grid), 20):
        return "nearly every row has a top node of its own"
    is_loose = (spec.levels and not grid.header) or spec.sep not in (None, ">")
    return f"{len(grid):,} rows make {size:,} nodes" if is_loose and size > 3 * max(len(grid), 10) else None


def _left_out(column: Column, reading: Reading, spec: Spec, grid: Grid) -> str | None:
    """How a column that the reading does not use tells against it, if it does."""
    nodes, name, above = reading.nodes, spec.column(column.at), reading.above
    untitled = sum(map(eq, nodes.keys[1:], (nodes.titles or [])[1:]))
    if column.says("name") and not column.coded and 2 * len(column.values) > untitled > len(nodes.keys) / 3:
        return f"{untitled:,} codes have no title, and {name} would be left out"
    if not reading.rows or spec.parent is not None:  # stated parents need nothing else
        return None
    if column.says("depth") and len(column.values) <= 20 and spec.kind == "codes":
        level = dict(zip(reading.rows, column.cells, strict=True))
        if 10 * len(alike := [x for x in level if x and level[x] == level.get(above[x])]) > len(grid):
            return f"{len(alike):,} nodes such as {quote(str(alike[0]))} have the same {name} as their parent"
    if (
        spec.kind != "codes"
        and not (column.coded and column.variety > 0.9)
        and not within(reading.rows, column.cells, 1.1)
    ):
        return f"{name} tells apart rows that would be one node"
    used = [at for level in spec.levels for at in level if at is not None and level.code is None]
    is_placed = bool(used) and (min(used) < column.at < max(used) or not grid.header or column.says("rank"))
    heads = _branches_with_one_value(column, reading)
    groups = {(value, above.get(node)) for node, value in heads}
    values = {value for value, _ in groups}
    is_nested = len(values) > 2 and len(heads) >= 10 and len(groups) <= 1.1 * len(values)
    if len(heads) >= 1.5 * len(groups):  # it gathers siblings
        is_level = is_nested or (is_placed and not column.coded and len(values) > 1)
    else:  # or it names branches that the digits hang from one of their own leaves
        is_broad = spec.kind == "codes" and not column.coded and 4 * len(values) < len(grid)
        is_level = (
            is_nested and is_broad and column.full and len(values & set(nodes.titles or ())) < len(values) / 2
        )
    return (
        f"{name} seems to be a level, and would be left out"
        if is_level and 2 * column.cells.count("") < len(grid)
        else None
    )


def _branches_with_one_value(column: Column, reading: Reading) -> list[tuple[Hashable, str]]:
    """The highest nodes whose rows, and all those below them, agree in a column; each with that value."""
    held: dict[Hashable, set[str]] = {}  # the first two values in each node's subtree
    for node, cell in zip(reading.rows, column.cells, strict=True):
        while node and cell and len(held.setdefault(node, set())) < 2:
            held[node].add(cell)
            node = reading.above.get(node)
    return [(x, min(held[x])) for x in held if len(held[x]) == 1 != len(held.get(reading.above.get(x), ()))]


def check_digits(reading: Reading, grid: Grid) -> None:
    """Refuse codes that nest only in part, or not as the order of their rows says."""
    parents = {str(code): up and str(up) for code, up in reading.above.items()}
    if lost := orphans(parents):
        raise ValueError(
            f"line {grid.lines[reading.rows.index(lost[0])]}: {len(lost):,} codes such as {quote(lost[0])} extend no "
            f"other, though others like them do; restore any missing rows or lost zeros, {_ACCEPT}"
        )
    lettered = [code for code in parents if code.isalpha() and not parents[code]]
    if 2 < len(lettered) < len(parents) / 2 and 2 * len(set(lettered) - set(parents.values())) > len(
        lettered
    ):
        raise ValueError(
            f"the sections {quote(lettered[0])} to {quote(lettered[-1])} are not each followed by their "
            f"codes, so nothing tells what they hold; put each above its codes, {_ACCEPT}"
        )
    strays, depths = _strays(reading)
    is_partly_ordered = max(10, 0.05 * len(depths)) < len(strays) < 0.8 * len(depths) and depths != sorted(
        depths
    )
    if is_partly_ordered and len(set(map(len, parents))) == 1:
        raise ValueError(
            f"the rows are in the order of a tree, but {len(strays):,} codes such as {quote(strays[0])} do not "
            f"follow the code that they extend; add a column of parents or of levels, {_ACCEPT}"
        )


def _strays(reading: Reading) -> tuple[list[str], list[int]]:
    """The codes whose row is outside their parent's branch, and each row's depth."""
    strays, depths, branch = [], [], list[Hashable]()
    for node in dict.fromkeys(filter(None, reading.rows)):
        if (parent := reading.above.get(node)) and parent not in branch:
            strays.append(str(node))
        branch = [node]
        while up := reading.above.get(branch[-1]):
            branch.append(up)
        depths.append(len(branch))
    return strays, depths


def has_second_sign(reading: Reading) -> bool:
    """Whether more than the look of the codes says that they nest."""
    nodes = reading.nodes
    edges = [(node, up) for node, up in enumerate(nodes.parents) if up]
    grams = [
        set(re.findall(r"(?=([^\W\d]{5}|[^\x00-\u2e7f]{2}))", fold(x))) for x in nodes.titles or nodes.keys
    ]
    echoes, by_chance = (
        sum(not grams[node].isdisjoint(grams[edges[at - shift][1]]) for at, (node, _) in enumerate(edges))
        for shift in (0, len(edges) // 2)
    )
    if echoes > max(2 * by_chance, 0.1 * len(edges), 3):  # titles take up their parent's words
        return True
    strays, depths = _strays(reading)
    if 2 * sum(len(nodes.keys[node]) == len(nodes.keys[up]) for node, up in edges) > len(edges):
        return False  # codes of one width are in the tree's order whenever they are sorted
    # Else the rows' order is one; or that every longer code finds its parent among the few shorter ones.
    sizes = Counter(map(len, nodes.keys))
    chance = math.prod(min(sizes[len(nodes.keys[up])] / 10 ** len(nodes.keys[up]), 1) for _, up in edges)
    return len(strays) <= 0.05 * len(depths) or chance < 0.01


def other_parents(reading: Reading, spec: Spec) -> tuple[str | None, str | None]:
    """A remark on the codes whose digits give another parent; and an objection, if many are left on top."""
    ours, digits = _with_digits(reading)
    differing = [code for code, up in digits.items() if up and up != ours[code]]
    if not differing:
        return None, None
    code, tops = differing[0], [code for code in differing if not ours[code]]
    remark = (
        f"Nodes that would have another parent if nested by the codes' digits: {len(differing):,}, such as "
        f"{quote(code)} under {quote(str(digits[code]))}, not {quote(ours[code]) if ours[code] else 'at the top'}."
    )
    many = spec.level is not None and len(tops) >= max(5, len(ours) / 50)
    return (
        remark,
        f"{quote(tops[0])} and {len(tops) - 1:,} more at the top extend other codes" if many else None,
    )


def beside_their_parents(reading: Reading) -> str | None:
    """The objection to nested JSON or XML in which many codes stand beside those that they extend."""
    ours, digits = _with_digits(reading)
    beside = [code for code, up in digits.items() if up and ours[up] == ours[code]]
    if 4 * len(beside) > len(ours):
        return f"{len(beside):,} codes stand beside one that they extend, as {quote(beside[0])} does"
    return None


def _with_digits(reading: Reading) -> tuple[dict[str, str], Parents]:
    """Each code's parent in the reading, and by its digits if those nest."""
    keys = reading.nodes.keys
    ours = {key: keys[up] if up else "" for key, up in zip(keys[1:], reading.nodes.parents[1:], strict=True)}
    are_plain = reading.nodes.titles and all(map(is_code, ours)) and not are_row_numbers(ours)
    digits = code_parents(ours) if are_plain else {}
    return ours, digits if many_nest(digits) and nest_by_design(digits) else {}
