"""The figures of `mpifed value`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpifed.report.style import ROLE_COLOURS, Picture, canvas, styled
from mpifed.results.files import replacing
from mpifed.results.reader import StoredRun

_MOST_NAMED = 30  # more clients are sorted by value, and lose their names
_MOST_BARS = 2000  # more than the picture has pixels for
_NAME_LENGTH = 16


def pictures(run: StoredRun, label: str) -> Iterator[Picture]:
    if len(run.values):
        caption = f"What each client is worth in {label}."
        yield Picture("values", caption, _figure_of(run))


def write_chart(run: StoredRun, path: Path) -> None:
    with styled(), replacing(path) as draft:
        _figure_of(run).savefig(draft)


def value_figure(table: pd.DataFrame, title: str) -> Figure:
    is_named = len(table) <= _MOST_NAMED
    figure, axes = canvas("client" if is_named else "clients, from the most valuable down", "value")
    axes.set_title(title, loc="left", fontsize="medium")
    if not is_named:
        table = table.sort_values("value", ascending=False, kind="stable", ignore_index=True)
        table.index += 1
    shown = np.unique(np.linspace(0, len(table) - 1, _MOST_BARS).round().astype(int))
    width = (0.8 if len(table) <= 100 else 1) * len(table) / len(shown)
    table = table.iloc[shown]
    roles = table["role"] if "role" in table else pd.Series("honest", table.index)
    for role, colour in ROLE_COLOURS.items():
        if len(own := table[roles == role]):
            label = role if "role" in table else None
            axes.bar(own.index, own["value"], width, color=colour, linewidth=0, label=label)
    _draw_errors(axes, table, is_named)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.grid(False, axis="x")
    axes.use_sticky_edges = False
    axes.margins(x=0.02)
    if is_named:
        _name_bars(axes, table)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=3)
    return figure


def _figure_of(run: StoredRun) -> Figure:
    facts = run.info["valuation"]
    return value_figure(run.values, f"{facts['method']}, by test {facts['utility']}")


def _draw_errors(axes: Axes, table: pd.DataFrame, is_named: bool) -> None:
    values, errors, label = table["value"], table["stderr"].fillna(0), "± one standard error"
    if not errors.any():
        return
    style = {"capsize": 3, "elinewidth": 1} if is_named else {"elinewidth": 0.4, "alpha": 0.45}
    axes.errorbar(table.index, values, errors, fmt="none", ecolor="black", label=label, **style)


def _name_bars(axes: Axes, table: pd.DataFrame) -> None:
    names = [
        name if len(name) <= _NAME_LENGTH else f"{name[:7]}…{name[-8:]}" for name in table["name"]
    ]
    is_crowded = len(names) * (max(map(len, names)) + 1) > 66
    size = "small" if len(names) > 20 else "medium"
    axes.set_xticks(table.index, names, rotation=90 * is_crowded, fontsize=size)
