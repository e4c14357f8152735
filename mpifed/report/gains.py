"""Training alone against federating: over the rounds, and for each client."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from mpifed.core.scores import PERSONAL
from mpifed.report import curves, style
from mpifed.report.comparison import Comparison
from mpifed.report.groups import Group
from mpifed.report.style import ALONE, COLOURS, FEDERATED, PALE, Picture, canvas
from mpifed.results.shown import ShownRun

_MOST_NAMED = 25
_MOST_DRAWN = 500  # more clients than a figure has room for
_ON_OWN_ROWS = "{} on own held-out rows"
_MODELS = {"alone": (ALONE, "s"), "global": (FEDERATED, "o"), "personal": (COLOURS[2], "^")}


def pictures(shown: Comparison, group: Group) -> Iterator[Picture]:
    has_accuracy = any(column.endswith("_accuracy") for column in shown.columns)
    metric = "loss" if not has_accuracy and shown.columns else "accuracy"
    split, column = _federated_score(group.runs[0], metric)
    alone = {run: own for run in group.runs if len(own := _alone(run, split, metric))}
    if not alone:
        return
    figure, axes = canvas("", f"test {metric}" if split == "test" else _ON_OWN_ROWS.format(metric))
    averager, x = curves.Averager(), {run: _rounds_of(run, own) for run, own in alone.items()}
    means = [curves.points(x[run], own["mean"]) for run, own in alone.items()]
    averager.draw(axes, means, color=ALONE, linestyle="--", marker="s")
    federated = [curves.points(x[run], run.known(column)) for run in alone]
    averager.draw(axes, federated, color=FEDERATED)
    caption = f"The clients' own models against the federated one in {group.label}."
    if len(alone) == 1 and curves.has_any(means):
        ends = next(iter(alone.values())).loc[means[0].rounds, ["min", "max"]].to_numpy()
        curves.draw_band(axes, means[0].x, ends[:, 0], ends[:, 1], ALONE)
        caption += " The band spans the clients that train alone."
    if not axes.lines or (group.runs[0].is_personal and not curves.has_any(federated)):
        return
    run = next(iter(alone))
    axes.set_xlabel("epoch" if run.info["kind"] == "incentive" else run.unit)
    looks = {"alone, mean of the clients": {"color": ALONE, "linestyle": "--", "marker": "s"}}
    curves.legend_of_looks(figure, looks | {"federated": {"color": FEDERATED, "marker": "o"}})
    yield Picture("local-against-federated", caption + averager.caption, figure)


def _federated_score(run: ShownRun, metric: str) -> tuple[str, str]:
    """A split, and the column with the score on it of the models that the clients end up with."""
    if not run.is_personal:
        return "test", f"test_{metric}"
    if (column := f"client_{metric}_mean") in run.filled_columns:
        return "val", column
    return "test", PERSONAL + metric


def _client_scores(run: ShownRun) -> pd.DataFrame:
    """With --holdout they may be millions of rows, which are of no use without a baseline."""
    return run.client_eval if run.settings.get("local_baseline", True) else pd.DataFrame()


def _alone(run: ShownRun, split: str, metric: str) -> pd.DataFrame:
    """By round, over the clients."""
    if (scores := _client_scores(run)).empty:
        return scores
    own = scores.query("model == 'alone' and split == @split and metric == @metric")
    by_round = own.groupby("round")["value"]
    # A client whose model has diverged must not drop out of the mean unseen.
    return by_round.agg(["mean", "min", "max"])[by_round.count() == by_round.size()]


def _rounds_of(run: ShownRun, alone: pd.DataFrame) -> pd.Series:
    """Whatever --x says: training alone sends no bytes, and has a clock of its own."""
    # RealFM trains alone first, so these rounds may be all that there is.
    rounds = alone.index.union(run.known("round").index).to_series()
    return rounds / (run.settings["eval_every"] if run.info["kind"] == "incentive" else 1)


def gain_figure(run: ShownRun) -> Figure | None:
    """Alone against federated at the last evaluation, on each client's own rows if it has any."""
    scores = _client_scores(run)
    if scores.empty or (alone := scores[scores["model"] == "alone"]).empty:
        return None
    metric = "accuracy" if (alone["metric"] == "accuracy").any() else "loss"
    split = "val" if (alone["split"] == "val").any() else "test"
    # A run that is still going may have only a part of its last round.
    tested = run.known(_federated_score(run, metric)[1])
    last = alone.loc[alone["round"].isin(tested.index), "round"].max()
    chosen = scores.query("round == @last and metric == @metric and split == @split")
    table = chosen.pivot_table("value", "client", "model")
    if split == "test" and len(table) and not run.is_personal:
        table["global"] = tested[last]
    federated = "personal" if "personal" in table else "global"
    if "alone" not in table or federated not in table:
        return None
    table = table.dropna(subset="alone").sort_values("alone")
    places = style.evenly_spread(len(table), _MOST_DRAWN)
    table, size = table.iloc[places], 6 if len(table) <= 60 else 2

    y_label = _ON_OWN_ROWS.format(metric) if split == "val" else f"{metric} on the test set"
    figure, axes = canvas("clients, by their score alone", y_label)
    axes.vlines(places, table["alone"], table[federated], PALE, zorder=1)
    for model, (colour, marker) in _MODELS.items():
        if model in table:
            label = model if model == "alone" else f"federated, {model} model"
            axes.plot(places, table[model], marker, color=colour, markersize=size, label=label)
    if len(table) <= _MOST_NAMED:
        style.name_ticks(axes, places, list(table.index))
    axes.grid(False, axis="x")
    figure.legend(loc="outside upper center", ncols=3, columnspacing=1)
    return figure
