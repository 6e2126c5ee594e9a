"""Taxonomies that name each node's parent: edge lists, and tables with an id and a parent column."""

from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._builders import Links, edge_length
from hierloss.io._grid import Column, Grid, is_number
from hierloss.io._read_paths import code_column
from hierloss.io._spelling import fold, lost_zero, nearest, option, quote, same_number
from hierloss.io._words import are_codes, are_row_numbers

_NO_PARENT = {"", "0", "-1", "-", "null", "none", "nan", "na", "n/a", "\\n"}


def length_column(grid: Grid) -> Column | None:
    """The column of edge lengths: one so headed, or a third that alone holds numbers."""
    if grid.header:
        return next((c for c in grid.columns if c.says(_words.LENGTH)), None)
    if len(grid.columns) != 3 or not all(map(is_number, (last := grid.columns[2]).values)):
        return None
    a, b = grid.columns[:2]
    could_be_ids = all(map(str.isdecimal, a.values | last.values)) and 1 in (a.variety, last.variety)
    return last if a.coded == b.coded and not could_be_ids else None


def read_edges(grid: Grid, options: TaxonomyOptions) -> Nodes:
    """A parent and a child on each row, perhaps with a length; or a parent and all its children."""
    links, length = Links(options), length_column(grid)
    ends = [column for column in grid.columns if column is not length]
    if len(ends) < 2:
        raise ValueError("each row has one cell, but an edge needs a parent and a child")
    if len(ends) > 2:
        if any(column.says(_words.PARENT) for column in ends[1:]) or any(c.says(_words.NAME) for c in ends):
            return read_parents(grid, options)
        for line, (parent, *listed) in grid.read(*ends):
            if not parent:
                raise ValueError(f"line {line}: the first cell, for the parent, is empty; fill it in")
            links.add(line, None, parent)
            for child in filter(None, listed):
                links.add(line, parent, child)
        return links.nodes()
    parents, children = _direction(ends[0], ends[1], options)
    spelt = {fold(name): name for name in children.values} if parents.values - children.values else {}
    for line, (parent, child, size) in grid.read(parents, children, length if options.lengths else None):
        if parent not in children.values:
            parent = spelt.get(fold(parent), parent)
        links.add(
            line, parent or None, child or parent, length=edge_length(parent and size, child, line=line)
        )
    return links.nodes()


def _direction(a: Column, b: Column, options: TaxonomyOptions) -> tuple[Column, Column]:
    """The parents and the children: as the header says, or the way that makes a tree."""
    for up, down in ((a, b), (b, a)):
        if up.says(_words.PARENT) and not down.says(_words.PARENT):
            return up, down
    if options.kind in ("edges", "parents"):
        return (a, b) if options.kind == "edges" else (b, a)
    if a.says(_words.CHILD) != b.says(_words.CHILD):
        return (b, a) if a.says(_words.CHILD) else (a, b)
    edges = {(x, y) for x, y in zip(a.cells, b.cells, strict=True) if x and y and x != y}
    extra_forwards, extra_backwards = (len(edges) - len({edge[end] for edge in edges}) for end in (1, 0))
    if (extra_forwards, extra_backwards) == (1, 0) and b.full and not options.keep_parent:
        seen = [y for _, y in edges]
        raise ValueError(
            f"either the parent comes first and {quote(max(seen, key=seen.count))} has two parents, or the "
            f"child comes first; set {option('kind', 'edges', 'parents')} for the one or the other, and "
            "keep_parent to keep one of two parents"
        )
    marked_top = not b.full and a.variety == 1 and not a.values.isdisjoint(b.values)
    return (b, a) if marked_top or extra_forwards > 2 * extra_backwards + 1 else (a, b)


def parent_columns(grid: Grid) -> tuple[Column, Column] | None:
    """The column of parents and the one whose values it refers to, if there are such."""
    columns = [
        c for c in grid.columns if not (c.says(_words.DEPTH | _words.LENGTH) and not c.says(_words.PARENT))
    ]
    headed = [column for column in columns if column.says(_words.PARENT)]
    fits = {}
    for ids in (column for column in columns if column not in headed and (headed or column.variety > 0.7)):
        for parents in headed or (column for column in columns if column is not ids):
            named = {p for p, own in zip(parents.cells, ids.cells, strict=True) if p != own} - _NO_PARENT
            found = len(named & ids.values)
            most = found > 0.7 * len(named) or (found == len(named) - 1 > 0 and (found > 1 or ids.coded))
            if headed or (most and ids.full):
                counted = are_row_numbers(ids.values)
                says = ids.says(_words.CODE | _words.CHILD)
                fits[parents, ids] = (
                    found,
                    says,
                    ids.coded == are_codes(parents.cells),
                    not counted,
                    ids.coded,
                )
    return max(fits, key=fits.__getitem__, default=None)


def read_parents(grid: Grid, options: TaxonomyOptions) -> Nodes:
    """A node on each row, with its id, its parent's id and perhaps a name."""
    if len(grid.columns) - (length_column(grid) is not None) <= 2:
        return read_edges(grid, options)
    parents, referred = parent_columns(grid) or (grid.columns[1], grid.columns[0])
    length = length_column(grid) if grid.header and options.lengths else None
    codes = None if referred.coded else code_column(grid, referred, parents)
    ids, titles = (codes, referred) if codes else (referred, grid.title_column(referred, parents, length))
    if titles and not referred.coded and not codes and titles.says(_words.NOTE | _words.DESCRIPTION):
        titles = None
    parent_titles = next((c for c in grid.columns if c.says(_words.PARENT) and c.says(_words.NAME)), None)

    owners: dict[str, set[str]] = {}
    for name, code in zip(referred.cells, ids.cells, strict=True):
        owners.setdefault(name, set()).add(code)
    loose = {fold(name): code for name, code in owners.items()}
    links = Links(options)
    strangers: dict[str, int] = {}  # parents without a row, and where each first appears
    for line, (code, parent, title, size, above) in grid.read(ids, parents, titles, length, parent_titles):
        if not code:
            raise ValueError(
                f"line {line}: {quote(title or parent)} has no id; give it one, or remove the row"
            )
        found = parent and (owners.get(parent) or loose.get(fold(parent)))
        if found and len(found) > 1:
            raise ValueError(f"line {line}: the parent {quote(parent)} names {len(found)} nodes; give its id")
        if found:
            parent = next(iter(found))
        elif fold(parent) in _NO_PARENT:
            parent = ""
        else:
            strangers.setdefault(parent, line)
            if titles and above:
                links.titles[parent] = above
        links.add(
            line, parent or None, code, title=title, length=edge_length(parent and size, code, line=line)
        )
    if strangers and None in links.parents.values():  # the tops are marked, so these are mistakes
        parent, line = next(iter(strangers.items()))
        raise ValueError(f"line {line}: the parent {quote(parent)} has no row{_hint(parent, referred)}")
    return links.nodes()


def _hint(parent: str, ids: Column) -> str:
    if code := same_number(parent, sorted(ids.values)):
        return f", but {code!r} has; {lost_zero(parent, code)}"
    near = nearest(parent, sorted(ids.values))
    return "; add one or correct it" + (f" (the nearest is {quote(near)})" if near else "")
