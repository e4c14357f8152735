"""Who takes part in a round: the sampler's draw, less the clients that drop out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.protocols import ClientReport
from mpifed.core.streams import stream
from mpifed.runtime.common.job import Job

if TYPE_CHECKING:
    from mpifed.runtime.server.round import ServerRound


class Sampling:
    """Draws one round's cohorts. `server` is the sampler's view, with the sampler's state."""

    def __init__(self, job: Job, server: "ServerRound") -> None:
        self._job, self.server = job, server
        self.dropped = 0

    def draw(self, turn: int) -> tuple[np.ndarray, int]:
        """The clients that will report, and the number of those that will not."""
        chance, sizes = self._job.settings.client_dropout, self._job.data.sizes
        drawn = np.unique(self._job.method.sampler(self.server, self._randomness("cohort", turn)))
        if len(drawn) and (drawn.dtype.kind not in "iu" or drawn[0] < 0 or drawn[-1] >= len(sizes)):
            raise RunError(f"the sampler must give ids from 0 to {len(sizes) - 1}, not {drawn}.")
        cohort = drawn.astype(int)[sizes[drawn.astype(int)] > 0]
        if not chance:
            return cohort, 0
        staying = cohort[self._randomness("dropout", turn).random(len(cohort)) >= chance]
        self.dropped += (dropped := len(cohort) - len(staying))
        return staying, dropped

    def observe(self, reports: Sequence[ClientReport]) -> None:
        if observe := getattr(self._job.method.sampler, "observe", None):
            observe(self.server, reports)

    def _randomness(self, purpose: str, turn: int) -> Any:
        own = (step.randomness(self.server, purpose, turn) for step in self._job.pipelines[0].steps)
        return next(filter(None, own), None) or stream(self._job.settings.seed, purpose, turn)
