"""Reading rows that are paths: in one cell, or with a column for each level."""

from hierloss._core.paths import split_path
from hierloss._settings import TaxonomyOptions
from hierloss._tables.spelling import quote_all
from hierloss._taxonomies.builders import Branches
from hierloss._taxonomies.cells import UncodedRows, plain_titles, row_texts
from hierloss._taxonomies.codes import code_parents
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.levels import omits_repeats
from hierloss._taxonomies.spec import Reading, Spec
from hierloss._taxonomies.words import bare_code, is_code

_ROOT, _SECTION = -2, -1  # the levels above the first column's
_NOTHING = {"", "-", "–", "NULL"}  # in the levels below a row's last


def read_paths(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """`A > B` on each row, with or without a code; or, without a `sep`, a flat list."""
    tree, keys, unused, mark = Branches(options), [], [], spec.sep
    paths = grid[spec.title] if mark else plain_titles(grid, spec)
    for line, path, code in zip(grid.lines, paths, grid[spec.code], strict=True):
        node = 0
        if not path and not is_code(code):
            unused.append(line)
        elif mark:
            for name in split_path(path if mark == ">" else path.removeprefix(mark).removesuffix(mark), mark):
                node = tree.add(line, node, name)
            tree.set_code(line, node, code)
        else:
            node = tree.add(line, 0, path.replace(r"\>", ">"), code=code)
        keys.append(tree.key(node) if spec.texts else "")
    return Reading(tree.with_cases_merged().nodes(), row_texts(grid, spec, keys), unused=unused)


def read_levels(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """Each row is a path from left to right. Empty cells on the left may stand for those above them."""
    top = spec.levels[0]
    fills_down = omits_repeats(grid[top.name if top.code is None else top.code])
    sections = {code for code in code_parents(grid[top.code]).values() if code and code.isalpha()}
    places = sorted({at for level in spec.levels for at in level if at is not None})
    tree, uncoded, keys = Branches(options), UncodedRows(), []
    above = {_ROOT: 0}  # the nodes of the last row, by level
    rows = zip(grid.read(*places), grid[spec.code], plain_titles(grid, spec), grid.rows, strict=True)
    for (line, cells), row_code, row_title, row in rows:
        steps, stray = _steps(dict(zip(places, cells, strict=True)), spec)
        title, first, last = row_title or stray, min(steps, default=0), max(steps, default=0)
        if not steps or (first == last and spec.levels[first].code is not None and not steps[first][0]):
            uncoded.add(line, max(title, *cells, key=len) or max(row, key=len), tree.key(max(above.values())))
            keys.append("")
            continue
        has_gap = last - first >= len(steps) or (first and not (fills_down and len(above) > 1))
        if has_gap and not all(code and name for code, name in steps.values()):
            written = [max(steps.get(level, [""])) for level in range(len(spec.levels))]
            raise ValueError(f"line {line}: the levels {quote_all(written)} have a gap; fill it in")
        if first == last == 0 and steps[0][0] in sections:  # which share a column with the codes below them
            steps, first, last = {_SECTION: steps[0]}, _SECTION, _SECTION
        above = {level: node for level, node in above.items() if level < (first if fills_down else 0)}
        for level, (code, name) in steps.items():
            name = name or (title if fills_down or level == last else "")
            above[level] = tree.add(line, above[max(above)], name, code=code)
        tree.set_code(line, above[last], row_code)
        keys.append(tree.key(above[last]) if spec.texts else "")
    return uncoded.reading(tree.with_cases_merged().nodes(), row_texts(grid, spec, keys))


def _steps(cells: dict[int, str], spec: Spec) -> tuple[dict[int, tuple[str, str]], str]:
    """A row's code and name at each level that it has, and any title that has strayed among its codes."""
    steps: dict[int, tuple[str, str]] = {}
    stray, code_columns = "", {level.code for level in spec.levels}
    for level, (code_at, name_at) in enumerate(spec.levels):
        code = "" if code_at is None else bare_code(cells.pop(code_at, ""))
        if not is_code(code) and (" " in code or (steps and name_at is None and len(code) > 5)):
            code, stray = "", code
        is_own = name_at is not None and (code or name_at not in code_columns)
        name = cells.pop(name_at or 0, "") if is_own else ""
        if code or name:
            steps[level] = code, name
    while len(steps) > 1 and set(steps[max(steps)]) <= _NOTHING:
        del steps[max(steps)]
    return steps, stray
