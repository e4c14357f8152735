"""A client that attacks, as an attack meets it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.protocols import Batch, GradientCorrection, LocalWork, Stepped
from mpifed.core.streams import stream
from mpifed.core.trees import map_tree, row_count, take
from mpifed.data.batches import Batcher
from mpifed.methods.attacks.base import Poison
from mpifed.runtime.common.adversary import targets_of
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import Arrays, Train
from mpifed.runtime.worker.client import LocalClient

_OWN = ".attack "  # begins the keys of the attack's part of the client's state


class LocalAttacker:
    def __init__(
        self,
        job: Job,
        order: Train,
        position: int,
        client: LocalClient,
        batcher: Batcher,
        arrays: Arrays,
    ) -> None:
        plan = order.plan
        self._job, self._client, self._batcher = job, client, batcher
        self._turn, self._honest_work = int(plan.turns[position]), client.work
        self._message: dict[str, Any] | None = None
        allies = job.contest.is_attacker[plan.cohort] & (plan.groups == plan.groups[position])

        self.id, self.round, self.settings = client.id, order.number, job.settings
        self.share = float(plan.shares[position])
        self.joint_share = float(plan.shares[allies].sum())
        if order.divisor:  # else what it sends would depend on who else was sampled
            self.share = 1 / order.divisor
            self.joint_share = max(self.share, float(job.contest.is_attacker.mean()))
        self.weights, self.previous = client.weights, arrays.get("previous", client.weights)
        self.classes, self.goal = job.data.train.head.size, job.contest.goal
        self.rng = stream(job.settings.seed, "attack", self._turn, client.id)
        owned = [key for key in client.kept if key.startswith(_OWN)]
        self.state = {key.removeprefix(_OWN): client.kept.pop(key) for key in owned}
        self.unboosted: np.ndarray | None = None

    def message(self) -> dict[str, Any]:
        """What the algorithm would send, with the attack's update in place of its own."""
        assert self._job.contest.attack is not None
        with np.errstate(over="ignore", invalid="ignore"):  # such an update counts as diverged
            update = self._job.contest.attack.send(self)
        if self._message is None and not self._job.method.treats_clients_alike:
            self.update()  # for the algorithm's other vectors
        self._client.kept |= {_OWN + key: value for key, value in self.state.items()}
        honest = self._message or {}
        if (private := self._job.method.private).size and np.shape(update) == self.weights.shape:
            update, own = np.array(update), private[private < len(self.weights)]
            update[own] = honest["delta"][own]  # it does not poison the layers that it keeps
        return honest | {"delta": update}

    @cached_property
    def kernels(self) -> np.ndarray:
        mask = np.zeros(len(self.weights), bool)
        for place in self._job.start.layout.kernels:
            mask[place] = True
        return mask

    def update(self, poison: Poison | None = None, extra: Batch | None = None) -> np.ndarray:
        work = self._honest_work
        if extra is not None:
            work = self._batcher.work(self._turn, self.id, 1.0, extra=extra)
        self._client.work = _poisoned(work, poison) if poison else work
        self._message = self._client.message()
        return np.asarray(self._message["delta"], np.float32)

    def batches(self, epochs: int) -> Iterator[Batch]:
        passes = max(epochs, self.settings.epochs or 1)
        work = self._batcher.work(self._turn, self.id, 1.0, epochs=passes)
        return (work.read(step, step + 1) for step in range(len(work.batch_sizes)))

    def targets(self, which: np.ndarray | slice = slice(None)) -> Batch:
        assert self.goal is not None
        return targets_of(self.goal, self._job.data, which)

    def step(
        self,
        weights: np.ndarray,
        batch: Batch,
        moments: Any,
        *,
        training: bool = False,
        pull: GradientCorrection | None = None,
        ascend: bool = False,
    ) -> Stepped:
        assert self._job.trainer is not None
        self._batcher.before_read()
        seed = int(self.rng.integers(2**30)) if training else None
        stepped = self._job.trainer.step(
            self.model(weights),
            batch,
            self._client.lr,
            moments,
            seed,
            pull or GradientCorrection(),
            ascend,
        )
        return stepped._replace(weights=stepped.weights[: len(weights)])

    def success(self, weights: np.ndarray) -> float:
        assert self._job.trainer is not None and self.goal is not None
        return self.goal.success(self._job.trainer.evaluate(self.model(weights), self.targets())[1])

    def model(self, weights: np.ndarray) -> np.ndarray:
        """The whole buffer: these weights, and the client's statistics."""
        return np.concatenate([weights, self._client.trained[len(weights) :]], dtype=np.float32)


def _poisoned(work: LocalWork, poison: Poison) -> LocalWork:
    def spoil(clean: Batch) -> Batch:
        own = (map_tree(np.array, part) for part in clean)  # a poison may edit what it is given
        spoilt = Batch(*poison(*own))
        if row_count(spoilt.x) != row_count(clean.x) or row_count(spoilt.y) != row_count(clean.y):
            raise RunError("a poisoned batch must have as many rows as the clean one.")
        return Batch(*(map_tree(_like, a, b) for a, b in zip(spoilt, clean, strict=True)))

    def read(first: int, stop: int) -> Batch:
        (x, y), bounds = work.read(first, stop), np.cumsum([0, *work.batch_sizes[first:stop]])
        places = map(slice, bounds[:-1], bounds[1:])
        return Batch.joined([spoil(Batch(take(x, rows), take(y, rows))) for rows in places])

    return work._replace(read=read, rows=None)


def _like(values: np.ndarray, clean: np.ndarray) -> np.ndarray:
    return np.asarray(values, clean.dtype).reshape(clean.shape)
