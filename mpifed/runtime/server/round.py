"""The server as a method sees it during one round. It joins the round's parts."""

import copy
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.protocols import ClientReport
from mpifed.methods.views import Group, Mean, State
from mpifed.results import folder as names
from mpifed.results import weight_files
from mpifed.runtime.collectives import Collectives
from mpifed.runtime.common.client_state import ClientStates, as_arrays
from mpifed.runtime.common.evaluation import ClientScore
from mpifed.runtime.common.exact_sum import FixedPoint
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import SumKey, train_scores
from mpifed.runtime.server.communication_cost import CommunicationCost
from mpifed.runtime.server.dispatch import Dispatcher
from mpifed.runtime.server.sampling import Sampling
from mpifed.runtime.steps.privacy import PrivateRound
from mpifed.runtime.steps.robust_aggregation import Errands, Screening

States = dict[str, dict[str, np.ndarray]]  # by owner, such as "server" or "sampler"


class ServerRound:
    """It works on copies of the states, so a round that is given up changes nothing."""

    def __init__(
        self,
        job: Job,
        collectives: Collectives,
        clients: ClientStates,
        number: int,
        flat: np.ndarray,
        first: np.ndarray | None,
        states: States,
    ) -> None:
        self.round, self.settings, self.sizes = number, job.settings, job.data.sizes
        self.cohort_size, self.weighs_equally = job.cohort_size, job.method.weighs_equally
        self.flat, self.weights = flat, flat[: job.start.layout.count("trainable")]
        self.weights.flags.writeable = False
        self.state: State = as_arrays(states["server"])
        self.shared: State = as_arrays(states["shared"])
        self.record: dict[str, float] = {}
        self.edges: dict[int, Mean] = {}
        self.tested: list[ClientScore] = []
        every = job.settings.eval_every
        self.is_evaluated = bool(every and number % every == 0) or number == job.settings.rounds

        self._job, self._collectives = job, collectives
        self._fixed = FixedPoint.around(job.start.layout, flat)
        self._trained: list[ClientReport] = []
        self._test_seconds = 0.0
        self._traffic = CommunicationCost(job)
        self._privacy = job.curator and PrivateRound(job.curator, number, states["privacy"])
        self._dispatcher = Dispatcher(
            job,
            collectives,
            clients,
            number,
            _learning_rate(job, number),
            self._fixed.exponents,
            clip=self._privacy.clip if self._privacy else None,
            first={} if first is None else {"first": first},
            for_attack=states["attack"],
        )
        errands = Errands(self._dispatcher.train_root, self._accuracy)
        self._screening = Screening(job, number, states["aggregator"], errands)
        for_sampler = copy.copy(self)
        for_sampler.state = as_arrays(states["sampler"])
        self._sampling = Sampling(job, for_sampler)

    def advance(self) -> np.ndarray:
        """Run the round, and give the new buffer. Its statistics always take the plain mean."""
        algorithm, private = self._job.method.algorithm, self._job.method.private
        if self.round == 1:
            algorithm.start(self)
        mean = algorithm.collect(self)
        if self._privacy:  # its noise is added even if no client came
            mean = mean or Mean(np.zeros_like(self.weights), 0 * self.flat[len(self.weights) :])
            mean = self._privacy.release(mean, self._trained, self.is_evaluated)
        if mean is None:
            return self.flat
        weights = np.asarray(algorithm.server_update(self, mean), np.float32)
        if weights.shape != self.weights.shape or not np.isfinite(weights).all():
            raise RunError(
                f"{self.settings.algorithm} did not give {len(self.weights):,} finite weights. "
                "If it diverged, try a lower server_lr or --lr."
            )
        flat = np.concatenate([weights, self.flat[len(weights) :] + mean.statistics])
        flat[private] = self.flat[private]
        return flat

    def sample(self, turn: int) -> np.ndarray:
        cohort, dropped = self._sampling.draw(turn)
        self._traffic.send(dropped, self.shared)
        return cohort

    def train(self, groups: Sequence[Group]) -> list[Mean | None]:
        if not groups:
            return []
        job, dispatcher = self._job, self._dispatcher
        order, result = dispatcher.train(groups, self.shared, is_evaluated=self.is_evaluated)
        clients = result.clients
        ruled: list[np.ndarray | None] = [None] * len(groups)
        if job.contest.is_on:
            clients, ruled = self._screening.screen(groups, order, result)
        skips = job.contest.replaces_sum
        dispatcher.stage(result, {c.client for c in clients if skips and ruled[c.group] is None})
        if self.settings.save_updates:
            path = names.round_file(job.folder, "updates", self.round)
            weight_files.merge_updates(path, list(range(job.world.size)), self.round)
        if self.settings.local_baseline:
            _, alone = dispatcher.train(groups, self.shared, is_evaluated=False, alone=True)
            dispatcher.stage(alone)

        self._trained += clients
        self.tested += sorted(score for report in result.reports for score in report.tested)
        self._test_seconds += max(report.test_seconds for report in result.reports)
        self._traffic.send(len(clients), self.shared)
        self._traffic.receive(clients, result.sums)
        self._sampling.observe(clients)
        return [
            self._mean(g, result.sums, [c for c in clients if c.group == g], ruled[g])
            for g in range(len(groups))
        ]

    def losses(self, clients: np.ndarray) -> np.ndarray:
        if self._privacy:
            raise RunError("server.losses reads clients' data without noise, so --privacy bars it.")
        model = "personal" if self._job.method.private.size else "global"
        scores = self.client_scores(np.unique(clients), [(model, "train")], self.flat)
        by_client = {score.client: score.value for score in scores if score.metric == "loss"}
        # The model goes to every candidate; `train` counts it for those that are then chosen.
        self._traffic.send(max(len(clients) - self.cohort_size, 0), shared={})
        return np.array([by_client.get(client, np.nan) for client in np.ravel(clients).tolist()])

    def client_scores(
        self, clients: np.ndarray, scores: Sequence[tuple[str, str]], flat: np.ndarray
    ) -> list[ClientScore]:
        return self._dispatcher.client_scores(clients, scores, flat)

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        return {names.COHORTS: self._screening.rows, names.HISTOGRAMS: self._screening.histograms}

    def notes(self) -> list[str]:
        return self._screening.notes

    def states(self) -> States:
        attack = self._job.contest.attack
        own = {
            "server": self.state,
            "shared": self.shared,
            "sampler": self._sampling.server.state,
            "aggregator": self._screening.state,
            "privacy": self._privacy.state if self._privacy else {},
            "attack": {"previous": self.weights} if attack and attack.looks_back else {},
        }
        return {owner: as_arrays(state) for owner, state in own.items()}

    def summary(self) -> dict[str, Any]:
        """This round's columns of rounds.csv, before evaluation."""
        scores = train_scores(self._trained)
        return {
            **self.record,
            **(self._privacy.columns if self._privacy else {}),
            **(self._screening.summary() if self._job.contest.is_on else {}),
            **self._traffic.columns(len(self.edges)),
            "round": self.round,
            "lr": self._dispatcher.lr,
            "clients": len(self._trained),
            "examples": sum(client.examples for client in self._trained),
            "diverged": sum(client.diverged for client in self._trained),
            "dropped": self._sampling.dropped,
            "train_loss": scores.loss,
            "train_accuracy": scores.accuracy,
            "eval_seconds": self._test_seconds,
        }

    def _accuracy(self, flat: np.ndarray) -> float:
        began = time.perf_counter()
        accuracy = self._collectives.test(flat)["accuracy"]
        self._test_seconds += time.perf_counter() - began
        return accuracy

    def _mean(
        self,
        group: int,
        sums: dict[SumKey, np.ndarray],
        clients: list[ClientReport],
        ruled: np.ndarray | None,
    ) -> Mean | None:
        sound = [client for client in clients if not client.diverged]
        if not sound or (ruled is None and self._job.contest.replaces_sum):
            return None
        examples = sum(client.examples for client in sound)
        # The shares added up to 1 before any client diverged.
        by_examples = sum(client.examples for client in clients) / examples
        factor = len(clients) / len(sound) if self.weighs_equally else by_examples
        means = {
            name: self._fixed.decode(s, name, factor) for (g, name), s in sums.items() if g == group
        }
        delta, statistics = np.split(
            means.pop("delta") if ruled is None else ruled, [len(self.weights)]
        )
        return Mean(delta, statistics, means, len(sound), examples)


def _learning_rate(job: Job, number: int) -> float:
    lr = job.settings.lr * float(job.method.schedule(number - 1))
    if not 0 <= lr < math.inf:
        raise RunError(f"the schedule {job.settings.lr_schedule} gave a rate of {lr}.")
    return lr
