"""What accuracy costs: in privacy, and in bytes sent."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, NullFormatter

from mpifed.report.style import COLOURS, canvas
from mpifed.results.reader import StoredRun


def privacy_figure(runs: Mapping[str, StoredRun]) -> Figure | None:
    """A run without a finite ε is a level line at its last score."""
    terms = {label: own for label, run in runs.items() if (own := run.info.get("privacy"))}
    if not any(own["noise"] for own in terms.values()):
        return None
    named = {
        f"{label} (δ = {own['delta']:g}, {own['accountant'].upper()})"
        if (own := terms.get(label))
        else f"{label} (not private)": run
        for label, run in runs.items()
    }
    figure = _against(named, "ε spent", lambda rounds: rounds.get("epsilon", np.inf))
    if figure:
        figure.axes[0].xaxis.set_major_locator(AutoLocator())
        figure.axes[0].set_xlim(left=0)
    return figure


def bytes_figure(runs: Mapping[str, StoredRun]) -> Figure | None:
    if not any(run.settings.get("compress") for run in runs.values()):
        return None
    counted = {label: run for label, run in runs.items() if "bytes_up" in run.rounds}
    figure = _against(counted, "sent by all clients", lambda rounds: rounds["bytes_up"].cumsum())
    if figure:
        axes = figure.axes[0]
        low, high = axes.dataLim.intervalx
        if high > 50 * low > 0:
            axes.set_xscale("log")
        axes.xaxis.set(major_formatter=EngFormatter("B"), minor_formatter=NullFormatter())
    return figure


def _against(
    runs: Mapping[str, StoredRun], x_label: str, cost: Callable[[pd.DataFrame], pd.Series]
) -> Figure | None:
    tables = {label: rounds for label, run in runs.items() if "test_loss" in (rounds := run.rounds)}
    accuracies = (own["test_accuracy"] for own in tables.values() if "test_accuracy" in own)
    score = "test_accuracy" if any(own.notna().any() for own in accuracies) else "test_loss"
    tables = {label: rounds for label, rounds in tables.items() if score in rounds}
    figure, axes = canvas(x_label, score.replace("_", " "))
    for (label, rounds), colour in zip(tables.items(), itertools.cycle(COLOURS), strict=False):
        known = rounds.assign(cost=cost(rounds)).dropna(subset=[score, "cost"])
        if len(known) and np.isinf(known["cost"]).all():
            axes.axhline(known[score].iloc[-1], color=colour, linestyle="--", label=label)
        elif len(known):
            style = "o-" if len(known) <= 30 else "-"
            axes.plot(known["cost"], known[score], style, color=colour, markersize=3.5, label=label)
    if not axes.lines:
        return None
    figure.set_figheight(4 + 0.22 * len(axes.lines))
    figure.legend(loc="outside lower center")
    return figure
