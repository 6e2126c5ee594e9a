"""Which column of a taxonomy plays which part, and so how its nodes nest.

From the strongest evidence to the weakest: a parent column; whole paths or a level column; the codes'
digits; the layout.
"""

import re
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from hierloss._settings import TaxonomyOptions
from hierloss._taxonomies.codes import Parents, code_parents, many_nest, nest_by_design, nested_share, orphans
from hierloss._taxonomies.grid import Column, Grid, place
from hierloss._taxonomies.layouts import NO_PARENT, level_ranks
from hierloss._taxonomies.levels import guess_levels, has_named_codes, has_numbered_levels, is_stepped
from hierloss._taxonomies.lines import path_mark
from hierloss._taxonomies.spec import INDENT, Spec, two_readings
from hierloss._taxonomies.words import (
    CHILD,
    CODE,
    DEPTH,
    DESCRIPTION,
    EDGE,
    LENGTH,
    NAME,
    NOTE,
    PARENT,
    PATH,
    RANK,
    are_codes,
    are_row_numbers,
    bare_code,
    is_number,
    language_words,
    text_kind,
    words,
)


class Roles:
    """Guesses which columns hold the codes, titles, parents and levels, where the options do not say."""

    def __init__(self, grid: Grid, options: TaxonomyOptions) -> None:
        self.grid, self.options, self.columns = grid, options, grid.columns
        named = {role: getattr(options, role) for role in ("code", "title", "parent", "level")}
        self.given = {role: grid.find(name) for role, name in named.items() if name is not None}

    def spec(self, spec: Spec, kind: str | None = None) -> Spec:
        """`spec` with the columns filled in: for this kind, or the one with the best evidence."""
        kind = kind or self.options.kind or self._guess_kind()
        if kind in ("edges", "parents"):
            spec = self._linked_spec(spec, kind)
        elif kind == "levels":
            spec = self._levels_spec(spec)
        elif kind == "codes":
            codes = self.nested_codes or self.given.get("code")
            codes = codes or max(self.columns, key=lambda c: (c.says(CODE), c.coded))
            spec = replace(spec, kind=kind, code=codes.at, title=place(self._title_column(codes)))
        elif kind == "paths":
            spec = self._paths_spec(spec)
        else:
            raise ValueError(f"this is a table, so its kind cannot be {kind!r}")
        rest = [column for column in self.columns if column.at not in spec.used and not column.coded]
        texts = [(column.at, text_kind(column.header)) for column in rest]
        return replace(spec, texts=tuple((at, kind) for at, kind in texts if kind))

    def other_kinds(self, spec: Spec) -> list[str]:
        """The kinds besides that of `spec` that the grid could be read as, to check it against."""
        has = {
            "levels": self.level or has_numbered_levels(self.grid),
            "paths": self.path,
            "codes": self.nested_codes,
        }
        return [kind for kind in has if has[kind] and kind != spec.kind]

    def _guess_kind(self) -> str:
        if "parent" in self.given:
            return "parents"
        if "level" in self.given or any("grandparent" in words(column.header) for column in self.columns):
            return "levels"
        if len(self.columns) > 1 and any(c.says(PARENT) for c in self.columns) and not self.options.sep:
            return "parents"
        if self.path:
            column, mark = self.path  # a few titles may hold a > of their own
            few = 4 * sum(mark in cell for cell in column.cells) <= len(self.grid)
            if self.options.sep or not (few and (self.nested_codes or self.links)):
                return "paths"
        if has_numbered_levels(self.grid) or is_stepped(self.grid) or has_named_codes(self.grid):
            return "levels"
        if len(self.ends) == 2 and self.ends[0].coded == self.ends[1].coded and not self.level:
            return self._kind_of_pairs()
        if self._lists_children():
            return "edges"
        if self.links:
            parents, ids = self.links
            both_count_up = all(are_row_numbers(c.values) for c in self.links)
            if parents.header and both_count_up and not self.nested_codes:
                first = f"{parents.header!r} is the {ids.header!r} of each row's parent"
                raise two_readings(first, "it numbers something else", "parents", "levels")
            return "parents"
        if self.nested_codes and not self.level:
            return "codes"
        return "levels" if self.level or len(self.columns) > 1 or self._is_indented() else "paths"

    def _kind_of_pairs(self) -> str:
        """The kind of a table of two like columns, which may be edges, two levels or a list with notes."""
        a, b = self.ends
        edges = [(x, y) for x, y in zip(a.cells, b.cells, strict=True) if x != y]
        linked = ({x for x, _ in edges} & {y for _, y in edges}) - {""}
        if a.says(RANK) and b.says(RANK):
            return "edges" if 2 * len(linked) >= min(len(a.values), len(b.values)) else "levels"
        if linked or self.length:
            return "edges"
        if self.given or any(c.prose or c.says(NOTE | DESCRIPTION) for c in self.ends):
            return "codes" if self.nested_codes else "paths"
        if len(self.grid) > 2 and min(a.variety, b.variety) > 0.9 and not a.says(EDGE):
            raise two_readings(
                "each row is a parent and its only child", "this is a flat list", "edges", "paths"
            )
        return "levels" if a.cells[0] and not a.full else "edges"

    def _lists_children(self) -> bool:
        """Whether each row is a parent and all its children."""
        first = self.columns[0]
        rows = ["\0".join(row).rstrip("\0").split("\0") for row in self.grid.rows]  # without empty ends
        later = [cell for row in rows for cell in row[1:]]
        if len(self.columns) < 3 or first.variety < 1 or "" in later or first.coded != are_codes(later):
            return False
        linked = first.values.intersection(cell for row in rows for cell in row[1:] if cell != row[0])
        if linked and (len(set(later)) == len(later) or (2 * len(linked) >= len(rows) and not self.links)):
            return True
        ragged = all(column.variety == 1 or not column.full for column in self.columns)
        if ragged and not (self.grid.header or self.nested_codes or self.links or self.level):
            first_reading, second = "each row is a path from the top down", "a parent and all its children"
            raise two_readings(first_reading, second, "levels", "edges")
        return False

    def _is_indented(self) -> bool:
        indents = self.grid.indents
        least = 0 if self.options.kind == "levels" else len(indents) / 4
        return indents[0] == min(indents) and len(indents) - indents.count(indents[0]) > least

    @cached_property
    def _code_parents(self) -> dict[Column, Parents]:
        """The columns in which many codes extend another, with each code's parent."""
        coded = [column for column in self.columns if column.coded and not column.incidental]
        fits = [c for c in coded if len(c.values) > 0.7 * sum(map(bool, c.cells))]
        fits = [self.given["code"]] if "code" in self.given else fits
        found = {c: code_parents(c.cells) for c in fits if not are_row_numbers(c.values)}
        return {column: parents for column, parents in found.items() if many_nest(parents)}

    @cached_property
    def nested_codes(self) -> Column | None:
        """The column of codes that extend their parents', as `011` does `01`."""
        fits = {
            c: (c.variety > 0.6, "://" not in min(c.values), round(nested_share(parents), 1))
            for c, parents in self._code_parents.items()
            if self.options.kind or nest_by_design(parents)
            if c is self.columns[0] or c.says(CODE) or not orphans(parents)
        }
        return max(fits, key=fits.__getitem__, default=None)

    @cached_property
    def level(self) -> Column | None:
        """The column that states each row's level, as a number or as a word such as `Division`."""
        return self.given.get("level") or next(filter(self._states_levels, self.columns), None)

    def _states_levels(self, column: Column) -> bool:
        """Whether a column's few values are levels: by its header, the codes, or the order of the rows."""
        few = 1 < len(column.values) <= 20 and column.cells.count("") <= 0.1 * len(self.grid)
        if not few or column.number is not None or column is self.nested_codes or column.incidental:
            return False
        is_titles = max(map(len, column.values)) > 30 or set() < words(column.header) <= NAME
        if is_titles and not column.says(DEPTH):
            return False
        ranks, numbers = level_ranks(column.cells), all(map(str.isdecimal, column.values))
        if numbers and column.says(DEPTH) and words(column.header) <= DEPTH:
            return True
        if self.nested_codes:
            pairs = zip(self.nested_codes.cells, column.cells, strict=True)
            rank = {bare_code(code): ranks.get(level, 0) for code, level in pairs}
            parents = self._code_parents[self.nested_codes]
            deeper = [rank[code] > rank[up] for code, up in parents.items() if up]
            return sum(deeper) >= 0.9 * len(deeper) and column.variety < (1 if numbers else 0.85)
        given = [ranks[cell] for cell in column.cells if cell]
        steps = [b - a for a, b in pairwise(given)]
        is_outline = given[:2] == [0, 1] and min(steps) < 0 and sum(x > 1 for x in steps) <= 0.02 * len(steps)
        counts_up = column.full and numbers and max(map(int, ranks)) <= len(ranks) <= 12
        no_accident = not column.header or (len(ranks) > 2 and len(given) > 20)
        return is_outline and (column.says(DEPTH) or (counts_up and no_accident))

    @cached_property
    def path(self) -> tuple[Column, str] | None:
        """The column of paths, and the mark between their names."""
        found, sep = [], self.options.sep
        for column in [self.given["title"]] if "title" in self.given else self.columns:
            if sep:
                mark = sep if any(sep in cell for cell in column.values) else None
            else:
                mark = path_mark(column.cells, unusual=self._could_be_paths(column))
            if mark and 2 * column.cells.count("") < len(column.cells) and not column.prose:
                found.append((column, mark))
        return max(found, key=lambda pair: (pair[1] == ">", not pair[0].coded), default=None)

    def _could_be_paths(self, column: Column) -> bool:
        """Whether a column is so likely to hold paths that a mark other than `>` may separate them."""
        is_list = len(self.columns) < 3 and all(c.coded for c in self.columns if c is not column)
        return column.says(PATH) or (is_list and not self.options.kind and not self.nested_codes)

    @cached_property
    def length(self) -> Column | None:
        """The column of edge lengths: one so headed, or a third that alone holds numbers."""
        if self.grid.header:
            return next((c for c in self.columns if c.says(LENGTH) and all(map(is_number, c.values))), None)
        if len(self.columns) != 3 or not all(map(is_number, (last := self.columns[2]).values)):
            return None
        a, b = self.columns[:2]
        could_be_ids = all(map(str.isdecimal, a.values | last.values)) and 1 in (a.variety, last.variety)
        return last if a.coded == b.coded and not could_be_ids else None

    @cached_property
    def ends(self) -> list[Column]:
        """The columns that could hold the ends of an edge."""
        return [column for column in self.columns if column is not self.length]

    @cached_property
    def links(self) -> tuple[Column, Column] | None:
        """The column of parents and the one whose values it refers to."""
        columns = [c for c in self.ends if c.says(PARENT) or not (c.says(DEPTH) or c.incidental)]
        stated = [self.given["parent"]] if "parent" in self.given else [c for c in columns if c.says(PARENT)]
        fits = {}
        for ids in (c for c in columns if c not in stated and (stated or (c.full and c.variety > 0.7))):
            for parents in stated or (column for column in columns if column is not ids):
                named = {p for p, own in zip(parents.cells, ids.cells, strict=True) if p != own} - NO_PARENT
                found = len(named & ids.values)
                all_but_root = found == len(named) - 1 and found >= (1 if ids.coded else 2)
                most = found > 0.7 * len(named) or all_but_root
                if stated or (most and self._could_be_parents(parents, ids)):
                    says_id, alike = ids.says(CODE | CHILD), ids.coded == are_codes(parents.cells)
                    fits[parents, ids] = (found, says_id, alike, not are_row_numbers(ids.values), ids.coded)
        return max(fits, key=fits.__getitem__, default=None)

    def _could_be_parents(self, parents: Column, ids: Column) -> bool:
        """Whether a column of others' ids holds parents, and not levels, former codes or top branches."""
        pairs = [
            (own, p) for own, p in zip(ids.cells, parents.cells, strict=True) if p in ids.values and p != own
        ]
        if self.nested_codes is None:
            is_flag = bool(parents.header) and parents.values <= {"0", "1"}
            return parents is not self.level and not is_flag and 3 * len(pairs) > len(self.grid)
        digits = self._code_parents[self.nested_codes]
        code_of = dict(zip(ids.cells, map(bare_code, self.nested_codes.cells), strict=True))
        chained = not {own for own, _ in pairs}.isdisjoint(p for _, p in pairs)  # as no level's codes are

        def agrees(code: str | None, parent: str) -> bool:
            above = digits.get(code or "")
            return above == parent or bool(chained and above and agrees(above, parent))

        agree = [agrees(code_of[own], code_of[p]) for own, p in pairs if digits.get(code_of[own])]
        return sum(agree) >= (0.5 if chained else 0.8) * len(agree) > 0.2 * len(self.grid)

    def _linked_spec(self, spec: Spec, kind: str) -> Spec:
        """`spec` for rows that name a parent: an edge list, or a table with an id and a parent column."""
        ends, length = self.ends, place(self.length) if self.options.lengths else None
        if len(ends) < 2:
            raise ValueError("each row has one cell, but an edge needs a parent and a child")
        if len(ends) == 2:
            parent, child = self._direction(*ends)
            return replace(spec, kind="edges", parent=parent.at, title=child.at, length=length)
        lists_children = kind == "edges" or (ends[0].says(PARENT) and not all(c.header for c in ends))
        if lists_children and not any(c.says(NAME) or (c.says(PARENT) and c is not ends[0]) for c in ends):
            children = tuple(column.at for column in ends[2:])
            return replace(spec, kind="edges", parent=ends[0].at, title=ends[1].at, children=children)
        parent, referred = self.links or (ends[1], ends[0])
        codes = self.given.get("code") or (None if referred.coded else self._code_column(referred, parent))
        by_name = codes and not referred.coded  # the parents are given by their titles
        title = referred if by_name else self._title_column(codes, referred, parent, self.length)
        if title and not (referred.coded or codes) and title.says(NOTE | DESCRIPTION):
            title = None
        spec = replace(spec, code=(codes or referred).at, title=place(self.given.get("title", title)))
        length = length if self.grid.header else None
        return replace(spec, kind="parents", parent=parent.at, referred=referred.at, length=length)

    def _direction(self, a: Column, b: Column) -> tuple[Column, Column]:
        """The columns of parents and of children: as the header says, or the way round that makes a tree."""
        for up, down in ((a, b), (b, a)):
            if up is self.given.get("parent") or (up.says(PARENT) and not down.says(PARENT)):
                return up, down
        if self.options.kind:
            return (a, b) if self.options.kind == "edges" else (b, a)
        if a.says(CHILD) != b.says(CHILD):
            return (b, a) if a.says(CHILD) else (a, b)
        edges = {(x, y) for x, y in zip(a.cells, b.cells, strict=True) if x and y and x != y}
        # How many edges give a node a further parent, if the parent comes first and if it comes second.
        extra_forwards, extra_backwards = (len(edges) - len({edge[end] for edge in edges}) for end in (1, 0))
        if (extra_forwards, extra_backwards) == (1, 0) and b.full and not self.options.keep_parent:
            children = [y for _, y in edges]
            child = max(children, key=children.count)
            first = f"the parent comes first and {child!r} has two parents (see keep_parent)"
            raise two_readings(first, "the child comes first", "edges", "parents")
        marked_top = not b.full and a.variety == 1 and not a.values.isdisjoint(b.values)
        return (b, a) if marked_top or extra_forwards > 2 * extra_backwards + 1 else (a, b)

    def _levels_spec(self, spec: Spec) -> Spec:
        """`spec` for a level column, indentation or a column for each level; failing those, a list."""
        stated = "level" in self.given or (self.level and not has_numbered_levels(self.grid))
        if stated or (len(self.columns) < 3 and self._is_indented() and not is_stepped(self.grid)):
            title = self._title_column(self.level, self.nested_codes)
            codes = self.nested_codes or self._code_column(*filter(None, (title, self.level)))
            title = title or (None if codes else self.columns[-1])
            level = self.level.at if self.level else INDENT
            return replace(spec, kind="levels", level=level, code=place(codes), title=place(title))
        levels = guess_levels(self.grid, self.options, self.given.values())
        taken = [column for column in self.columns if any(column.at in level for level in levels)]
        if len(levels) < 2 and not self.options.kind:
            if self._is_indented():
                title = self._title_column()
                codes = self._code_column(title)
                return replace(spec, kind="levels", level=INDENT, code=place(codes), title=place(title))
            return self.spec(spec, "codes") if self.nested_codes else self._paths_spec(spec)
        title = self._title_column(*taken) if any(level.name is None for level in levels) else None
        codes = self._code_column(*taken) if levels[-1].code is None else None
        codes = codes if codes and (codes.variety > 0.9 or "code" in self.given) else None
        return replace(spec, kind="levels", levels=levels, code=place(codes), title=place(title))

    def _paths_spec(self, spec: Spec) -> Spec:
        """`spec` for a column of paths, or a flat list."""
        column, mark = self.path or (self._title_column() or self.columns[-1], None)
        codes = self._code_column(column)
        if not mark and self._code_parents and not self.nested_codes and not self.options.kind:
            raise two_readings(
                "the codes nest by their digits", "they are the ids of a flat list", "codes", "paths"
            )
        indented = sum(indent > self.grid.indents[0] + 1 for indent in self.grid.indents)
        if not mark and 10 * indented > len(self.grid) and not self.options.kind:
            raise two_readings("the indented names are children", "this is a flat list", "levels", "paths")
        if not mark and not codes and any(re.search(r">(?! ?[=0-9])", cell) for cell in column.values):
            mark = self.options.sep or ">"  # a few paths among names; `Age > 65` is a name
        return replace(spec, kind="paths", title=column.at, code=place(codes), sep=mark)

    def _code_column(self, *taken: Column | None) -> Column | None:
        """The column that gives a code of its own to each node that the `taken` columns name."""
        nodes = len(set(zip(*(column.cells for column in taken if column), strict=True)))
        coded = [
            c
            for c in self.columns
            if c not in taken and c.coded and len(c.values) > 0.7 * nodes and not c.incidental
            if c.says(CODE) or not c.says(NOTE | DEPTH | PARENT | LENGTH)
        ]
        best = max(coded, key=lambda c: (c.says(CODE), not are_row_numbers(c.values)), default=None)
        return self.given.get("code", best)

    def _title_column(self, *taken: Column | None) -> Column | None:
        """The column that best names each row's node."""
        language = language_words(self.options.language or "en")
        others = [c for c in self.columns if c not in taken and not c.says(PARENT)]
        named = [c for c in others if c.says(NAME) or (not c.coded and c.variety > 0.4)]

        def fit(c: Column) -> tuple[bool, ...]:
            complete = c.cells.count("") <= 0.1 * len(self.grid)
            plain, says_name = not (c.says(NOTE) or c.prose), c.says(NAME)
            return c.variety > 0.4, plain or says_name, complete, c.says(language), says_name, plain

        return self.given.get("title", max(named, key=fit, default=None))
