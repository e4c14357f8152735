"""The figures of a report."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mpifed.report import incentives, values, vertical
from mpifed.report.gains import edge_figure, gain_figure
from mpifed.report.kept import kept_figure
from mpifed.report.robustness import attack_figure, distance_figure, histogram_figure
from mpifed.report.split import split_figure
from mpifed.report.style import COLOURS, Picture, canvas
from mpifed.report.tradeoffs import bytes_figure, privacy_figure
from mpifed.results.reader import StoredRun

_PHASES = {
    "fed-comp-time": ("computing", COLOURS[0]),
    "fed-comm-time": ("communicating", COLOURS[1]),
    "fed-wait-time": ("waiting", "#c8c8c8"),
}


_STUDIES = {
    "value": values.pictures,
    "incentive": incentives.pictures,
    "vertical": vertical.pictures,
}


def pictures(runs: Mapping[str, StoredRun]) -> Iterator[Picture]:
    """The figures for runs, which are keyed by their labels."""
    columns = (column for run in runs.values() for column in run.rounds.columns)
    tested = [column.removeprefix("test_") for column in columns if column.startswith("test_")]
    for score in dict.fromkeys(["accuracy", *tested]):
        caption = f"The global model's {score} after each round."
        if any(f"train_{score}" in run.rounds for run in runs.values()):
            caption += " Train is the clients' mean while they trained."
        if figure := _by_round(runs, score):
            yield Picture(score, caption, figure)
    if figure := privacy_figure(runs):
        yield Picture("against-epsilon", "The test score, by the privacy spent on it.", figure)
    if figure := bytes_figure(runs):
        yield Picture("against-bytes", "The test score, by the bytes sent for it.", figure)
    if figure := attack_figure(runs):
        yield Picture("attack", "Accuracy, and how far the attack reached its aim.", figure)
    for index, (label, run) in enumerate(runs.items(), 1):
        suffix = "" if len(runs) == 1 else f"-{index}"
        if of_study := _STUDIES.get(run.info["kind"]):
            yield from (replace(own, name=own.name + suffix) for own in of_study(run, label))
        yield from _of_updates(run, label, suffix)
        if run.ranks:
            caption = f"Where each rank's time went in {label}."
            caption += " Rank 0 is the server." * (run.info["kind"] in ("train", "incentive"))
            yield Picture(f"time-by-rank{suffix}", caption, _time_by_rank(run))
        if figure := gain_figure(run):
            yield Picture(
                f"gain{suffix}", f"What federating gained each client in {label}.", figure
            )
        if len(edges := run.edges):
            caption = f"Each edge's model before the merge in {label}."
            yield Picture(f"edges{suffix}", caption, edge_figure(edges, run.rounds))
        if len(split := run.split):
            yield Picture(
                f"split{suffix}", f"The clients' training data in {label}.", _split(split)
            )


def _of_updates(run: StoredRun, label: str, suffix: str) -> Iterator[Picture]:
    if figure := distance_figure(run.rounds):
        caption = f"From the least to the greatest distance between two updates in {label}."
        yield Picture(f"distances{suffix}", caption, figure)
    if figure := histogram_figure(run.histograms):
        caption = f"An attacker's update against an honest client's in {label}."
        yield Picture(f"histograms{suffix}", caption, figure)
    if figure := kept_figure(run):
        yield Picture(f"kept{suffix}", f"Whose updates the rule kept in {label}.", figure)


def _split(split: pd.DataFrame) -> Figure:
    counts = split.filter(regex="^label ")
    labels = [column.removeprefix("label ") for column in counts.columns]
    sizes, names = split["examples"].to_numpy(), split["name"].tolist()
    return split_figure(sizes, counts.to_numpy() if labels else None, labels, names)


def _by_round(runs: Mapping[str, StoredRun], score: str) -> Figure | None:
    figure, axes = canvas("round", score)
    for (label, run), colour in zip(runs.items(), itertools.cycle(COLOURS), strict=False):
        rounds = run.rounds
        for index, (split, dashes) in enumerate({"test": "-", "train": "--", "val": ":"}.items()):
            column = f"{split}_{score}"
            if column in rounds and len(known := rounds.dropna(subset=column)):
                axes.plot(
                    known["round"],
                    known[column],
                    dashes,
                    color=colour if len(runs) > 1 else COLOURS[index],
                    marker="o"
                    if len(known) <= 30 and (split != "train" or len(known) == 1)
                    else "",
                    markersize=3.5,
                    label=split if len(runs) == 1 else f"{split}, {label}",
                )
    if not axes.lines:
        return None
    if len(runs) == 1:
        axes.legend()
    else:
        figure.set_figheight(4 + 0.22 * len(axes.lines))
        figure.legend(loc="outside lower center")
    return figure


def _time_by_rank(run: StoredRun) -> Figure:
    figure, axes = canvas("rank", "seconds, over all rounds")
    ranks = run.ranks
    bottom = np.zeros(len(ranks))
    for log, (label, colour) in _PHASES.items():
        seconds = np.array([np.nansum(run.rank_log(rank, log)) for rank in ranks])
        width = 0.8 if len(ranks) <= 64 else 1.0
        axes.bar(ranks, seconds, width, bottom=bottom, color=colour, label=label)
        bottom += seconds
    axes.grid(False, axis="x")
    axes.set_xlim(-0.7, ranks[-1] + 0.7)
    figure.legend(loc="outside upper center", ncols=3)
    return figure
