"""The server's orders in one round: who gets which clients, arrays and states."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from mpifed.core.errors import Abandoned, RunError
from mpifed.data.batches import step_counts
from mpifed.methods.views import Group, State
from mpifed.runtime.collectives import Collectives
from mpifed.runtime.common.client_state import ClientStates, StateShard, as_arrays
from mpifed.runtime.common.evaluation import ClientScore
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import Arrays, CohortResult, EvaluateClients, Train, TrainRoot
from mpifed.runtime.common.scheduling import Plan, deal, make_plan, pinned


@dataclass
class Dispatcher:
    job: Job
    collectives: Collectives
    clients: ClientStates
    number: int
    lr: float
    exponents: tuple[int, ...]  # of the round's fixed-point sums
    clip: float | None
    first: Arrays  # the weights before round 1, if any client's own model starts from them
    for_attack: Arrays
    _steps: int = 0

    def train(
        self, groups: Sequence[Group], shared: State, *, is_evaluated: bool, alone: bool = False
    ) -> tuple[Train, CohortResult]:
        """With `alone`, it is the local baseline's models that are trained."""
        job, contest, plan = self.job, self.job.contest, self._plan(groups, alone)
        self._steps += 1
        witnesses = contest.witnesses(plan.cohort) if is_evaluated else []
        shown = range(len(plan.cohort)) if contest.needs_every_update else witnesses
        order = Train(
            self.number,
            self._steps,
            self.lr,
            plan,
            self.exponents,
            alone,
            frozenset(() if alone else shown),
            tuple(witnesses),
            self.clip,
            job.curator.cohort if job.curator else None,
        )
        arrays = {f"start {index}": group.start for index, group in enumerate(groups)}
        arrays |= {f"shared {name}": array for name, array in as_arrays(shared).items()}
        parcels = None
        if alone or self._clients_have_states():
            parcels = self._parcels(plan.cohort, np.repeat(plan.owners, np.diff(plan.bounds)))
        self.collectives.announce(order, {**arrays, **self.first, **self.for_attack}, parcels)
        return order, self.collectives.train(order)

    def stage(self, result: CohortResult, unheard: Container[int] = ()) -> None:
        """A client whose update was never judged keeps its state, as the server's assumes."""
        for report in result.reports:
            self.clients.stage({c: s for c, s in report.states.items() if c not in unheard})

    def train_root(self, group: Group, rows: int) -> np.ndarray:
        """The server's own update. It takes as many steps as the cohort's middle client."""
        job = self.job
        steps = int(np.median(step_counts(job.settings, job.data.sizes[group.clients])))
        order = TrainRoot(int(group.turns[0]), rows, steps, self.lr, self.exponents)
        self.collectives.announce(order, {"global": group.start})
        if not len(table := self.collectives.train_root(order)):
            raise Abandoned
        table[0, job.method.private] = 0
        return table[0, : job.start.layout.count("trainable")]

    def client_scores(
        self, clients: np.ndarray, scores: Sequence[tuple[str, str]], flat: np.ndarray
    ) -> list[ClientScore]:
        job = self.job
        if job.pins_clients:
            owners = np.array([*job.threads])[clients]
        else:
            owners = deal(job.data.sizes[clients], job.threads)
        order = EvaluateClients(clients, owners, tuple(scores))
        needs_state = any(model != "global" for model, _ in scores)
        parcels = self._parcels(clients, owners) if needs_state else None
        self.collectives.announce(order, {"global": flat, **self.first}, parcels)
        return self.collectives.evaluate_clients(order)

    def _plan(self, groups: Sequence[Group], alone: bool) -> Plan:
        job = self.job
        sizes = job.data.sizes[np.concatenate([group.clients for group in groups])]
        weights = np.ones(len(sizes)) if job.method.weighs_equally else sizes
        plan = make_plan(groups, weights, step_counts(job.settings, sizes), job.threads)
        if not job.pins_clients:
            return plan
        return pinned(plan, list(job.threads), alone or not job.method.treats_clients_alike)

    def _clients_have_states(self) -> bool:
        method, attack = self.job.method, self.job.contest.attack
        remembers = attack is not None and attack.needs_rounds
        feeds_back = method.compressor is not None and method.compressor.feeds_back
        return remembers or feeds_back or not method.treats_clients_alike

    def _parcels(self, clients: np.ndarray, owners: np.ndarray) -> list[StateShard]:
        if len(np.unique(clients)) < len(clients):
            raise RunError("a client with a state cannot be trained twice at once.")
        busy, ranks = len(np.unique(owners)), range(self.job.world.size)
        return [self.clients.parcel(clients[owners == rank].tolist(), busy) for rank in ranks]
