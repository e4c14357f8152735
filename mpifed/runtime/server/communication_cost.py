"""The bytes that a real server and its clients would exchange in a round. MPI moves others."""

from collections.abc import Mapping, Sequence

import numpy as np

from mpifed.core.layout import Layout
from mpifed.core.protocols import ClientReport
from mpifed.methods.views import State


class CommunicationCost:
    def __init__(self, layout: Layout, private_weights: int, edges: int) -> None:
        self._model = 4 * (layout.size - private_weights)
        self._edges, self._down, self._up = edges, 0, 0

    def send(self, clients: int, shared: State) -> None:
        """The model and the server's shared state go to so many clients."""
        self._down += clients * (self._model + sum(np.asarray(a).nbytes for a in shared.values()))

    def receive(self, reports: Sequence[ClientReport], sizes: Mapping[str, int]) -> None:
        """Each client sends its update, and the algorithm's other vectors, which have `sizes`."""
        self._up += len(reports) * sum(4 * size for name, size in sizes.items() if name != "delta")
        self._up += sum(self._model if r.bytes_up is None else r.bytes_up for r in reports)

    def columns(self, edges_heard: int) -> dict[str, int]:
        return {
            "bytes_down": self._down,
            "bytes_up": self._up,
            "edge_bytes_down": self._edges * self._model,
            "edge_bytes_up": edges_heard * self._model,
        }
