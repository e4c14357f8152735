"""One round on the server: sample, train, pass the steps in reverse, and update the weights."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.protocols import ClientReport, ClientScore
from mpifed.methods.hierarchy import turns_of
from mpifed.methods.views import Group, Mean, State
from mpifed.runtime.collectives import Collectives
from mpifed.runtime.common.client_state import as_arrays
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import CohortResult, Train, train_scores
from mpifed.runtime.common.steps import GroupResult, Hooks
from mpifed.runtime.server.communication_cost import CommunicationCost
from mpifed.runtime.server.dispatch import Dispatcher
from mpifed.runtime.server.sampling import Sampling
from mpifed.runtime.server.state import ServerState, States


class ServerRound:
    """The server as algorithms, samplers and steps see it.

    It works on copies of the states, so a round that is given up changes nothing.
    """

    def __init__(self, job: Job, collectives: Collectives, before: ServerState) -> None:
        self.job, self.settings, self.sizes = job, job.settings, job.data.sizes
        self.round = number = before.rounds_done + 1
        self.cohort_size, self.weighs_equally = job.cohort_size, job.method.weighs_equally
        self.flat = before.weights.flat
        self.weights = self.flat[: job.layout.trainable_size]
        self.weights.flags.writeable = False
        every = job.settings.eval_every
        self.is_evaluated = bool(every and number % every == 0) or number == job.settings.rounds

        # What the round leaves for the records.
        self.record: dict[str, float] = {}
        self.tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.notes: list[str] = []
        self.edges: dict[int, Mean] = {}
        self.reports: list[ClientReport] = []
        self.tested: list[ClientScore] = []
        self._test_seconds = 0.0

        self._states: dict[str, State] = defaultdict(dict)
        self._states |= {owner: as_arrays(state) for owner, state in before.states.items()}
        self.state, self.shared = self._states["server"], self._states["shared"]
        self._collectives, self._pipeline = collectives, job.pipelines[0]
        self._cost = CommunicationCost(job.layout, job.method.private.size, job.settings.edges)
        self.dispatcher = Dispatcher(job, collectives, before, _learning_rate(job, number))
        for_sampler = copy.copy(self)
        for_sampler.state = self._states["sampler"]
        self._sampling = Sampling(job, for_sampler)

    def advance(self) -> np.ndarray:
        """Run the round, and give the new buffer. Its statistics always take the plain mean."""
        algorithm, private = self.job.method.algorithm, self.job.method.private
        if self.round == 1:
            algorithm.start(self)
        mean = algorithm.collect(self)
        for other in range(1, len(self.job.pipelines)):
            self._train_every_client(other)
        for step in reversed(self._pipeline.steps):
            mean = step.on_mean(self, mean)
        if mean is None:
            return self.flat
        with np.errstate(over="ignore", invalid="ignore"):  # the weights are checked below
            weights = np.asarray(algorithm.server_update(self, mean), np.float32)
        is_result = self.job.adversary.attack or np.isfinite(weights).all()  # ruin is one
        if weights.shape != self.weights.shape or not is_result:
            raise RunError(
                f"{self.settings.algorithm} did not give {len(self.weights):,} finite weights. "
                "If it diverged, try a lower server_lr or --lr."
            )
        flat = np.concatenate([weights, self.flat[len(weights) :] + mean.statistics])
        flat[private] = self.flat[private]
        return self.job.layout.rounded(flat)

    def sample(self, turn: int) -> np.ndarray:
        cohort, dropped = self._sampling.draw(turn)
        self._cost.send(dropped, self.shared)
        return cohort

    def train(self, groups: Sequence[Group]) -> list[Mean | None]:
        if not groups:
            return []
        command, result = self._train(0, groups)
        aggregated = [self._aggregate(*each, command, result) for each in enumerate(groups)]
        reports = sorted(report for own, _ in aggregated for report in own)
        means = [mean for _, mean in aggregated]
        self.dispatcher.stage(result, {own.client for own in reports if not means[own.group]})

        self.reports += reports
        self.tested += sorted(score for report in result.reports for score in report.tested)
        self._test_seconds += max(report.test_seconds for report in result.reports)
        self._cost.send(len(reports), self.shared)
        self._cost.receive(reports, result.sums.sizes())
        self._sampling.observe(reports)
        return means

    def losses(self, clients: np.ndarray) -> np.ndarray:
        for step in self._pipeline.steps:
            step.before_losses()
        model = "personal" if self.job.method.private.size else "global"
        scores = self.dispatcher.client_scores(np.unique(clients), [(model, "train")], self.flat)
        by_client = {score.client: score.value for score in scores if score.metric == "loss"}
        # The model goes to every candidate; `train` counts it for those that are then chosen.
        self._cost.send(max(len(clients) - self.cohort_size, 0), shared={})
        return np.array([by_client.get(client, np.nan) for client in np.ravel(clients).tolist()])

    def accuracy(self, flat: np.ndarray) -> float:
        """A model's accuracy on the test set. The time counts as evaluation."""
        began = time.perf_counter()
        accuracy = self._collectives.test(flat)["accuracy"]
        self._test_seconds += time.perf_counter() - began
        return accuracy

    def state_of(self, hooks: Hooks) -> State:
        return self._states[hooks.name]

    def summary(self) -> dict[str, Any]:
        """This round's columns of rounds.csv, without those in `record` and the evaluation's."""
        scores = train_scores(self.reports)
        return {
            **self._cost.columns(len(self.edges)),
            "round": self.round,
            "lr": self.dispatcher.lr,
            "clients": len(self.reports),
            "examples": sum(client.examples for client in self.reports),
            "diverged": sum(client.diverged for client in self.reports),
            "empty": int(all(client.diverged for client in self.reports)),
            "dropped": self._sampling.dropped,
            "train_loss": scores.loss,
            "train_accuracy": scores.accuracy,
            "eval_seconds": self._test_seconds,
        }

    def end(self) -> States:
        """Let the steps and observers end the round, and give the states for the next one."""
        for hooks in self._pipeline.server_hooks:
            hooks.end_round(self)
        sampler = self._sampling.server.state
        states = self._states | {"server": self.state, "shared": self.shared, "sampler": sampler}
        return {owner: as_arrays(state) for owner, state in states.items()}

    def _train(self, pipeline: int, groups: Sequence[Group]) -> tuple[Train, CohortResult]:
        command = self.dispatcher.command(pipeline, groups, self.shared)
        for hooks in self.job.pipelines[pipeline].server_hooks:
            hooks.before_training(self, command)
        return command, self.dispatcher.train(command)

    def _train_every_client(self, pipeline: int) -> None:
        clients = np.flatnonzero(self.sizes)
        for turn in turns_of(self):
            group = Group(self.flat, clients, np.full(len(clients), turn))
            self.dispatcher.stage(self._train(pipeline, [group])[1])

    def _aggregate(
        self, index: int, group: Group, command: Train, result: CohortResult
    ) -> tuple[list[ClientReport], Mean | None]:
        """A group's reports as the steps leave them, and its mean."""
        reports = [report for report in result.clients if report.group == index]
        means = result.sums.values(index, self._reweighting(reports))
        positions = np.array(result.positions, int)
        rows = slice(*np.searchsorted(command.schedule.groups[positions], [index, index + 1]))
        senders, delta = command.schedule.cohort[positions[rows]], means.pop("delta", None)
        own = GroupResult(group, command, reports, senders, result.table[rows], delta)
        for hooks in self._pipeline.server_hooks:
            hooks.on_group(self, own)
        finite = [report for report in own.reports if not report.diverged]
        if not finite or own.delta is None:
            return own.reports, None
        delta, statistics = np.split(own.delta, [len(self.weights)])
        examples = sum(report.examples for report in finite)
        return own.reports, Mean(delta, statistics, means, len(finite), examples)

    def _reweighting(self, reports: Sequence[ClientReport]) -> float:
        """The factor that makes the shares add up to 1 again, without the clients that diverged."""
        weights = [1 if self.weighs_equally else report.examples for report in reports]
        left = sum(w for w, report in zip(weights, reports, strict=True) if not report.diverged)
        return sum(weights) / left if left else 1


def _learning_rate(job: Job, number: int) -> float:
    lr = job.method.rates(number - 1)
    if not 0 <= lr < math.inf:
        raise RunError(f"the schedule {job.settings.lr_schedule} gave a rate of {lr}.")
    return lr
