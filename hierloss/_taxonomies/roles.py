"""The ways in which a taxonomy's columns could make a tree. `evidence` says which of them holds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from hierloss._settings import TaxonomyOptions
from hierloss._taxonomies import levels
from hierloss._taxonomies.codes import Parents, code_parents, many_nest, nest_by_design, nested_share, orphans
from hierloss._taxonomies.grid import Column, Grid, place, tidy_row
from hierloss._taxonomies.layouts import NO_PARENT, level_ranks
from hierloss._taxonomies.lines import path_mark
from hierloss._taxonomies.spec import INDENT, Level, Spec
from hierloss._taxonomies.words import (
    NOTES,
    are_codes,
    are_row_numbers,
    bare_code,
    is_code,
    is_in,
    is_number,
    topics,
)


class Roles:
    """Finds the columns of codes, titles, parents and levels, where the options do not name them."""

    def __init__(self, grid: Grid, base: Spec, options: TaxonomyOptions) -> None:
        self.grid, self.base, self.options, self.columns = grid, base, options, grid.columns
        named = {role: getattr(options, role) for role in ("code", "title", "parent", "level")}
        self.given = {role: grid.find(name) for role, name in named.items() if name is not None}
        self.language = options.language or "en"

    def proposals(self) -> Iterator[Spec]:
        """From the strongest evidence to the weakest: parents, paths, stated levels, digits, the layout."""
        kind, has_parent = self.options.kind, "parent" in self.given
        if kind in ("edges", "parents") or (has_parent and not kind):
            yield self._linked(kind or "parents")
        elif kind == "levels" or ("level" in self.given and not kind):
            yield from self._by_stated_levels()
            yield from self._by_layout()
            yield self._by_columns(levels.given_levels(self.columns, self.language))
        elif kind in ("paths", "codes"):
            yield from [self._by_paths()] if kind == "paths" else self._by_codes()
        elif kind:
            raise ValueError(f"this is a table, so its kind cannot be {kind!r}")
        else:
            yield from self._guesses()

    def _guesses(self) -> Iterator[Spec]:
        is_levels = self.options.sep or "grandparent" in " ".join(self.grid.header).lower()
        if any(column.says("parent") for column in self.columns) and self.columns[1:] and not is_levels:
            yield self._linked("parents")
        if self.path:
            column, mark = self.path  # a few titles may hold a > of their own
            few = 4 * sum(mark in cell for cell in column.cells) <= len(self.grid)
            if self.options.sep or not (few and (self.nested_codes or self.links)):
                yield self._by_paths()
        is_stepped = sum(not column.full for column in self.columns) > 1 and not self.columns[0].full
        is_numbered = len({column.number for column in self.columns} - {None}) > 1
        if not (is_stepped or is_numbered):
            yield from self._by_links()
        yield from self._by_stated_levels()
        if self.nested_codes and not is_stepped:
            yield from self._by_codes()
        yield from self._by_layout()
        if is_stepped:
            yield from self._by_links()
        if self._code_parents:
            yield from self._by_codes()
        yield self._by_paths()

    def _by_links(self) -> Iterator[Spec]:
        """Rows that name a parent, though no header says so."""
        if len(self.ends) == 2 and self.ends[0].coded == self.ends[1].coded and not self.level:
            yield from self._by_pairs(*self.ends)
            return
        rows = list(map(tidy_row, self.grid.rows))
        first, later = self.columns[0], [cell for row in rows for cell in row[1:]]
        if self.columns[2:] and first.variety == 1 and "" not in later and first.coded == are_codes(later):
            linked = first.values.intersection(cell for row in rows for cell in row[1:] if cell != row[0])
            is_tree = len(set(later)) == len(later) or (2 * len(linked) >= len(rows) and not self.links)
            is_plain = not (self.grid.header or self.nested_codes or self.links or self.level)
            if linked and is_tree:
                yield self._linked("edges")
            elif is_plain and all(column.variety == 1 or not column.full for column in self.columns):
                yield replace(self._linked("edges"), doubt="each row could also be a path")
        if self.links:
            count_up = all(column.header and are_row_numbers(column.values) for column in self.links)
            doubt = f"{self.links[0].header!r} could number something else"
            yield replace(
                self._linked("parents"), doubt=doubt if count_up and not self.nested_codes else None
            )

    def _by_pairs(self, a: Column, b: Column) -> Iterator[Spec]:
        """Two like columns as edges, unless they are levels or a list with notes."""
        edges = _edges(a, b)
        linked = {x for x, _ in edges} & {y for _, y in edges}
        are_ranks = a.says("rank") and b.says("rank") and 2 * len(linked) < min(len(a.values), len(b.values))
        has_notes = any(c.prose or c.says(*NOTES, "number", "description") for c in (a, b))
        if are_ranks or (not (linked or self.length) and (self.given or has_notes or not a.full)):
            return
        spec, is_said = (
            self._linked("parents"),
            self.options.keep_parent or a.says("child") or b.says("child"),
        )
        if b.full and not is_said and _further_parents(a, b) == (1, 0):
            spec = replace(
                spec, parent=b.at, title=a.at, doubt="the other way round, one node has two parents"
            )
        elif (
            not (linked or self.length or a.says("edge")) and min(a.variety, b.variety) > 0.9 and a.cells[2:]
        ):
            spec = replace(spec, doubt="no parent has a second child")
        yield spec

    def _linked(self, kind: str) -> Spec:
        """An edge list, or a table with an id and a parent column."""
        ends, length = self.ends, place(self.length) if self.options.lengths else None
        if len(ends) < 2:
            raise ValueError("each row has one cell, but an edge needs a parent and a child")
        if len(ends) == 2:
            parent, child = self._direction(*ends)
            return replace(self.base, kind="edges", parent=parent.at, title=child.at, length=length)
        lists_children = kind == "edges" or (ends[0].says("parent") and not all(c.header for c in ends))
        if lists_children and not any(
            c.says("name") or (c.says("parent") and c is not ends[0]) for c in ends
        ):
            children = tuple(column.at for column in ends[2:])
            return replace(self.base, kind="edges", parent=ends[0].at, title=ends[1].at, children=children)
        parent, referred = self.links or (ends[1], ends[0])
        codes = self._code_column(referred, parent)
        if referred.coded and "code" not in self.given:  # a key is the code, unless there is one too
            is_better = codes and codes.variety == 1 and codes.header.lower() == "code"
            codes = codes if is_better and "code" not in referred.header.lower() else None
        by_name = codes and not referred.coded  # the parents are given by their titles
        title = referred if by_name else self._title_column(codes or referred, referred, parent, self.length)
        if title and not (referred.coded or codes) and title.says(*NOTES, "number", "description"):
            title = None
        spec = replace(self.base, code=(codes or referred).at, title=place(self.given.get("title", title)))
        length = length if self.grid.header else None
        return replace(spec, kind="parents", parent=parent.at, referred=referred.at, length=length)

    def _direction(self, a: Column, b: Column) -> tuple[Column, Column]:
        """The columns of parents and of children: as the header says, or the way round that makes a tree."""
        for up, down in ((a, b), (b, a)):
            if up is self.given.get("parent") or (up.says("parent") and not down.says("parent")):
                return up, down
        if self.options.kind:
            return (a, b) if self.options.kind == "edges" else (b, a)
        if a.says("child") != b.says("child"):
            return (b, a) if a.says("child") else (a, b)
        forwards, backwards = _further_parents(a, b)
        marked_top = not b.full and a.variety == 1 and not a.values.isdisjoint(b.values)
        return (b, a) if marked_top or forwards > 2 * backwards + 1 else (a, b)

    def _by_stated_levels(self) -> Iterator[Spec]:
        """Columns that the options or the headers give as levels, or a column with each row's level."""
        columns = [c for c in self.columns if c not in self.given.values()]
        stated = levels.numbered_levels([c for c in columns if not c.aside], self.language)
        if self.options.columns and (self.options.kind or not (self.level or self.nested_codes)):
            stated = levels.given_levels(columns, self.language)
        if len(stated) > 1 and "level" not in self.given:
            yield self._by_columns(stated)
        if self.grid.is_dashed and "level" not in self.given:
            yield self._outline(INDENT)
        if level := self.level:
            is_sure = self.given or self.nested_codes or level.says("depth") or not level.header
            yield replace(
                self._outline(level.at), doubt=None if is_sure else f"{level.header!r} may be no level"
            )

    def _by_layout(self) -> Iterator[Spec]:
        """A column for each level, or indentation."""
        indents, least = self.grid.indents, 0 if self.options.kind else len(self.grid) / 10
        indented = sum(indent > indents[0] for indent in indents) if indents[0] == min(indents) else 0
        if diagonal := levels.diagonal_levels(self.grid):
            yield self._by_columns(diagonal)
        columns = [c for c in self.columns if c not in self.given.values() and not c.aside]
        columns = [c for c in columns if c.number is not None or topics(c.header) != {"depth"}]
        if len(codes := [c for c in columns if c.coded]) == 1 and codes[0].variety > 0.9:
            columns.remove(codes[0])  # each row's own code is no level
        likely = list(levels.likely_levels(columns, self.language))
        for found, is_shown in likely[1:] if self.options.kind else likely:  # that kind means left to right
            if len(found) > 1:
                doubt = "nothing shows that all these columns are levels"
                yield replace(self._by_columns(found), doubt=None if is_shown else doubt)
        if indented > least:
            doubt = "only a few lines are indented"
            yield replace(self._outline(INDENT), doubt=doubt if 4 * indented <= len(self.grid) else None)

    def _by_columns(self, found: tuple[Level, ...]) -> Spec:
        taken = [column for column in self.columns if any(column.at in level for level in found)]
        title = self._title_column(None, *taken) if any(level.name is None for level in found) else None
        codes = self._code_column(*taken) if found[-1].code is None else None
        codes = codes if codes and (codes.variety > 0.9 or "code" in self.given) else None
        if codes and codes.full and "" not in self.grid[found[-1].name]:  # so siblings may share a name
            found, codes = (*found[:-1], Level(codes.at, found[-1].name)), None
        return replace(self.base, kind="levels", levels=found, code=place(codes), title=place(title))

    def _outline(self, level: int) -> Spec:
        title = self._title_column(self.nested_codes, self.level)
        codes = self.nested_codes or self._code_column(*filter(None, (title, self.level)))
        title = title or (None if codes else self.columns[-1])
        return replace(self.base, kind="levels", level=level, code=place(codes), title=place(title))

    def _by_codes(self) -> Iterator[Spec]:
        codes = self.given.get("code") or self.nested_codes or next(iter(self._code_parents), None)
        codes = codes or max(self.columns, key=lambda c: (c.says("code"), c.coded))
        doubt = None if self.nested_codes else "they could be ids of which some happen to extend others"
        title, given = self._title_column(codes), self.given.get("parent")
        others = [c for c in self.columns if c not in (codes, title) and not (c.aside or c is self.level)]
        spec = replace(self.base, kind="codes", code=codes.at, title=place(title), doubt=doubt)
        parent, names = levels.sections(
            others if given or not self.options.kind else [], codes, self.language, given
        )
        if parent:
            is_sure = given or names or parent.says("rank") or all(map(is_code, parent.values))
            doubt = doubt or (None if is_sure else f"{spec.column(parent.at)} may be no level")
            yield replace(spec, parent=parent.at, referred=place(names), doubt=doubt)
        yield spec

    def _by_paths(self) -> Spec:
        """A column of paths, or a flat list."""
        column, mark = self.path or (self._title_column(None) or self.columns[-1], None)
        codes = self._code_column(column)
        if not mark and not codes and any(re.search(r">(?! ?[=0-9])", cell) for cell in column.values):
            mark = self.options.sep or ">"  # a few paths among names; `Age > 65` is a name
        doubt = "its codes seem to nest" if self._code_parents and not mark else None
        return replace(self.base, kind="paths", title=column.at, code=place(codes), sep=mark, doubt=doubt)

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
            if c is self.columns[0] or c.says("code") or not orphans(parents)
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
        is_titles = max(map(len, column.values)) > 30 or topics(column.header) == {"name"}
        if is_titles and not column.says("depth"):
            return False
        ranks, numbers = level_ranks(column.cells), all(x.isdecimal() and len(x) < 3 for x in column.values)
        if numbers and topics(column.header) == {"depth"}:
            return True
        if self.nested_codes:
            pairs = zip(self.nested_codes.cells, column.cells, strict=True)
            rank = {bare_code(code): ranks.get(level, 0) for code, level in pairs}
            deeper = [
                rank[code] > rank[up] for code, up in self._code_parents[self.nested_codes].items() if up
            ]
            return sum(deeper) >= 0.9 * len(deeper) and column.variety < (1 if numbers else 0.85)
        given = [ranks[cell] for cell in column.cells if cell]
        steps = [b - a for a, b in pairwise(given)]
        is_outline = given[:2] == [0, 1] and min(steps) < 0 and sum(x > 1 for x in steps) <= 0.02 * len(steps)
        counts_up = column.full and numbers and max(map(int, ranks)) <= len(ranks) <= 12
        no_accident = not column.header or (len(ranks) > 2 and len(given) > 20)
        return is_outline and (column.says("depth") or (counts_up and no_accident))

    @cached_property
    def path(self) -> tuple[Column, str] | None:
        """The column of paths, and the mark between their names: `>`, or in a likely column another."""
        found, sep = [], self.options.sep
        for column in [self.given["title"]] if "title" in self.given else self.columns:
            is_list = len(self.columns) < 3 and all(c.coded for c in self.columns if c is not column)
            is_likely = column.says("path") or (is_list and not self.options.kind and not self.nested_codes)
            mark = sep or path_mark(column.cells, unusual=is_likely)
            is_filled = 2 * column.cells.count("") < len(column.cells)
            if mark and is_filled and any(mark in cell for cell in column.values) and not column.prose:
                found.append((column, mark))
        return max(found, key=lambda pair: (pair[1] == ">", not pair[0].coded), default=None)

    @cached_property
    def length(self) -> Column | None:
        """The column of edge lengths: one so headed, or a third that alone holds numbers."""
        if self.grid.header:
            return next((c for c in self.columns if c.says("length") and all(map(is_number, c.values))), None)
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
        columns = [c for c in self.ends if c.says("parent") or not (c.says("depth") or c.incidental)]
        stated = (
            [self.given["parent"]] if "parent" in self.given else [c for c in columns if c.says("parent")]
        )
        fits = {}
        for ids in (c for c in columns if c not in stated and (stated or (c.full and c.variety > 0.7))):
            for parents in stated or (column for column in columns if column is not ids):
                named = {p for p, own in zip(parents.cells, ids.cells, strict=True) if p != own} - NO_PARENT
                found = len(named & ids.values)
                all_but_root = found == len(named) - 1 and found >= (1 if ids.coded else 2)
                most = found > 0.7 * len(named) or all_but_root
                if stated or (most and self._could_be_parents(parents, ids)):
                    says_id, alike = ids.says("code", "child"), ids.coded == are_codes(parents.cells)
                    fits[parents, ids] = (found, says_id, alike, not are_row_numbers(ids.values), ids.coded)
        return max(fits, key=fits.__getitem__, default=None)

    def _could_be_parents(self, parents: Column, ids: Column) -> bool:
        """Whether a column of others' ids holds parents, and not levels, flags or top branches."""
        above = {
            x: up for x, up in zip(ids.cells, parents.cells, strict=True) if up in ids.values and up != x
        }
        is_flag = bool(parents.header) and parents.values <= {"0", "1"}
        if is_flag or 3 * len(above) <= len(self.grid):
            return False
        is_deep = len(above.keys() & above.values()) ** 2 >= len(self.grid) / 4  # many parents have one too
        may_overrule = is_deep and (not parents.header or parents.says("rank"))  # unlike `Old code`
        if self.nested_codes is None or (may_overrule and len(parents.values) > len(self.grid) ** 0.5):
            return parents is not self.level
        digits = self._code_parents[self.nested_codes]
        code_of = dict(zip(ids.cells, map(bare_code, self.nested_codes.cells), strict=True))
        return sum(digits.get(code_of[x]) == code_of[up] for x, up in above.items()) >= 0.8 * len(above)

    def _code_column(self, *taken: Column | None) -> Column | None:
        """The column that gives a code of its own to each node that the `taken` columns name."""
        nodes = len(set(zip(*(column.cells for column in taken if column), strict=True)))
        coded = [
            c
            for c in self.columns
            if c not in taken and c.coded and len(c.values) > 0.7 * nodes and not c.incidental
            if c.says("code") or not c.says(*NOTES, "number", "depth", "parent", "length")
        ]

        def fit(c: Column) -> tuple[bool, ...]:
            return (
                len(c.values) >= nodes,
                not are_row_numbers(c.values),
                c.says("code"),
                "-" not in min(c.values),
            )

        return self.given.get("code", max(coded, key=fit, default=None))

    def _title_column(self, codes: Column | None, *taken: Column | None) -> Column | None:
        """The column that best names each row's node, which may have `codes`."""
        others = [c for c in self.columns if c not in (codes, *taken) and not c.says("parent")]
        varied = [c for c in others if len(c.values) > 0.4 * len(codes.values if codes else c.cells)]

        def fit(c: Column) -> tuple[bool, ...]:
            complete = c.cells.count("") <= 0.1 * len(self.grid)
            plain, says_name = not (c.says(*NOTES, "number") or c.prose), c.says("name")
            by_header = is_in(c.header, self.language), says_name, plain
            return c in varied, plain or says_name, complete, *by_header, c.variety > 0.5

        named = [
            c
            for c in others
            if (c.says("name") and c.variety > 0.2) or (c in varied and (c.says("name") or not c.coded))
        ]
        return self.given.get("title", max(named, key=fit, default=None))


def _edges(a: Column, b: Column) -> set[tuple[str, str]]:
    return {(x, y) for x, y in zip(a.cells, b.cells, strict=True) if x and y and x != y}


def _further_parents(a: Column, b: Column) -> tuple[int, ...]:
    """How many edges give a node a further parent, if the parent is in `a` and if it is in `b`."""
    edges = _edges(a, b)
    return tuple(len(edges) - len({edge[end] for edge in edges}) for end in (1, 0))
