"""What a method sees of a client and of the server. The runtime provides both.

Weights are flat float32 vectors of the trainable tensors alone, so BatchNorm's statistics and
frozen weights cannot pass through a method. A state is a dict of arrays or numbers; it lasts from
round to round, and is checkpointed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mpifed.core.settings import Settings

State = dict[str, Any]


class Client(Protocol):
    id: int
    examples: int
    cohort_size: int  # the clients that it is averaged with, itself included
    steps: int  # that one call of `train` takes
    lr: float
    settings: Settings
    weights: np.ndarray  # as received from the server
    shared: Mapping[str, np.ndarray]  # the server's `shared`
    state: State

    def train(
        self,
        start: np.ndarray | None = None,
        *,
        anchor: np.ndarray | None = None,
        mu: float = 0.0,
        offset: np.ndarray | None = None,
    ) -> np.ndarray:
        """Take the round's steps along g + mu·(w − anchor) + offset, and return the new weights.

        `start` and `anchor` default to the weights received.
        """

    def train_personal(self, *, mu: float = 0.0) -> None:
        """Train this client's lasting model of its own, pulled by mu to the weights received."""


@dataclass(frozen=True)
class Mean:
    """The mean of what some clients sent, and how many they were."""

    delta: np.ndarray
    statistics: np.ndarray  # how BatchNorm's statistics move; the runtime applies it
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    clients: int = 0
    examples: int = 0

    def __getitem__(self, name: str) -> np.ndarray:
        return self.delta if name == "delta" else self.extras[name]

    @classmethod
    def combine(cls, weights: Sequence[float], means: Sequence["Mean"]) -> "Mean":
        """The weighted sum, with the counts added up. A vector that a mean lacks counts as 0."""

        def total(vectors: Sequence[np.ndarray | None]) -> np.ndarray:
            pairs = zip(weights, vectors, strict=True)
            terms = (np.float32(weight) * vector for weight, vector in pairs if vector is not None)
            return sum(terms, next(terms))

        if list(weights) == [1]:
            return means[0]
        names = dict.fromkeys(name for mean in means for name in mean.extras)
        return cls(
            total([mean.delta for mean in means]),
            total([mean.statistics for mean in means]),
            {name: total([mean.extras.get(name) for mean in means]) for name in names},
            sum(mean.clients for mean in means),
            sum(mean.examples for mean in means),
        )


@dataclass(frozen=True)
class Group:
    """Clients that start from one model and are averaged together."""

    start: np.ndarray  # the whole buffer, with the statistics
    clients: np.ndarray
    turns: np.ndarray  # for each, the number that keys its batches: the round, in a plain run


class Server(Protocol):
    round: int
    sizes: np.ndarray  # every client's number of examples
    cohort_size: int
    settings: Settings
    weights: np.ndarray
    state: State
    shared: State  # a state that is also sent to the cohort
    record: dict[str, float]  # values for the algorithm's own columns of rounds.csv

    def losses(self, clients: np.ndarray) -> np.ndarray:
        """The global model's loss on each of these clients' training examples."""


class RoundServer(Server, Protocol):
    """The server as the built-in ways to run a round see it."""

    flat: np.ndarray  # the whole buffer, with the statistics
    weighs_equally: bool
    edges: dict[int, Mean]  # how far each edge moved in this round, for the records

    def sample(self, turn: int) -> np.ndarray:
        """A cohort, less the clients that drop out."""

    def train(self, groups: Sequence[Group]) -> list[Mean | None]:
        """Each group's mean, relative to its own start; None if it has no finite update."""
