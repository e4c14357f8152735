"""How an attack fared, and what it looked like to the server."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from mpifed.report.style import COLOURS, ROLE_COLOURS, canvas, log_y, whole_ticks
from mpifed.results.reader import StoredRun

_SCORES = {"accuracy": "test accuracy", "attack_success": "attack success"}
_LOOKS: dict[str, tuple[str, dict[str, Any]]] = {
    "global": ("global model", {"linestyle": "-", "marker": "o"}),
    "unboosted": ("attacker's, before boosting", {"linestyle": ":", "marker": "v"}),
    "boosted": ("attacker's, after boosting", {"linestyle": "--", "marker": "^"}),
}
_DETECTORS = {"distance_flag": "distance check", "accuracy_flag": "accuracy check"}
_MOST_MARKERS = 40
_MOST_RANGES = 60
_HISTOGRAM_ROUNDS = 4
_HISTOGRAM_REACH = 0.2


def attack_facts(run: StoredRun) -> dict[str, str]:
    """The last attack success, and rates over all clients of all rounds."""
    facts, cohorts = {}, run.cohorts
    if len(success := _known(run.rounds, "attack_success")):
        facts["attack success"] = f"{success.iloc[-1]:.4f}"
    shares = {"kept": {"attacker": "attackers' updates kept", "honest": "honest updates kept"}} | {
        flag: {"attacker": f"{name}: true positives", "honest": f"{name}: false positives"}
        for flag, name in _DETECTORS.items()
    }
    for column, titles in shares.items():
        for role, title in titles.items() if column in cohorts else ():
            if len(marks := cohorts.loc[cohorts["role"] == role, column].dropna()):
                facts[title] = f"{marks.mean():.1%} of {len(marks):,}"
    return facts


def attack_figure(runs: Mapping[str, StoredRun]) -> Figure | None:
    """Accuracy above attack success, if a run has the latter or its attacker's own scores."""
    curves = {label: _curves(run) for label, run in runs.items()}
    drawn = {key for own in curves.values() for key in own}
    if drawn <= {("accuracy", "global")}:
        return None
    scores = [score for score in _SCORES if any(key[0] == score for key in drawn)]
    models = [model for model in _LOOKS if any(key[1] == model for key in drawn)]
    keys = len(runs) if len(runs) > 1 else 0
    figure = Figure(figsize=(6.4, 1 + 2.1 * len(scores) + 0.22 * keys), layout="constrained")
    grid = figure.subplots(len(scores), sharex=True, squeeze=False)[:, 0]
    colours = dict(zip(runs, itertools.cycle(COLOURS), strict=False))
    alone = dict(zip(_LOOKS, (COLOURS[0], COLOURS[2], COLOURS[5]), strict=True))
    for label, own in curves.items():
        for (score, model), values in own.items():
            is_global = model == "global"
            grid[scores.index(score)].plot(
                values,
                **_LOOKS[model][1],
                color=colours[label] if keys else alone[model],
                linewidth=1.6 if is_global else 0.9,
                markersize=(3.5 if is_global else 5) * (len(values) <= _MOST_MARKERS),
                fillstyle="full" if is_global else "none",
                zorder=3 if is_global else 2,
            )
    for axes, score in zip(grid, scores, strict=True):
        axes.set(ylabel=_SCORES[score], ylim=(-0.04, 1.04))
    grid[-1].set_xlabel("round")
    grid[-1].xaxis.set_major_locator(whole_ticks())
    if len(models) > 1:
        handles = [
            Line2D(
                [],
                [],
                **_LOOKS[model][1],
                color="#595959" if keys else alone[model],
                fillstyle="full" if model == "global" else "none",
                linewidth=1,
                label=_LOOKS[model][0],
            )
            for model in models
        ]
        figure.legend(handles=handles, loc="outside upper center", ncols=3, fontsize=8.5)
    if keys:
        patches = [Patch(color=colour, label=label) for label, colour in colours.items()]
        figure.legend(handles=patches, loc="outside lower center")
    return figure


def _curves(run: StoredRun) -> dict[tuple[str, str], pd.Series]:
    """By score and model. Several attackers' own scores are averaged."""
    rounds, own = run.rounds, run.client_eval
    curves = {
        ("accuracy", "global"): _known(rounds, "test_accuracy"),
        ("attack_success", "global"): _known(rounds, "attack_success"),
    }
    for score, model in itertools.product(_SCORES, ("unboosted", "boosted")) if len(own) else ():
        chosen = own[(own["metric"] == score) & (own["model"] == model)]
        curves[score, model] = chosen.groupby("round")["value"].mean().dropna()
    return {key: values for key, values in curves.items() if len(values)}


def _known(rounds: pd.DataFrame, column: str) -> pd.Series:
    return rounds.set_index("round")[column].dropna() if column in rounds else pd.Series()


def distance_figure(rounds: pd.DataFrame) -> Figure | None:
    ranges = {
        role: pd.DataFrame({e: _known(rounds, f"{role}_distance_{e}") for e in ("min", "max")})
        for role in ROLE_COLOURS
    }
    ranges = {
        role: ends[np.isfinite(ends).all(axis=1)] for role, ends in ranges.items() if len(ends)
    }
    if not (ranges := {role: ends for role, ends in ranges.items() if len(ends)}):
        return None
    stride = -(-len(rounds) // _MOST_RANGES)
    x_label = "round" if stride == 1 else f"round (a bar spans the ranges of {stride:,} rounds)"
    figure, axes = canvas(x_label, "distance between two updates")
    thickness = min(8, 130 * stride / len(rounds))
    shift = min(0.2, len(rounds) / 80)  # about half a bar, so that the two lie side by side
    for place, (role, ends) in enumerate(ranges.items()):
        blocks = ends.groupby((ends.index - 1) // stride).agg({"min": "min", "max": "max"})
        x = (blocks.index + 0.5 + shift * (2 * place + 1 - len(ranges))) * stride + 0.5
        colour = ROLE_COLOURS[role]
        axes.vlines(x, blocks["min"], blocks["max"], colour, linewidth=thickness)
        axes.plot(x, blocks.mean(axis=1), color=colour, linewidth=0.6, alpha=0.5)
        # The caps keep a range of no width in sight.
        axes.plot(x, blocks, "_", color=colour, markersize=thickness, markeredgewidth=1.5)
    every = pd.concat(ranges.values()).to_numpy()
    if every.min() > 0 and every.max() > 30 * every.min():
        log_y(axes)
    else:
        axes.set_ylim(bottom=0)
    axes.set_xlim(0.4, rounds["round"].max() + 0.1 + stride / 2)
    axes.grid(False, axis="x")
    names = {"honest": "two honest clients", "attacker": "an attacker and an honest client"}
    keys = [Patch(color=ROLE_COLOURS[role], label=names[role]) for role in ranges]
    figure.legend(handles=keys, loc="outside upper center", ncols=2)
    return figure


def histogram_figure(histograms: pd.DataFrame) -> Figure | None:
    if histograms.empty:
        return None
    roles = histograms.groupby("round")["role"].nunique()
    numbers = roles.index[roles == roles.max()]
    spread = np.linspace(len(numbers) - 1, 0, _HISTOGRAM_ROUNDS).round().astype(int)
    numbers = numbers[np.unique(spread)]
    shown = histograms[histograms["round"].isin(numbers)]
    counts = shown.filter(regex=r"^bin\d+$")
    edges = np.linspace(-_HISTOGRAM_REACH, _HISTOGRAM_REACH, counts.shape[1] + 1)
    occupied = counts.to_numpy().any(axis=0)
    reach = np.abs([edges[:-1][occupied], edges[1:][occupied]]).max(initial=0) or _HISTOGRAM_REACH

    figure = Figure(figsize=(6.4, 1.3 + 1.2 * len(numbers)), layout="constrained")
    grid = figure.subplots(len(numbers), sharex=True, sharey=True, squeeze=False)[:, 0]
    top = 2 * max(counts.to_numpy().max(), 5)
    log_y(grid[0])
    grid[0].set(xlim=(-1.05 * reach, 1.05 * reach), ylim=(0.6, top))
    grid[0].locator_params("x", nbins=6)
    for axes, number in zip(grid, numbers, strict=True):
        _draw_histograms(axes, shown[shown["round"] == number], counts.columns, edges)
        axes.set_title(f"round {number}", loc="left", fontsize=10)
    grid[-1].set_xlabel("an entry of the update (kernels only)")
    figure.supylabel("entries", fontsize=10)
    keys = [Patch(color=c, label=r) for r, c in ROLE_COLOURS.items() if (shown["role"] == r).any()]
    figure.legend(handles=keys, loc="outside upper center", ncols=2)
    return figure


def _draw_histograms(axes: Axes, rows: pd.DataFrame, bins: pd.Index, edges: np.ndarray) -> None:
    remarks = []
    for _, row in rows.sort_values("role").iterrows():
        counts, colour = row[bins].to_numpy(float), ROLE_COLOURS[row["role"]]
        axes.stairs(counts, edges, fill=True, color=colour, alpha=0.3, linewidth=0)
        axes.stairs(counts, edges, color=colour, linewidth=0.7)
        if row["below"] or row["above"]:
            remarks.append(
                f"{row['role']}: {row['below']:,.0f} below −{_HISTOGRAM_REACH}, "
                f"{row['above']:,.0f} above {_HISTOGRAM_REACH}"
            )
        elif not counts.any():
            remarks.append(f"{row['role']}: all zero")
    axes.set_title("\n".join(remarks) or "none out of range", loc="right", fontsize=8)
    axes.minorticks_off()
