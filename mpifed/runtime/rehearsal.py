"""Whole trainings on one rank that leave no records, for studies that need many of them."""

import copy
import dataclasses
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpifed.cluster.world import World
from mpifed.results.folder import CLIENT_STATE
from mpifed.runtime.client_states import ClientStates
from mpifed.runtime.conductor import RoundConductor, States
from mpifed.runtime.job import Job
from mpifed.runtime.member import Member

_SCRATCH = ".scratch-"


class Trained(NamedTuple):
    flat: np.ndarray
    is_ruined: bool  # every update of the last round diverged
    diverged: int  # updates, over all rounds


def clear_scratch(folder: Path) -> None:
    """Remove what the rehearsals of a job that was killed have left behind."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)


class Rehearsal:
    """The job's round loop, on this rank alone. To use it, the rank needs a trainer."""

    def __init__(self, job: Job, stopping: threading.Event) -> None:
        # For spilled client states. A cluster's temporary folder is often small, or in memory.
        self._scratch = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=job.folder)
        unwatched = {"save_updates": False, "eval_clients": False, "local_baseline": False}
        self._job = dataclasses.replace(
            job,
            world=World(),
            places=[dataclasses.replace(job.places[job.world.rank], rank=0)],
            settings=dataclasses.replace(job.settings, **unwatched),  # type: ignore[arg-type]
            contest=dataclasses.replace(job.contest, detectors=()),
            folder=Path(self._scratch.name),
        )
        self._member = Member(self._job, stopping, recorder=None)

    def train(self, clients: Sequence[int]) -> Trained:
        """The final weights of a run in which only these clients have data."""
        data, flat = copy.copy(self._job.data), self._job.start.flat
        data.sizes = np.where(np.isin(np.arange(len(data.sizes)), clients), data.sizes, 0)
        job = dataclasses.replace(self._job, data=data)
        kept = ClientStates(job.folder, job.settings.state_memory << 20, {})
        first = flat if job.method.algorithm.has_personal_models else None
        states: States = defaultdict(dict)
        is_ruined, diverged = False, 0
        for number in range(1, job.settings.rounds + 1) if data.sizes.any() else ():
            server = RoundConductor(job, self._member, kept, number, flat, first, states)
            server.is_evaluated = False
            flat, states = server.advance(), server.states()
            kept.commit()
            counts = server.summary()
            is_ruined = counts["diverged"] == counts["clients"] > 0
            diverged += counts["diverged"]
        shutil.rmtree(job.folder / CLIENT_STATE, ignore_errors=True)
        return Trained(flat, is_ruined, diverged)

    def test(self, flat: np.ndarray) -> dict[str, float]:
        """A model's scores on the test set, such as "accuracy" and "loss"."""
        return self._member.test(flat)

    def close(self) -> None:
        self._member.close()
        self._scratch.cleanup()
