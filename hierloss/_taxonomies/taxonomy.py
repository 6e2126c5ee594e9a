"""A taxonomy file in any format into a tree, what it says about the nodes, and how it was read."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from hierloss._core.graph import LabelGraph, as_graph, with_edges
from hierloss._core.hierarchy import Hierarchy, outline, size_of
from hierloss._settings import TaxonomyOptions, as_list
from hierloss._tables.reading import open_table
from hierloss._tables.source import File, Source
from hierloss._tables.table import is_json
from hierloss._taxonomies import evidence, nested, tabular
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import (
    MAX_NODES,
    Choice,
    Doubt,
    Reading,
    Spec,
    Text,
    checked_hierarchy,
    too_large,
)
from hierloss._taxonomies.standards import RDF_FORMATS, is_newick, read_newick, read_obo, read_rdf
from hierloss._taxonomies.xml import is_xml, read_claml, read_xml, top_tag

_TURTLE = re.compile(r"^\s*(@prefix|@base|PREFIX|BASE)\s[^\n]*<|^<\w+:[^\s<>]*>\s+(a\s|<\w+:)", re.MULTILINE)
# By format, a mark that each node needs, so that a file far past the limit is refused before it is parsed.
_MARKS = {"text": r"\n", "obo": r"\[Term]", "newick": "[,(]", "turtle": r"\.\n", "json": "{", "jsonld": "{"}
Fit = Callable[[Hierarchy], tuple[float, float]]  # the shares of some labels that are nodes, and leaves


@dataclass(frozen=True)
class Taxonomy:
    """The tree in a taxonomy file, how the file was read, and what else it says about the nodes."""

    file: Path
    tree: Hierarchy
    spec: Spec
    remarks: list[str]  # what was left out, or does not agree
    texts: dict[int, list[Text]]  # by node
    retired: dict[str, str]  # the titles of the codes that it marks as obsolete
    other_edges: list[tuple[str, str]]  # with `keep_parent="all"`, those that the tree lacks

    @cached_property
    def graph(self) -> LabelGraph:
        """A file of edges or an ontology gives the graph of its edges; any other tree keeps its paths."""
        is_edges = self.spec.kind == "edges" or self.spec.format in ("obo", *RDF_FORMATS)
        if not (self.other_edges or (is_edges and (self.tree.lengths[1:] == 1).all())):
            return as_graph(self.tree)
        try:
            return with_edges(self.tree, self.other_edges)
        except ValueError as error:
            raise ValueError(f"{self.file}: {error}") from None

    @property
    def description(self) -> str:
        return "\n".join([f"{self.file}: {self.spec}", *self.remarks])

    def summary(self) -> str:
        """The description, the size and the levels of the tree, and the top of it."""
        tree = self.tree
        sizes, leaves = tree.levels.bincount().tolist(), tree.levels[tree.leaves].bincount().tolist()
        table = [f"{'level':>5} {'nodes':>10} {'leaves':>10}"]
        table += [f"{j:>5} {sizes[j]:>10,} {leaves[j]:>10,}" for j in range(1, tree.height + 1)]
        kinds = Counter(kind for texts in self.texts.values() for kind in {text.kind for text in texts})
        texts = "".join(f"; {count:,} with {kind}s" for kind, count in sorted(kinds.items()))
        return "\n".join([self.description, "", size_of(tree) + texts, "", *table, "", outline(tree)])


def read_taxonomy(
    file: File, options: TaxonomyOptions, *, internal_labels: bool = False, fit: Fit | None = None
) -> Taxonomy:
    """Read a taxonomy in any format. Every `ValueError` starts with the file's name.

    `fit` says how well labelled rows match a tree, which is the best evidence for one reading over another.
    """
    source = Source(file, options.encoding)
    try:
        spec, reading = _best_matched(source, options, fit)
        tree = checked_hierarchy(reading.nodes, internal_labels=internal_labels)
    except ValueError as error:
        message = str(error)
        if not message.startswith((f"{source.file} ", f"{source.file},", f"{source.file}:")):
            message = f"{source.file}{',' if message.startswith('line ') else ':'} {message}"
        raise ValueError(message) from None
    texts = {}
    if reading.texts:
        keys = (tree.names, tree.decode(range(len(tree))), tree.codes or ())
        nodes = {key: node for each in keys for node, key in enumerate(each)}
        texts = {nodes[key]: list(dict.fromkeys(x)) for key, x in reading.texts.items() if x and key in nodes}
    if reading.retired:
        reading.remarks.append(f"Nodes left out as obsolete: {len(reading.retired):,}.")
    if others := list(dict.fromkeys(getattr(reading.nodes, "other_edges", ()))):
        reading.remarks.append(f"It is a graph. Edges beyond each node's first parent: {len(others):,}.")
    return Taxonomy(source.file, tree, spec, reading.remarks, texts, reading.retired, others)


def _best_matched(source: Source, options: TaxonomyOptions, fit: Fit | None) -> tuple[Spec, Reading]:
    """The file's own reading; or, if it lacks most labels, one of another column or sheet with them."""
    found = _settled(source, options, fit)
    if fit and (share := fit(checked_hierarchy(found[1].nodes))[0]) < 0.5:
        for changes in found[1].others:
            with suppress(ValueError):
                other = _settled(source, replace(options, **changes), fit)
                if fit(checked_hierarchy(other[1].nodes))[0] > max(2 * share, 0.5):
                    other[1].remarks.append(f"The labelled rows choose this reading: {_flags(changes)}")
                    return other
    return found


def _settled(source: Source, options: TaxonomyOptions, fit: Fit | None) -> tuple[Spec, Reading]:
    """A reading that is beyond doubt, or that the labels single out; else a refusal with the choices."""
    try:
        return _read(source, options)
    except Doubt as doubt:
        offers = _offers(source, options, doubt)
        fits = [fit(tree) for _, tree in offers] if fit and not doubt.is_final else []
        matched = [at for at, (share, _) in enumerate(fits) if share >= max(0.9 * max(fits)[0], 0.5)]
        # Labels that are all leaves are also the second sign that codes need.
        is_sign = matched and offers[matched[0]][0].by_look and fits[matched[0]][1] > 0.98
        if is_sign or len(matched) == 1 < len(offers):
            return _read(source, replace(options, **offers[matched[0]][0].options))
        shown = [offers[at] for at in matched] or offers
        raise ValueError("\n\n".join([str(doubt), *(_offer(*x) for x in shown[:2])])) from None


def _offers(source: Source, options: TaxonomyOptions, doubt: Doubt) -> list[tuple[Choice, Hierarchy]]:
    """Each distinct tree that the choices give, when the file is read again with their options."""
    offers: list[tuple[Choice, Hierarchy]] = []
    for choice in doubt.choices[:6]:
        try:
            tree = checked_hierarchy(_read(source, changed := replace(options, **choice.options))[1].nodes)
            if all(tree != other for _, other in offers):
                offers.append((choice, tree))
        except ValueError as error:
            more = _offers(source, changed, error) if isinstance(error, Doubt) and changed != options else []
            offers += [(x._replace(options=choice.options | x.options), tree) for x, tree in more]
    return offers


def _offer(choice: Choice, tree: Hierarchy) -> str:
    written = {
        name: f"[{','.join(map(str, x))}]" if isinstance(x, list) else x for name, x in choice.options.items()
    }
    return (
        f"It could be {choice.nesting}{f', but {choice.doubt}' if choice.doubt else ''}: {size_of(tree)}.\n"
        f"{outline(tree, listed=(3, 2, 1))}\n  Options: {_flags(choice.options)}\n"
        f"  In a run: {shlex.join(f'data.taxonomy_options.{name}={x}' for name, x in written.items())}\n"
        f"  In Python: {', '.join(f'{name}={value!r}' for name, value in choice.options.items())}"
    )


def _flags(options: dict[str, Any]) -> str:
    return shlex.join(str(x) for name, value in options.items() for x in (f"--{name}", *as_list(value)))


def _guess_format(source: Source, options: TaxonomyOptions) -> str:
    if source.format != "text":
        return source.format
    if options.kind in ("json", "newick"):
        return options.kind
    head = "".join(line[:10_000] for line in source.head)
    if is_json(source):
        return "jsonld" if re.search(r'"@(context|graph|id)"\s*:', head) else "json"
    if _TURTLE.search(head):
        return "turtle"
    if is_xml(head):
        return {"RDF": "rdfxml", "ClaML": "claml"}.get(top_tag(source), "xml")
    if re.search(r"^(format-version: |\[Term\]\s*^id: )", head, re.MULTILINE):
        return "obo"
    return "newick" if options.kind is None and is_newick(source) else "text"


def _read(source: Source, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    spec = Spec(format=options.format or _guess_format(source, options))
    if spec.format == "workbook":
        return tabular.read_workbook(source, spec, options)
    if spec.format in ("parquet", "npy"):
        if len(table := open_table(source, (), keep=True).whole()) > MAX_NODES:
            raise ValueError(too_large())
        rows = zip(table.lines.tolist(), table.frame.to_numpy().tolist(), strict=True)
        return tabular.read_grid(Grid.of(list(rows), table.header), spec, options)
    spec, mark = replace(spec, encoding=source.encoding), _MARKS.get(spec.format, "<[^/]")
    blocks = iter(partial(lambda lines: "".join(islice(lines, 100_000)), source.lines()), "")
    if sum(len(re.findall(mark, block)) for block in blocks) + 1 >= MAX_NODES:
        raise ValueError(too_large())
    if spec.format == "text":
        return tabular.read_text(source, spec, options)
    if spec.format == "newick":
        return spec, read_newick(source, options)
    if spec.format == "obo":
        return spec, read_obo(source, options)
    if spec.format in RDF_FORMATS:
        return read_rdf(source, spec, options)
    if spec.format == "claml":
        return read_claml(source, spec, options)
    value = read_xml(source, options) if spec.format == "xml" else nested.read_value(source, options)
    found = nested.read_nested(value, options)
    if isinstance(found, Grid):
        return tabular.read_grid(found, spec, options)
    if not (options.format or options.kind) and (doubt := evidence.beside_their_parents(found)):
        raise Doubt(
            "it is unclear how its nodes nest",
            [Choice({"format": spec.format}, "nested as it is written", doubt)],
        )
    return spec, found
