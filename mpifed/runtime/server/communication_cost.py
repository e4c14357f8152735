"""The bytes that a real server and its clients would exchange in a round. MPI moves others."""

from collections.abc import Mapping, Sequence

import numpy as np

from mpifed.core.protocols import ClientReport
from mpifed.methods.views import State
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import SumKey


class CommunicationCost:
    def __init__(self, job: Job) -> None:
        self._model = 4 * (job.start.layout.size - job.method.private.size)
        # For an update that passed through no link. Under a codec, that is one that diverged.
        self._plain = 0 if job.method.compressor else self._model
        self._edges, self._down, self._up = job.settings.edges, 0, 0

    def send(self, clients: int, shared: State) -> None:
        """The model and the server's shared state go to so many clients."""
        self._down += clients * (self._model + sum(np.asarray(a).nbytes for a in shared.values()))

    def receive(self, reports: Sequence[ClientReport], sums: Mapping[SumKey, np.ndarray]) -> None:
        """Each client sends its update, and the algorithm's other vectors."""
        extras = {name: 4 * total.size for (_, name), total in sums.items() if name != "delta"}
        self._up += len(reports) * sum(extras.values())
        self._up += sum(self._plain if r.bytes_up is None else r.bytes_up for r in reports)

    def columns(self, edges_heard: int) -> dict[str, int]:
        return {
            "bytes_down": self._down,
            "bytes_up": self._up,
            "edge_bytes_down": self._edges * self._model,
            "edge_bytes_up": edges_heard * self._model,
        }
