"""The server as a method sees it during one round: it samples cohorts and has them trained."""

import copy
import math
import time
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from mpifed.core.errors import Abandoned, RunError
from mpifed.core.protocols import ClientReport
from mpifed.core.streams import stream
from mpifed.methods.views import Group, Mean, State
from mpifed.results import folder as names
from mpifed.results import weight_files
from mpifed.runtime.batches import step_counts
from mpifed.runtime.client_states import ClientStates, Parcel, as_arrays
from mpifed.runtime.evaluation import ClientScore
from mpifed.runtime.fixed_point import FixedPoint
from mpifed.runtime.job import Job
from mpifed.runtime.member import Member
from mpifed.runtime.orders import (
    EvaluateClients,
    Harvest,
    SumKey,
    Train,
    TrainRoot,
    train_scores,
)
from mpifed.runtime.plan import cohort_size, deal, make_plan, pinned
from mpifed.runtime.screening import Errands, Screening

States = dict[str, dict[str, np.ndarray]]  # by owner, such as "server" or "sampler"


class RoundConductor:
    """It works on copies of the states, so a round that is given up changes nothing."""

    def __init__(
        self,
        job: Job,
        member: Member,
        clients: ClientStates,
        number: int,
        flat: np.ndarray,
        first: np.ndarray | None,
        states: States,
    ) -> None:
        self.round, self.settings, self.sizes = number, job.settings, job.data.sizes
        self.cohort_size = cohort_size(job.settings, self.sizes)
        self.weighs_equally = job.method.weighs_equally
        self.flat, self.weights = flat, flat[: job.start.layout.count("trainable")]
        self.weights.flags.writeable = False
        self.state: State = as_arrays(states["server"])
        self.shared: State = as_arrays(states["shared"])
        self.record: dict[str, float] = {}
        self.edges: dict[int, Mean] = {}
        self.tested: list[ClientScore] = []
        every = job.settings.eval_every
        self.is_evaluated = bool(every and number % every == 0) or number == job.settings.rounds

        self._job, self._member, self._clients = job, member, clients
        self._lr = job.settings.lr * float(job.method.schedule(number - 1))
        if not 0 <= self._lr < math.inf:
            raise RunError(f"the schedule {job.settings.lr_schedule} gave a rate of {self._lr}.")
        self._first = {} if first is None else {"first": first}
        self._fixed = FixedPoint.around(job.start.layout, flat)
        self._trained: list[ClientReport] = []
        self._tally: Counter[str] = Counter()
        self._test_seconds = 0.0
        self._model_bytes = flat.nbytes - 4 * job.method.private.size
        self._for_attack = states["attack"]
        self._clip: float | None = None
        self._for_privacy: State = {}
        if job.curator:
            self._clip = float(states["privacy"].get("clip", job.curator.mechanism.clip))
        errands = Errands(self._train_root, self._accuracy)
        self._screening = Screening(job, number, states["aggregator"], errands)
        self._for_sampler = copy.copy(self)
        self._for_sampler.state = as_arrays(states["sampler"])

    def advance(self) -> np.ndarray:
        """Run the round, and give the new buffer. Its statistics always take the plain mean."""
        algorithm, private = self._job.method.algorithm, self._job.method.private
        if self.round == 1:
            algorithm.start(self)
        if (mean := self._released(algorithm.collect(self))) is None:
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
        settings, sizes = self.settings, self.sizes
        rng = self._randomness("cohort", turn)
        drawn = np.unique(self._job.method.sampler(self._for_sampler, rng))
        if len(drawn) and (drawn.dtype.kind not in "iu" or drawn[0] < 0 or drawn[-1] >= len(sizes)):
            raise RunError(f"the sampler must give ids from 0 to {len(sizes) - 1}, not {drawn}.")
        cohort = drawn.astype(int)[sizes[drawn.astype(int)] > 0]
        if not settings.client_dropout:
            return cohort
        stays = self._randomness("dropout", turn).random(len(cohort)) >= settings.client_dropout
        dropped = len(cohort) - int(stays.sum())
        self._tally.update(dropped=dropped, bytes_down=dropped * self._bytes_down())
        return cohort[stays]

    def train(self, groups: Sequence[Group]) -> list[Mean | None]:
        if not groups:
            return []
        order, harvest = self._order_training(groups, alone=False)
        sums, reports, clients = harvest.sums, harvest.reports, harvest.clients
        ruled: list[np.ndarray | None] = [None] * len(groups)
        if self._job.contest.is_on:
            clients, ruled = self._screening.screen(groups, order, harvest)
        skips = self._job.contest.replaces_sum
        self._stage(harvest, {c.client for c in clients if skips and ruled[c.group] is None})
        if self.settings.save_updates:
            path = names.round_file(self._job.folder, "updates", self.round)
            weight_files.merge_updates(path, list(range(self._job.world.size)), self.round)
        if self.settings.local_baseline:
            self._stage(self._order_training(groups, alone=True)[1], ())

        self._trained += clients
        self.tested += sorted(score for report in reports for score in report.tested)
        self._test_seconds += max(report.test_seconds for report in reports)
        extra_bytes = sum(
            {name: 4 * total.size for (_, name), total in sums.items() if name != "delta"}.values()
        )
        self._tally.update(
            bytes_down=len(clients) * self._bytes_down(),
            bytes_up=len(clients) * extra_bytes + sum(map(self._bytes_up, clients)),
        )
        if observe := getattr(self._job.method.sampler, "observe", None):
            observe(self._for_sampler, clients)
        return [
            self._mean(g, sums, [c for c in clients if c.group == g], ruled[g])
            for g in range(len(groups))
        ]

    def losses(self, clients: np.ndarray) -> np.ndarray:
        if self._job.curator:
            raise RunError("server.losses reads clients' data without noise, so --privacy bars it.")
        model = "personal" if self._job.method.private.size else "global"
        scores = self.client_scores(np.unique(clients), [(model, "train")], self.flat)
        by_client = {score.client: score.value for score in scores if score.metric == "loss"}
        # The model goes to every candidate; `train` counts it for those that are then chosen.
        self._tally.update(bytes_down=max(len(clients) - self.cohort_size, 0) * self._model_bytes)
        return np.array([by_client.get(client, np.nan) for client in np.ravel(clients).tolist()])

    def client_scores(
        self, clients: np.ndarray, scores: Sequence[tuple[str, str]], flat: np.ndarray
    ) -> list[ClientScore]:
        job = self._job
        pins = job.pins_clients
        owners = (
            np.array([*job.threads])[clients] if pins else deal(self.sizes[clients], job.threads)
        )
        order = EvaluateClients(clients, owners, tuple(scores))
        needs_state = any(model != "global" for model, _ in scores)
        parcels = self._parcels(clients, order.owners) if needs_state else None
        self._member.announce(order, {"global": flat, **self._first}, parcels)
        return self._member.evaluate_clients(order)

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        return {names.COHORTS: self._screening.rows, names.HISTOGRAMS: self._screening.histograms}

    def notes(self) -> list[str]:
        return self._screening.notes

    def states(self) -> States:
        attack = self._job.contest.attack
        own = {
            "server": self.state,
            "shared": self.shared,
            "sampler": self._for_sampler.state,
            "aggregator": self._screening.state,
            "privacy": self._for_privacy,
            "attack": {"previous": self.weights} if attack and attack.looks_back else {},
        }
        return {owner: as_arrays(state) for owner, state in own.items()}

    def summary(self) -> dict[str, Any]:
        """This round's columns of rounds.csv, before evaluation."""
        scores, edge_bytes = train_scores(self._trained), len(self.edges) * self._model_bytes
        return {
            **self.record,
            **(self._screening.summary() if self._job.contest.is_on else {}),
            "round": self.round,
            "lr": self._lr,
            "clients": len(self._trained),
            "examples": sum(client.examples for client in self._trained),
            "diverged": sum(client.diverged for client in self._trained),
            "train_loss": scores.loss,
            "train_accuracy": scores.accuracy,
            "eval_seconds": self._test_seconds,
            **{column: self._tally[column] for column in ("bytes_down", "bytes_up", "dropped")},
            "edge_bytes_down": self.settings.edges * self._model_bytes,
            "edge_bytes_up": edge_bytes,
        }

    def _order_training(self, groups: Sequence[Group], alone: bool) -> tuple[Train, Harvest]:
        job, contest = self._job, self._job.contest
        cohort = np.concatenate([group.clients for group in groups])
        weights = np.ones(len(cohort)) if self.weighs_equally else self.sizes[cohort]
        plan = make_plan(
            groups, weights, step_counts(self.settings, self.sizes[cohort]), job.threads
        )
        if job.pins_clients:
            plan = pinned(plan, list(job.threads), alone or not job.method.treats_clients_alike)
        self._tally["steps"] += 1
        witnesses = contest.witnesses(cohort) if self.is_evaluated else []
        shown = () if alone else range(len(cohort)) if contest.needs_every_update else witnesses
        order = Train(
            self.round,
            self._tally["steps"],
            self._lr,
            plan,
            self._fixed.exponents,
            alone,
            frozenset(shown),
            tuple(witnesses),
            self._clip,
            job.curator.cohort if job.curator else None,
        )
        arrays = {f"start {index}": group.start for index, group in enumerate(groups)}
        arrays |= {f"shared {name}": array for name, array in as_arrays(self.shared).items()}
        remembers = contest.attack and contest.attack.needs_rounds
        feeds_back = job.method.compressor and job.method.compressor.feeds_back
        needs_state = alone or remembers or feeds_back or not job.method.treats_clients_alike
        parcels = (
            self._parcels(cohort, np.repeat(plan.owners, np.diff(plan.bounds)))
            if needs_state
            else None
        )
        self._member.announce(order, arrays | self._first | self._for_attack, parcels)
        harvest = self._member.train(order)
        return order, harvest

    def _randomness(self, purpose: str, turn: int) -> Any:
        """Who takes part must be as secret as the noise."""
        own = self._job.curator
        return own.randomness(purpose, turn) if own else stream(self.settings.seed, purpose, turn)

    def _released(self, mean: Mean | None) -> Mean | None:
        """The mean with its noise, in a private run. That is added even if no client came."""
        if not (curator := self._job.curator) or self._clip is None:
            return mean
        if mean is None:
            delta, statistics = np.split(np.zeros_like(self.flat), [len(self.weights)])
            mean = Mean(delta, statistics)
        terms = self._trained, self._clip, self.round
        released, self._for_privacy["clip"] = curator.release(mean, *terms)
        self.record |= curator.columns(*terms, self.is_evaluated)
        return released

    def _stage(self, harvest: Harvest, unheard: Container[int]) -> None:
        """A client whose update was never judged keeps its state, as the server's assumes."""
        for report in harvest.reports:
            self._clients.stage({c: s for c, s in report.states.items() if c not in unheard})

    def _train_root(self, group: Group, rows: int) -> np.ndarray:
        """The server takes as many steps as the cohort's middle client."""
        steps = int(np.median(step_counts(self.settings, self.sizes[group.clients])))
        order = TrainRoot(int(group.turns[0]), rows, steps, self._lr, self._fixed.exponents)
        self._member.announce(order, {"global": group.start})
        if not len(table := self._member.train_root(order)):
            raise Abandoned
        table[0, self._job.method.private] = 0
        return table[0, : len(self.weights)]

    def _accuracy(self, flat: np.ndarray) -> float:
        began = time.perf_counter()
        accuracy = self._member.test(flat)["accuracy"]
        self._test_seconds += time.perf_counter() - began
        return accuracy

    def _parcels(self, clients: np.ndarray, owners: np.ndarray) -> list[Parcel]:
        if len(np.unique(clients)) < len(clients):
            raise RunError("a client with a state cannot be trained twice at once.")
        busy = len(np.unique(owners))
        ranks = range(self._job.world.size)
        return [self._clients.parcel(clients[owners == rank].tolist(), busy) for rank in ranks]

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

    def _bytes_up(self, client: ClientReport) -> int:
        """One that diverged has nothing that a codec could take."""
        unsent = 0 if self._job.method.compressor else self._model_bytes
        return unsent if client.bytes_up is None else client.bytes_up

    def _bytes_down(self) -> int:
        return self._model_bytes + sum(np.asarray(array).nbytes for array in self.shared.values())
