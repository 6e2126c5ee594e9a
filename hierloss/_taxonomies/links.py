"""Reading rows that name a node's parent: edge lists, and tables with an id and a parent column."""

from hierloss._settings import TaxonomyOptions
from hierloss._tables.spelling import as_number, fold, lost_zero, nearest, quote
from hierloss._taxonomies.builders import Links, edge_length
from hierloss._taxonomies.cells import plain_titles, row_texts
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import Reading, Spec
from hierloss._taxonomies.vocabulary import NAME, PARENT
from hierloss._taxonomies.words import is_code

NO_PARENT = {"", "0", "-1", "-", "#", "null", "none", "nan", "na", "n/a", "\\n"}


def read_edges(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A parent and a child on each row, perhaps with a length; or a parent and all its children."""
    links, children = Links(options), set(grid[spec.title]).union(*(grid[at] for at in spec.children))
    spelt = {fold(name): name for name in children}
    for line, (parent, size, *listed) in grid.read(spec.parent, spec.length, spec.title, *spec.children):
        if spec.children and not parent:
            raise ValueError(f"line {line}: the first cell, for the parent, is empty; fill it in")
        parent = parent if parent in children else spelt.get(fold(parent), parent)
        for child in filter(None, listed if any(listed) else [parent]):
            links.add(line, parent or None, child, length=edge_length(parent and size, child, line=line))
    return Reading(links.nodes())


def read_parents(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A node on each row, with its id, its parent's id and perhaps a title."""
    owners: dict[str, set[str]] = {}  # the ids of the rows that a parent's cell can refer to
    for _, (name, code) in grid.read(spec.referred, spec.code):
        owners.setdefault(name, set()).add(code)
    loose = {fold(name): codes for name, codes in owners.items()}
    named = next((c.at for c in grid.columns if c.says(PARENT) and c.says(NAME)), None)
    links, unused = Links(options), []
    rowless: dict[str, int] = {}  # parents without a row, and the line where each first appears
    rows = zip(grid.read(spec.code, spec.parent, spec.length, named), plain_titles(grid, spec), strict=True)
    for (line, (code, parent, size, parent_title)), title in rows:
        if not code and parent:
            raise ValueError(
                f"line {line}: {quote(title or parent)} has no id; give it one, or remove the row"
            )
        if not code or not (title or parent or spec.title is None or is_code(code)):
            unused.append(line)
            continue
        found = parent and (owners.get(parent) or loose.get(fold(parent)))
        if found and len(found) > 1:
            raise ValueError(f"line {line}: the parent {quote(parent)} names {len(found)} nodes; give its id")
        if found or fold(parent) in NO_PARENT:
            parent = next(iter(found or [""]))
        else:
            rowless.setdefault(parent, line)
            if spec.title is not None and parent_title:
                links.titles[parent] = parent_title
        length = edge_length(parent and size, code, line=line)
        links.add(line, parent or None, code, title=title, length=length)
    if rowless and None in links.parents.values():  # the tops are marked, so these are mistakes
        parent, line = next(iter(rowless.items()))
        raise ValueError(f"line {line}: the parent {quote(parent)} has no row{_hint(parent, sorted(owners))}")
    remark = f"Parents that have no row, and are taken for top nodes: {len(rowless):,}."
    remarks = [remark] if len(rowless) > 1 else []
    return Reading(links.nodes(), row_texts(grid, spec, grid[spec.code]), unused=unused, remarks=remarks)


def _hint(parent: str, ids: list[str]) -> str:
    """The end of the message on a parent without a row: the id that it may stand for, and what to do."""
    if code := next((x for x in ids if as_number(x) == as_number(parent) is not None), None):
        return f", but {code!r} has; {lost_zero(parent, code)}"
    near = nearest(parent, ids)
    return "; add one or correct it" + (f" (the nearest is {quote(near)})" if near else "")
