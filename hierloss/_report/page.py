"""Pages that need no script and no other file, and report.html as one."""

from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hierloss._core.hierarchy import Hierarchy, outline, size_of, tables_of
from hierloss._report.outcomes import Findings, OperatingPoint, Outcomes, likely_range
from hierloss._report.plots import counts_plot, learning_plot, reliability_plot, tradeoff_plot
from hierloss._tables.writers import write_text


def write_report(path: str | Path, findings: Findings) -> None:
    """Write the page for `findings`, whole or not at all."""
    if not len(findings.target):
        raise ValueError(f"there are no {findings.split} rows to report on")
    outcomes = Outcomes(findings)
    write_page(
        path,
        "report.html",
        findings.tree,
        run=findings,
        size=size_of(findings.tree),
        outline=outline(findings.tree),
        outcomes=outcomes,
        plots=_plots(findings, outcomes),
        likely_range=likely_range,
    )


def write_page(path: str | Path, template: str, tree: Any, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("hierloss._report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, number="{:,}".format, file_name=lambda file: Path(file).name)
    write_text(
        path, environment.get_template(template).render(tree=tree, steps=partial(_steps, tree), **values)
    )


def percent(share: float) -> str:
    """A share to a tenth of a per cent, never rounded to all or to none."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def _steps(tree: Hierarchy, node: int, below: int | None = None) -> list[tuple[str | None, str]]:
    """The code and the name of each node on the way down from `below`, or the root, to `node`."""
    levels, names = tables_of(tree).levels, tree.names
    first = 1 if below is None else levels[below] + 1
    path = tables_of(tree).ancestors[node, first : levels[node] + 1].tolist()
    return [(tree.codes[v] if tree.codes and tree.codes[v] != names[v] else None, names[v]) for v in path]


def _plots(findings: Findings, outcomes: Outcomes) -> dict[str, str | None]:
    """The plots that have something to show."""
    learning = partial(learning_plot, findings.history, findings.best_epoch)
    plots = {
        "distance": learning("val/tree_distance", "Distance on validation rows"),
        "loss": learning("train/loss", "Loss on training rows"),
    }
    if any(point.coverage > 0 for point in findings.tradeoff):
        default = OperatingPoint(
            outcomes.answered / outcomes.rows,
            outcomes.correct / max(outcomes.answered, 1),
            outcomes.mean_level,
        )
        plots["coverage"] = tradeoff_plot(findings.tradeoff, default, "coverage", "Rows answered")
        if findings.tree.height > 1:
            plots["depth"] = tradeoff_plot(findings.tradeoff, default, "mean_level", "Average level reached")
    if bins := outcomes.reliability():
        plots |= {"reliability": reliability_plot(bins), "counts": counts_plot(bins)}
    return plots
