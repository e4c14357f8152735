"""The server's work on single updates: colluders' forgeries, the rule, and the detectors."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mpifed.cluster.resources import own_cores
from mpifed.core.errors import RunError
from mpifed.core.protocols import ClientReport
from mpifed.core.streams import stream
from mpifed.methods import detectors
from mpifed.methods.aggregators import Cohort, weighted_mean
from mpifed.methods.attacks.base import Collusion
from mpifed.methods.hierarchy import edge_of
from mpifed.methods.views import Group, State
from mpifed.runtime.common.client_state import as_arrays
from mpifed.runtime.common.exact_sum import FixedPoint
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import CohortResult, Train
from mpifed.runtime.steps.compression import transmit
from mpifed.runtime.worker.local_training import save_update

Row = dict[str, Any]


class Errands(NamedTuple):
    """What the server has the workers do for it, since it has no model of its own."""

    train_root: Callable[[Group, int], np.ndarray]
    accuracy: Callable[[np.ndarray], float]


class Gathered(NamedTuple):
    """What the server has of one group."""

    group: Group
    reports: list[ClientReport]
    senders: np.ndarray  # the client of each row; one that diverged has none
    table: np.ndarray  # their updates, in the whole buffer's layout


class Screening:
    """One round's. It works on a copy of the rule's state."""

    def __init__(self, job: Job, number: int, state: State, errands: Errands) -> None:
        self.state = as_arrays(state)  # the rule's, with each key after the number of its edge
        self.rows: list[Row] = []  # of cohorts.csv
        self.histograms: list[Row] = []
        self.notes: list[str] = []
        self._job, self._contest, self._number, self._errands = job, job.contest, number, errands
        self._layout, self._cut = job.start.layout, job.start.layout.count("trainable")
        self._figures: dict[str, list[float]] = defaultdict(list)

    def screen(
        self, groups: Sequence[Group], order: Train, result: CohortResult
    ) -> tuple[list[ClientReport], list[np.ndarray | None]]:
        """The reports as they stand after any forgery, and the rule's result for each group."""
        cohort, reports, ruled = order.plan.cohort, [], []
        owners, senders = order.plan.groups[result.places], cohort[result.places]
        for index, group in enumerate(groups):
            rows = slice(*np.searchsorted(owners, [index, index + 1]))
            own = [report for report in result.clients if report.group == index]
            gathered = Gathered(group, own, senders[rows], result.table[rows])
            gathered = self._forged(gathered, FixedPoint(self._layout, order.exponents))
            self._keep(gathered, cohort[list(order.witnesses)])
            ruled.append(self._judge(gathered))
            reports += gathered.reports
        return sorted(reports), ruled

    def summary(self) -> Row:
        """The round's columns of rounds.csv, over all its edges."""

        def column(name: str, rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
            known = [(row[name], row["role"] == "attacker") for row in rows if name in row]
            values, attacks = np.array(known, int).reshape(-1, 2).T
            return values, attacks.astype(bool)

        columns: Row = {"attackers": sum(row["role"] == "attacker" for row in self.rows)}
        kept, attacks = column("kept", self.rows)
        if len(kept):
            columns |= {"kept": int(kept.sum()), "attackers_kept": int(kept[attacks].sum())}
        for detector in self._contest.detectors:
            rates = detectors.positive_rates(*column(detector.flag, self.rows))
            columns |= dict(zip(detector.rates, rates, strict=True))
        for name, values in self._figures.items():
            columns[name] = (min if name.endswith("min") else max)(values)
        return columns

    def _forged(self, gathered: Gathered, fixed: FixedPoint) -> Gathered:
        """Let colluding attackers replace their rows."""
        group, reports, clients, table = gathered
        attack, attacks = self._contest.attack, self._contest.is_attacker[clients]
        if not (attack and attack.colludes and attack.is_active(self._number) and attacks.any()):
            return gathered
        rows, updates = np.flatnonzero(attacks).tolist(), table[:, : self._cut]
        honest = updates[: rows[0]] if attacks[rows[0] :].all() else updates[~attacks]
        honest.flags.writeable = False
        known = honest, len(rows), group.start[: self._cut], self._number
        plots = [
            Collusion(*known, client, self._stream("attack", group, client), own_cores())
            for client in clients[rows].tolist()
        ]
        with np.errstate(over="ignore", invalid="ignore"):  # such an update counts as diverged
            forged = attack.forge([updates[row] for row in rows], plots)
            for row, vector in zip(rows, forged, strict=True):
                if np.shape(vector) != (self._cut,):
                    raise RunError(
                        f"the attack's update has the shape {np.shape(vector)}, the weights "
                        f"{(self._cut,)}."
                    )
                updates[row] = vector
                table[row, self._job.method.private] = 0
        by_client, turn = {report.client: report for report in reports}, int(group.turns[0])
        for row, client in zip(rows, clients[rows].tolist(), strict=True):
            if fixed.admits({"delta": table[row]}):  # a forgery is compressed like any update
                table[row], bytes_up, _ = transmit(self._job, table[row], {}, turn, client, None)
                by_client[client] = by_client[client]._replace(bytes_up=bytes_up)
            norm, size = self._layout.sizes_of(table[row])
            by_client[client] = by_client[client]._replace(
                update_norm=norm, update_size=size, diverged=not fixed.admits({"delta": table[row]})
            )
        if lost := [row for row in rows if by_client[clients[row]].diverged]:
            clients, table = np.delete(clients, lost), np.delete(table, lost, axis=0)
        return Gathered(group, list(by_client.values()), clients, table)

    def _keep(self, gathered: Gathered, witnesses: np.ndarray) -> None:
        """Note the witnesses' histograms, and save the updates that the workers left to us."""
        for client, update in zip(gathered.senders.tolist(), gathered.table, strict=True):
            if self._job.settings.save_updates and self._contest.replaces_sum:
                save_update(self._job, self._number, client, update)
            if client in witnesses:
                counts = detectors.histogram(update, self._layout.kernels)
                row = {"client": client, "role": self._contest.role(client)}
                self.histograms.append(
                    row | dict(zip(detectors.HISTOGRAM_COLUMNS, counts, strict=True))
                )

    def _judge(self, gathered: Gathered) -> np.ndarray | None:
        """Record the clients, and give the rule's result if there is one to replace the sum's."""
        group, reports, _, table = gathered
        rows: list[Row] = [
            {"client": r.client, "role": r.role, "update_norm": r.update_norm} for r in reports
        ]
        self.rows += rows
        sound = [row for row, report in zip(rows, reports, strict=True) if not report.diverged]
        if not sound or not self._contest.needs_every_update:
            return None
        updates = table[:, : self._cut]
        updates.flags.writeable = False
        cohort, prefix = self._cohort(group, reports), f"{self._edge(group)} "
        if len(sound) < self._contest.rule.after_dropping(cohort.dropped).least_cohort:
            self.notes.append(
                f"a round's sound updates were too few for {self._contest.rule.describe()}. "
                "Such a round leaves the weights as they are, and has kept = 0."
            )
            for row in rows:
                row["kept"] = 0
            return None
        self._detect(group, cohort, updates, sound)
        if not self._contest.replaces_sum:
            return None
        delta, kept = self._contest.rule.judge(updates, cohort)
        self.state |= {prefix + key: value for key, value in as_arrays(cohort.state).items()}
        if kept is not None:
            for row in rows:
                row["kept"] = 0
            for row, is_kept in zip(sound, kept, strict=True):
                row["kept"] = int(is_kept)
        counted = np.asarray(cohort.examples) * (kept if kept is not None and kept.any() else 1)
        return np.concatenate([delta, weighted_mean(table[:, self._cut :], counted)])

    def _detect(self, group: Group, cohort: Cohort, updates: np.ndarray, rows: list[Row]) -> None:
        def aggregate(chosen: np.ndarray) -> np.ndarray:
            clients, examples = np.array([cohort.clients, cohort.examples])[:, chosen]
            state, rng = copy.deepcopy((cohort.state, cohort.rng))
            trial = replace(cohort, clients=clients, examples=examples, state=state, rng=rng)
            return self._contest.rule(updates[chosen], trial)

        def accuracy(update: np.ndarray) -> float:
            flat = group.start.copy()
            flat[: self._cut] += update
            return self._errands.accuracy(flat)

        attacks = self._contest.is_attacker[cohort.clients]
        evidence = detectors.Evidence(
            updates, attacks, self._layout.kernels, accuracy, aggregate, cohort.threads
        )
        for detector in self._contest.detectors:
            if len(updates) < detector.least_cohort(self._contest.rule.least_cohort):
                continue
            scores, flags, figures = detector(evidence)
            for row, score, flag in zip(rows, scores, flags, strict=True):
                row |= {detector.score: score, detector.flag: int(flag)}
            for name, figure in zip(detector.figures, figures, strict=True):
                if not math.isnan(figure):
                    self._figures[name].append(figure)

    def _cohort(self, group: Group, reports: Sequence[ClientReport]) -> Cohort:
        sound = [report for report in reports if not report.diverged]
        prefix = f"{self._edge(group)} "
        weighs_equally = self._job.method.weighs_equally
        return Cohort(
            clients=np.array([report.client for report in sound]),
            examples=np.array([1 if weighs_equally else report.examples for report in sound]),
            weights=group.start[: self._cut],
            round=self._number,
            rng=self._stream("aggregator", group, self._edge(group)),
            state={
                k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)
            },
            dropped=len(reports) - len(sound),
            train_root=functools.cache(lambda rows: self._errands.train_root(group, rows)),
            threads=own_cores(),
        )

    def _edge(self, group: Group) -> int:
        return int(edge_of(group.clients, len(self._job.data.sizes), self._job.settings.edges)[0])

    def _stream(self, purpose: str, group: Group, key: int) -> np.random.Generator:
        return stream(self._job.settings.seed, purpose, int(group.turns[0]), key)
