"""Random trees in every layout, with the clutter of real files, give the same tree or a refusal."""

import csv
import io
import json
import random
from typing import NamedTuple
from xml.sax.saxutils import quoteattr

import pytest

from hierloss.io import read_hierarchy
from tests.taxonomies.test_taxonomy_files import workbook
from tests.taxonomies.test_taxonomy_kinds import offers

WORDS = [
    *["Farming", "Mining", "Retail", "Fish", "Coal", "Bread", "Tools", "Paper"],
    *["Glass", "Steel", "Care", "Music", "Travel", "Water", "Timber", "Wool"],
]
AWKWARD = [
    *["Family", "Group", "Name", "Other", "NA", "None", "Level crossings", "Parent support"],
    *["Café crème", "хлеб"],
    *["Oils, fats", "Horses; live", "Radio/TV", 'Pipes 12"', "R&D (other)", "3D printing", "Repairs: bikes"],
    *["Goods n.e.c.", "Men's wear", "Type 2 diabetes", "Hi-fi - home", "St. Ives", "A|B tests", "Covid-19"],
]
EXTRAS = {
    "notes": lambda rng, _: rng.choice(
        ["", "This covers; among others, the\nmaking and the selling of it.", "See above."]
    ),
    "valid from": lambda rng, _: f"20{rng.randint(10, 12)}-01-01",
    "status": lambda rng, _: rng.choice(["current", "current", "new"]),
    "count": lambda rng, _: str(rng.randint(0, 5000)),
    "url": lambda _, row: f"https://example.org/{row * 37}",
    "seq": lambda _, row: str(row + 1),
}


class Node(NamedTuple):
    path: tuple[str, ...]
    steps: tuple[int, ...]  # its place among its siblings, and that of each ancestor
    is_leaf: bool


def random_tree(rng):
    """The nodes of a tree, each before its children. The names are unique."""
    names = [f"{a} {b.lower()}" for a in WORDS for b in WORDS if a != b]
    names = rng.sample(names, 130) + WORDS + rng.sample(AWKWARD, rng.choice([0, len(AWKWARD)]))
    rng.shuffle(names)
    height = rng.randint(2, 4)

    def below(path, steps):
        for step in range(1, rng.randint(1 if path else 2, 3) + 1):
            is_leaf = len(path) + 1 == height or (step > 1 and rng.random() < 0.2)
            yield (node := Node((*path, names.pop()), (*steps, step), is_leaf))
            yield from () if is_leaf else below(node.path, node.steps)

    return list(below((), ()))


def random_codes(rng, nodes, *, nested):
    """A code for each path, and none for the root's."""
    styles = [
        lambda steps: "".join(map(str, steps)),
        lambda steps: "0" + "".join(map(str, steps)),
        lambda steps: ".".join(map(str, steps)),
        lambda steps: "".join(f"{step:02}" for step in steps),
        lambda steps: "".join(f"{step + 10}" for step in steps).ljust(8, "0"),
        lambda steps: "ABC"[steps[0] - 1] + "".join(map(str, steps[1:])),
    ]
    if nested or rng.random() < 0.5:
        codes = map(rng.choice(styles), (node.steps for node in nodes))
    else:
        codes = map(
            rng.choice(["{}", "n{}"]).format, rng.sample(range(1, rng.choice([200, 10**5])), len(nodes))
        )
    return {(): ""} | {node.path: code for node, code in zip(nodes, codes, strict=True)}


def table_rows(layout, rng, nodes):
    """The header and the rows of the tree in this layout."""
    code = random_codes(rng, nodes, nested=layout in ("codes", "coded levels"))
    paths, leaves = [node.path for node in nodes], [node.path for node in nodes if node.is_leaf]
    levels = range(1, max(map(len, paths)) + 1)
    ranks = rng.choice(
        [[f"Level {j}" for j in levels], ["Section", "Division", "Group", "Class"][: len(levels)]]
    )

    def at(path, level):
        return path[level - 1] if level <= len(path) else ""

    match layout:
        case "paths":
            return ["path"], [[" > ".join(path)] for path in rng.choice([paths, leaves])]
        case "coded paths":
            return ["id", "path"], [[code[path], " > ".join(path)] for path in paths]
        case "levels":
            return ranks, [[at(path, j) for j in levels] for path in rng.choice([paths, leaves])]
        case "stepped levels":
            return ranks, [[path[-1] * (j == len(path)) for j in levels] for path in paths]
        case "coded levels":
            header = [cell for rank in ranks for cell in (f"{rank} code", f"{rank} name")]
            return header, [
                [cell for j in levels for cell in (code[path[:j]] * (j <= len(path)), at(path, j))]
                for path in leaves
            ]
        case "level column":
            return ["level", "code", "title"], [[str(len(path)), code[path], path[-1]] for path in paths]
        case "codes":
            return ["code", "title"], [[code[path], path[-1]] for path in paths]
        case "edges":
            return ["parent", "child"], [list(("All", *path)[-2:]) for path in rng.sample(paths, len(paths))]
        case "parents":
            rows = [[code[path], code[path[:-1]], path[-1]] for path in rng.sample(paths, len(paths))]
            return ["id", "parent_id", "name"], rows


def write_table(file, rng, header, rows):
    """Write it as text or a workbook, perhaps with extra columns, a title, spacer rows and a footnote."""
    extras = rng.sample(sorted(EXTRAS), rng.choice([0, 0, 1, 3]))
    for name in extras:
        place = rng.choice([0, len(header)]) if name == "seq" else len(header)
        header.insert(place, name)
        for at, row in enumerate(rows):
            row.insert(place, EXTRAS[name](rng, at))
    for _ in range(rng.choice([0, 3])):
        rows.insert(rng.randrange(1, len(rows)), [""] * len(header))
    if extras or rng.random() < 0.8:
        rows = [*[["Classification of things, 2024"], []] * rng.randint(0, 1), header, *rows]
        rows += [[], ["Source: the office for such things."]] * rng.randint(0, 1)
    if rng.random() < 0.1:
        workbook(file, Sheet=rows)
    else:
        csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t")).writerows(rows)
        file.write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))


def file_text(layout, rng, nodes):
    code, paths = random_codes(rng, nodes, nested=layout == "coded lines"), [node.path for node in nodes]

    def nest(make, above=()):
        return [make(path, nest(make, path)) for path in paths if path[:-1] == above]

    match layout:
        case "lines":
            return "\n".join(map(" > ".join, paths))
        case "coded lines":
            gap = rng.choice([" ", " - ", "\t"])
            return "\n".join(code[path] + gap + path[-1] for path in paths)
        case "outline":
            indent, bullet = rng.choice(["\t", "  ", "    "]), rng.choice(["", "- "])
            return "\n".join(indent * (len(path) - 1) + bullet + path[-1] for path in paths)
        case "json":
            return json.dumps(
                nest(lambda path, below: {"id": code[path], "name": path[-1], "children": below})
            )
        case "xml":
            tops = nest(
                lambda path, x: f'<node id="{code[path]}" name={quoteattr(path[-1])}>{"".join(x)}</node>'
            )
            return f"<tree>{''.join(tops)}</tree>"
        case "newick":
            tops = nest(
                lambda path, x: f"({','.join(x)})" * bool(x) + "'{}'".format(path[-1].replace("'", "''"))
            )
            return f"({','.join(tops)});"
        case "obo":
            stanzas = (
                f"[Term]\nid: {code[path]}\nname: {path[-1]}\n"
                + f"is_a: {code[path[:-1]]}\n" * (len(path) > 1)
                for path in paths
            )
            return "\n".join(stanzas)
        case "turtle":
            return "@prefix s: <http://www.w3.org/2004/02/skos/core#> .\n" + "\n".join(
                f"<{code[path]}> a s:Concept ; s:prefLabel {json.dumps(path[-1])} "
                + f"; s:broader <{code[path[:-1]]}> " * (len(path) > 1)
                + "."
                for path in paths
            )


TABLES = [
    *["paths", "coded paths", "levels", "stepped levels", "coded levels", "level column", "codes", "edges"],
    "parents",
]
TEXTS = ["lines", "coded lines", "outline", "json", "xml", "newick", "obo", "turtle"]


def write_random_tree(file, layout, seed):
    """Write a random tree in this layout, and return its paths."""
    nodes = random_tree(rng := random.Random(f"{layout} {seed}"))
    if layout in TABLES:
        write_table(file, rng, *table_rows(layout, rng, nodes))
    else:
        file.write_text(file_text(layout, rng, nodes), encoding="utf-8")
    return {node.path for node in nodes}


@pytest.mark.parametrize("layout", TABLES + TEXTS)
def test_the_same_tree_or_a_refusal_that_offers_it(tmp_path, layout):
    refused = 0
    for seed in range(40):
        paths = write_random_tree(file := tmp_path / str(seed), layout, seed)
        try:
            tree = read_hierarchy(file)
        except ValueError as error:
            refused += not any(set(read_hierarchy(file, **x).paths[1:]) == paths for x in offers(error))
        else:
            assert set(tree.paths[1:]) == paths, file
    assert refused <= 2
