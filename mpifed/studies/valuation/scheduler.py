"""Computing utilities in parallel. All ranks ask for the same ones, and each computes a share."""

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from mpifed.core.errors import Abandoned, RunError
from mpifed.results.recorder import TIME_LOGS, LogFiles
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.stopwatch import Stopwatch
from mpifed.studies.valuation import cache
from mpifed.studies.valuation.estimators import members
from mpifed.studies.valuation.games import Game

_TESTS_PER_BATCH = 16  # a test takes too little time for the ranks to meet after each


class CoalitionScheduler:
    """Assigns coalitions to the ranks, and shares their utilities among all.

    A utility depends on its coalition alone, so it does not matter which rank gets which.
    """

    def __init__(
        self,
        job: Job,
        score: Callable[[np.ndarray], float],
        known: dict[cache.Key, float],
        stopping: threading.Event,
        advance: Callable[[float], None],
    ) -> None:
        self._world, self._workers = job.world, sorted(job.threads)
        self._score, self._known, self._stopping, self._advance = score, known, stopping, advance
        self._writer, self._watch = cache.Writer(job.folder, job.world.rank), Stopwatch()
        self._logs = LogFiles(job.folder, job.world.rank, TIME_LOGS)
        self.computed = self._logged = 0  # by all ranks, in this start of the job
        self.task = "between coalitions"

    def worth(self, game: Game, coalitions: Sequence[int]) -> np.ndarray:
        missing = [c for c in dict.fromkeys(coalitions) if (game.number, c) not in self._known]
        if (costs := game.costs) is not None:  # so the ranks get trainings of like length
            missing.sort(key=lambda coalition: -costs[members(coalition)].sum())
        step = len(self._workers) * (_TESTS_PER_BATCH if costs is None else 1)
        for first in range(0, len(missing), step):
            self._evaluate_batch(game, missing[first : first + step])
        return np.array([self._known[game.number, coalition] for coalition in coalitions])

    def log_times(self) -> None:
        """Add a line to this rank's logs, if there has been work since the last."""
        seconds = self._watch.lap()
        if self.computed > self._logged:
            self._logs.add(seconds)
        self._logged = self.computed

    def close(self) -> None:
        self._writer.close()
        self._logs.close()

    def _evaluate_batch(self, game: Game, coalitions: list[int]) -> None:
        rank, workers, found = self._world.rank, self._workers, {}
        # Small batches would always leave the same ranks idle.
        turn = (workers.index(rank) - self.computed) % len(workers) if rank in workers else None
        try:
            for coalition in [] if turn is None else coalitions[turn :: len(workers)]:
                found[game.number, coalition] = self._utility(game, coalition)
        except Abandoned:
            pass  # the others learn of it by what is missing
        with self._watch.during("wait"):
            self._world.barrier()
        with self._watch.during("comm"):
            shares = self._world.all_gather(found)
        for share in shares:
            self._known |= share
        self.computed += (count := sum(map(len, shares)))
        self._advance(count)
        if count < len(coalitions):
            raise Abandoned

    def _utility(self, game: Game, coalition: int) -> float:
        if self._stopping.is_set():
            raise Abandoned
        self.task = _describe(game, coalition)
        utility = self._score(game.model(coalition))
        if not math.isfinite(utility):
            raise RunError(
                f"its model scores {utility}. Try a lower --lr, or a --utility that stays finite, "
                "such as accuracy."
            )
        self._writer.add((game.number, coalition), utility)
        self.task = "between coalitions"
        return utility


def _describe(game: Game, coalition: int) -> str:
    clients = game.clients[members(coalition)].tolist()
    named = f"the clients {clients}" if len(clients) <= 12 else f"{len(clients):,} clients"
    return f"on the coalition of {named}" + (f" of round {game.number}" if game.number else "")
