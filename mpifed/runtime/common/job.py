"""A job: everything that a rank holds once the set-up is over."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from mpifed.cluster.placement import Place
from mpifed.cluster.world import World
from mpifed.core.layout import Weights
from mpifed.core.protocols import GradientCorrection, Trainer
from mpifed.core.settings import Settings
from mpifed.data.federation import Federation
from mpifed.results.checkpoints import Checkpoint
from mpifed.runtime.common.adversary import Contest
from mpifed.runtime.common.evaluation import Evaluation
from mpifed.runtime.common.exact_sum import SumBuffers
from mpifed.runtime.common.method import Method
from mpifed.runtime.common.scheduling import cohort_size
from mpifed.runtime.steps.privacy import CentralDP


@dataclass(frozen=True)
class Job:
    world: World
    settings: Settings  # with every default filled in
    data: Federation
    evaluation: Evaluation
    method: Method
    contest: Contest
    curator: CentralDP | None  # only on the server of a private run
    places: list[Place]
    trainer: Trainer | None  # None on a server that does not train
    start: Weights
    rounds_done: int
    stored: Checkpoint  # only rank 0 has its state
    folder: Path
    sums: SumBuffers = field(default_factory=SumBuffers)

    @property
    def threads(self) -> dict[int, int]:
        """The threads of each rank that trains."""
        return {place.rank: place.threads for place in self.places if place.threads}

    @cached_property
    def cohort_size(self) -> int:
        return cohort_size(self.settings, self.data.sizes)

    @property
    def pins_clients(self) -> bool:
        """With as many clients as workers, each worker keeps one, so its logs are that client's."""
        return len(self.data.sizes) == len(self.threads)

    def pull_towards(self, start: np.ndarray) -> GradientCorrection:
        """The algorithm's terms for plain training that begins at these flat weights."""
        return GradientCorrection(
            start[: self.start.layout.count("trainable")], self.method.algorithm.mu
        )
