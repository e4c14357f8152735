"""What the rooms hand to each other."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpifed.core.layout import Weights
from mpifed.core.settings import Task
from mpifed.core.trees import Tree, map_tree


class Batch(NamedTuple):
    """Examples as the model takes them."""

    x: Tree
    y: Tree

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        parts = zip(*batches, strict=True)
        return cls(*(map_tree(lambda *arrays: np.concatenate(arrays), *part) for part in parts))


@dataclass(frozen=True)
class Head:
    """What one output of the model must predict."""

    task: Task
    size: int  # classes, or numbers to regress
    padding: int | None = None  # the label that only fills up a sequence, and is not counted

    def to_list(self) -> list[object]:
        return [self.task, self.size, self.padding]


@dataclass(frozen=True)
class Problem:
    """What a model must know of the data."""

    name: str
    heads: Tree
    sample: Batch  # a few examples, which show the shapes and types
    class_weights: np.ndarray | None = None  # for the training loss of the first head


class Rows(NamedTuple):
    """Examples that are stored rows as they stand, and so can be read for many clients at once."""

    numbers: Callable[[int, int], np.ndarray]  # of the rows of steps [first, stop)
    fetch: Callable[[np.ndarray], Batch]


class LocalWork(NamedTuple):
    """One client's training in one round."""

    client: int
    share: float  # its weight in the sum
    seed: int  # for the model's own randomness, such as dropout
    batch_sizes: np.ndarray  # one a step
    read: Callable[[int, int], Batch]  # the examples of steps [first, stop), back to back
    rows: Rows | None = None
    # To go on with an earlier optimiser: its state, or [] at first. Training refills the list.
    moments: list[np.ndarray] | None = None


class GradientCorrection(NamedTuple):
    """Terms added to every gradient of the trainable weights: g + mu·(w − anchor) + offset."""

    anchor: np.ndarray | None = None
    mu: float = 0.0
    offset: np.ndarray | None = None


# From the trainable tensors and a function for the batch's gradient at any, to the one to use.
GradientRule = Callable[..., Sequence[Any]]


class LocalResult(NamedTuple):
    loss: float
    accuracy: float
    update_norm: float
    update_size: float  # root of the mean, over tensors, of the mean squared change
    diverged: bool
    bytes_up: int | None = None  # of its update, unless that went as it was
    fits_clip: bool = False


class ClientReport(NamedTuple):
    client: int
    group: int
    examples: int
    loss: float
    accuracy: float
    update_norm: float
    update_size: float
    diverged: bool
    bytes_up: int | None = None
    fits_clip: bool = False
    seconds: float = 0.0
    role: str = "honest"


class Stepped(NamedTuple):
    weights: np.ndarray
    moments: Any  # the optimiser's state, for the next step
    loss: float  # before the step


class Scores(NamedTuple):
    """Sums over some examples, which add up across chunks."""

    examples: float
    loss_sum: float
    correct: float

    @property
    def loss(self) -> float:
        return float(self.loss_sum / self.examples) if self.examples else math.nan

    @property
    def accuracy(self) -> float:
        return float(self.correct / self.examples) if self.examples else math.nan

    @classmethod
    def pooled(cls, parts: Iterable[tuple[float, float, float]]) -> "Scores":
        return cls(*np.array([(0.0, 0.0, 0.0), *parts]).sum(axis=0).tolist())


class Trainer(Protocol):
    """Trains and tests a model. Its methods may be called from several threads at once."""

    blocks_at_once: int  # how many it can train faster together than one by one

    def train(
        self,
        start: np.ndarray,
        blocks: Sequence[Sequence[LocalWork]],
        lr: float,
        limits: np.ndarray,
        pull: GradientCorrection,
        on_trained: Callable[[int, np.ndarray], None] | None = None,
    ) -> list[tuple[np.ndarray, list[LocalResult]]]:
        """Train each client from `start`; give each block's sum of share × update, and results.

        An update whose norm in any tensor is not within `limits` has diverged and adds nothing.
        `on_trained` is given each client's id and flat weights.
        """

    def step(
        self,
        flat: np.ndarray,
        batch: Batch,
        lr: float,
        moments: Any,
        seed: int | None,
        pull: GradientCorrection,
        ascend: bool,
    ) -> Stepped:
        """One step of the optimiser, fresh if `moments` is None. Without a seed, dropout is off."""

    def evaluate(self, flat: np.ndarray, batch: Batch) -> tuple[Scores, np.ndarray]:
        """The scores, and the first head's predictions: probabilities, or regressed values."""

    def weights(self) -> Weights:
        """The weights that the model was built or loaded with."""

    def load(self, weights: Weights) -> None:
        """Take over the frozen weights, and compile."""

    def close(self) -> None:
        """Put back the weights of a model that the user holds."""

    def save(self, flat: np.ndarray, path: str) -> None:
        """Write the model with these weights as a .keras file."""
