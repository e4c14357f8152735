"""What --profile shows: where a round's time goes, on the server and on the workers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mpifed.results import folder as names
from mpifed.results.files import csv_text, write_text
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.stopwatch import Phase

Times = Mapping[Phase, float]

_MEANINGS: dict[Phase, str] = {
    "reading": "reading and preparing batches",
    "training": "training",
    "summing": "adding up updates",
    "baseline": "training the local baseline",
    "testing": "evaluating",
    "serving": "planning, rules and the server's step",
    "recording": "writing logs and checkpoints",
    "comm": "moving data",
    "wait": "waiting for other ranks",
}


def write_profile(job: Job, by_rank: Sequence[Times]) -> None:
    rows = ([rank, *(times[phase] for phase in _MEANINGS)] for rank, times in enumerate(by_rank))
    write_text(job.folder / names.PROFILE, csv_text([["rank", *_MEANINGS], *rows]))


def profile_lines(job: Job, by_rank: Sequence[Times]) -> Iterator[str]:
    table = 1000 * np.array([[times[phase] for phase in _MEANINGS] for times in by_rank])
    workers = table[list(job.threads)]
    busiest = workers[workers[:, -1].argmin()]
    yield f"{'ms a round':<40}{'rank 0':>10}{'mean worker':>14}{'busiest':>10}"
    columns = np.array([table[0], workers.mean(axis=0), busiest]).T
    rows = [*zip(_MEANINGS.values(), columns, strict=True), ("in all", columns.sum(axis=0))]
    for meaning, (server, mean, most) in rows:
        if max(server, mean, most) >= 0.005:
            yield f"  {meaning:<38}{server:>10.2f}{mean:>14.2f}{most:>10.2f}"
