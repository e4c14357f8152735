"""The figures of `mpifed incentive`: each measure alone, beside the same federated."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpifed.report.style import COLOURS, Picture, canvas, whole_ticks
from mpifed.results.reader import StoredRun

_ALONE, _FEDERATED = COLOURS[1], COLOURS[0]
_MAX_BARS = 40


def pictures(run: StoredRun, label: str) -> Iterator[Picture]:
    if len(scores := run.client_eval):
        caption = f"Test accuracy by epoch in {label}; the band spans the devices that train alone."
        yield Picture("local-against-federated", caption, _accuracy(run, scores))
    if "b_fed" not in (devices := run.devices):
        return
    figure, axes = canvas("device", "examples")
    _pairs(axes, devices["b_local_mapped"], devices["b_fed"])
    figure.legend(loc="outside upper center", ncols=2)
    caption = (
        f"The examples that each device uses alone, and would give when federated, in {label}."
    )
    yield Picture("contribution", caption, figure)
    if server := run.info["incentive"]["server"]:
        caption = f"Utilities in {label}, at the measured accuracies and from the curve."
        yield Picture("utility", caption, _utility(devices, server))


def _accuracy(run: StoredRun, scores: pd.DataFrame) -> Figure:
    figure, axes = canvas("epoch", "test accuracy")
    rounds, per_epoch = run.rounds.dropna(subset="test_accuracy"), run.settings["eval_every"]
    alone = scores.query("model == 'alone' and metric == 'accuracy'").groupby("round")["value"]
    epochs, marker = alone.mean().index / per_epoch, "o" if len(rounds) <= 30 else ""
    axes.fill_between(epochs, alone.min(), alone.max(), color=_ALONE, alpha=0.25, linewidth=0)
    look: dict[str, Any] = {"marker": marker, "markersize": 3.5}
    axes.plot(epochs, alone.mean(), "--", color=_ALONE, label="alone, mean of the devices", **look)
    federated = rounds["round"] / per_epoch, rounds["test_accuracy"]
    axes.plot(*federated, color=_FEDERATED, label="federated", **look)
    axes.legend()
    return figure


def _utility(devices: pd.DataFrame, server: dict[str, float]) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    own, servers, predicted = figure.subplots(1, 3, width_ratios=[4, 1, 1])
    own.set(xlabel="device", ylabel="payoff less cost")
    own.xaxis.set_major_locator(whole_ticks())
    _pairs(own, devices["utility_local"], devices["utility_fed"])
    figure.legend(loc="outside upper center", ncols=2)
    for axes, key, name in (
        (servers, "utility", "server"),
        (predicted, "predicted_payoff", "curve"),
    ):
        _pairs(axes, [server[f"{key}_local"]], [server[f"{key}_fed"]])
        axes.set(
            xticks=[], xlabel=name, ylabel="payoff" if name == "server" else "predicted payoff"
        )
    return figure


def _pairs(
    axes: Axes, alone: "pd.Series | list[float]", federated: "pd.Series | list[float]"
) -> None:
    places = np.arange(len(alone))
    kinds = ("alone", alone, _ALONE, -0.2), ("federated", federated, _FEDERATED, 0.2)
    for name, values, colour, shift in kinds:
        if len(places) <= _MAX_BARS:
            axes.bar(places + shift, values, 0.4, color=colour, label=name)
        else:
            axes.plot(places, values, ".", color=colour, markersize=3, label=name)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.grid(False, axis="x")
