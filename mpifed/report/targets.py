"""How long each setting took to reach a target."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mpifed.core.scores import merit
from mpifed.report import curves, style
from mpifed.report.comparison import Comparison
from mpifed.report.groups import Group
from mpifed.report.style import ALERT, COLOURS, Picture

_MOST_ROWS = 30


def costs(shown: Comparison, group: Group) -> tuple[list[float], list[float]]:
    """Where on the x axis the runs first reached the target, and where the others end."""
    assert shown.target
    column, sign = shown.target.column, merit(shown.target.column, 1)
    reached, ends = [], []
    for run in group.runs:
        known = curves.points(x := shown.x_of(run), run.known(column))
        if len(met := known.x[sign * known.y >= sign * shown.target.value]):
            reached.append(float(met[0]))
        elif len(x) and column in run.rounds:
            ends.append(float(x.iloc[-1]))
    return reached, ends


def mean_cost(shown: Comparison, group: Group) -> float:
    """It is nan unless all runs got there: a mean of those that did would flatter the setting."""
    reached, _ = costs(shown, group)
    return float(np.mean(reached)) if len(reached) == group.planned else np.nan


def summary(shown: Comparison, group: Group) -> str:
    reached, ends = costs(shown, group)
    if len(reached) == group.planned:
        return style.amount(float(np.mean(reached)), shown.options.x)
    return (
        f"{len(reached)} of {group.planned} reached it" if reached else "not reached" * bool(ends)
    )


def title(shown: Comparison) -> str:
    assert shown.target
    return f"{shown.options.x} to {shown.spoken(shown.target.column)} {shown.target.value:g}"


def pictures(shown: Comparison) -> Iterator[Picture]:
    if not shown.target:
        return
    groups, left_out = shown.groups, ""
    if len(groups) > _MOST_ROWS:
        groups, left_out = [line.group for line in shown.panels.lines], shown.panels.left_out
    by_group = {group: own for group in groups if any(own := costs(shown, group))}
    if not by_group:
        return
    labels = [style.wrapped(group.remarked(group.label), 46, 4) for group in by_group]
    each = 0.12 + 0.14 * max(label.count("\n") + 1 for label in labels)
    figure = style.sheet(1.1 + each * len(labels))
    axes = figure.add_subplot()
    for row, (group, (reached, ends)) in enumerate(by_group.items()):
        if not np.isnan(mean := mean_cost(shown, group)):
            axes.barh(row, mean, 0.6, color=COLOURS[4])
        _draw_row(axes, row, reached, ends, summary(shown, group))
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_xlim(left=0)
    axes.grid(False, axis="y")
    curves.set_x_axis(figure, shown, may_be_log=False)
    axes.set_title(title(shown), loc="left", fontsize="medium")
    if any(ends for _, ends in by_group.values()):
        key = Line2D([], [], color=ALERT, marker=">", markersize=6, fillstyle="none", linestyle="")
        style.legend_below(figure, [key], ["a run that had not reached it by then"])
    caption = f"The {title(shown)}, counted to the first evaluation that reached it."
    if any(len(group.runs) > 1 for group in by_group):
        caption += " A dot is a seed, and a bar their mean where all have reached it."
    yield Picture("to-target", f"{caption} {left_out}".rstrip(), figure)


def _draw_row(axes: Axes, row: int, reached: list[float], ends: list[float], text: str) -> None:
    axes.plot(reached, [row] * len(reached), "o", color="black", markersize=3, alpha=0.7)
    axes.plot(ends, [row] * len(ends), ">", color=ALERT, markersize=6, fillstyle="none")
    axes.annotate(text, (1.01, row), xycoords=("axes fraction", "data"), va="center", fontsize=9)
