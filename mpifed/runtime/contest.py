"""The attackers of a run and the server's defences, checked against the other settings."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from mpifed.cluster.resources import free_memory
from mpifed.core.errors import InputError
from mpifed.core.layout import Layout
from mpifed.core.protocols import Batch
from mpifed.core.settings import Settings
from mpifed.core.streams import stream
from mpifed.core.trees import leaves, shaped_like
from mpifed.data.federation import Federation
from mpifed.methods.aggregators import Rule, make_rule
from mpifed.methods.algorithms import Algorithm
from mpifed.methods.attacks import make_attack
from mpifed.methods.attacks.base import Arena, Attack, Goal
from mpifed.methods.detectors import DETECTORS, Detector
from mpifed.methods.hierarchy import edge_of
from mpifed.runtime.plan import cohort_size

_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class Contest:
    attack: Attack | None
    is_attacker: np.ndarray  # by client
    goal: Goal | None
    rule: Rule
    detectors: tuple[Detector, ...]

    @property
    def replaces_sum(self) -> bool:
        """Whether the server makes the mean from the single updates, and not from their sum."""
        return not self.rule.is_plain_mean or bool(self.attack and self.attack.colludes)

    @property
    def needs_every_update(self) -> bool:
        return self.replaces_sum or bool(self.detectors)

    @property
    def is_on(self) -> bool:
        return self.needs_every_update or self.attack is not None

    def role(self, client: int) -> str:
        return "attacker" if self.is_attacker[client] else "honest"

    def witnesses(self, cohort: np.ndarray) -> list[int]:
        """The places of a cohort's first attacker and first honest client, who stand for all."""
        roles = self.is_attacker[cohort]
        return np.unique(roles, return_index=True)[1].tolist() if self.attack else []

    def check_memory(self, layout: Layout, cohort: int) -> None:
        if not self.needs_every_update:
            return
        copies = self.rule.copies + bool(self.detectors or (self.attack and self.attack.colludes))
        each = 4 * layout.size * copies
        needed, free = cohort * each + 24 * cohort**2, free_memory()  # and a table of distances
        if needed > free:
            raise InputError(
                f"this run gathers every update on the server: {cohort:,} clients × "
                f"{layout.size:,} weights need {needed / 2**30:.1f} GiB there, and "
                f"{free / 2**30:.1f} GiB are free. Lower --clients-per-round to about "
                f"{int(free / (needed / cohort)):,}, or use the plain mean, which needs only a sum."
            )


def targets_of(goal: Goal, data: Federation, which: np.ndarray | slice) -> Batch:
    """Some of the goal's test inputs, with the labels that the attackers want."""
    x, y = data.batch("test", goal.rows[which])
    labels = shaped_like(y, [goal.labels[which].astype(np.int32)])
    return Batch(goal.stamp(x) if goal.stamp else x, labels)


def make_contest(settings: Settings, data: Federation, algorithm: Algorithm) -> Contest:
    attack = make_attack(settings.attack) if settings.attack else None
    listed = _attackers(settings, data.sizes)
    cohort = cohort_size(settings, data.sizes)
    share = np.count_nonzero(data.sizes[listed]) / np.count_nonzero(data.sizes)
    expected = math.ceil(share * cohort / settings.edges - 1e-9)  # among those of one server
    is_attacker = np.zeros(len(data.sizes), bool)
    is_attacker[listed] = attack is not None
    contest = Contest(
        attack,
        is_attacker,
        attack.prepare(_arena(settings, data)) if attack else None,
        make_rule(settings.aggregator, expected),
        tuple(map(DETECTORS.make, settings.detect)),
    )
    if data.train.head.task == "regression" and any(s.name == "accuracy" for s in settings.detect):
        raise InputError("--detect accuracy has no meaning in regression.")
    _check_algorithm(contest, settings, algorithm)
    _check_cohort(contest, settings, _smallest_group(settings, data.sizes), expected)
    if attack and not data.sizes[listed].all():
        warnings.warn("some of the attackers have no data, so they never take part.", stacklevel=1)
    return contest


def _attackers(settings: Settings, sizes: np.ndarray) -> np.ndarray:
    clients, given = len(sizes), settings.attackers
    if isinstance(given, int):
        if given > clients:
            raise InputError(
                f"--attackers is {given}, but there are only {clients} clients. For the one "
                f"client with that id, write [{given}]."
            )
        return np.arange(clients - given, clients)
    if max(given, default=0) >= clients:
        raise InputError(f"--attackers: the clients' ids end at {clients - 1}, not {max(given)}.")
    return np.unique(np.array(given, int))


def _arena(settings: Settings, data: Federation) -> Arena:
    labels = np.asarray(leaves(data.store.test.y)[0])
    labels = labels.reshape(-1) if labels.size == len(labels) else labels
    sample = data.clean_batch(data.split.rows[:_SAMPLE_ROWS]).x
    return Arena(data.problem.heads, labels.astype(int), sample, stream(settings.seed, "targets"))


def _smallest_group(settings: Settings, sizes: np.ndarray) -> int:
    """How many updates the server, or the smallest edge, can count on."""
    able = np.flatnonzero(sizes)
    by_edge = np.bincount(edge_of(able, len(sizes), settings.edges))
    return int(by_edge[by_edge > 0].min()) * cohort_size(settings, sizes) // len(able)


def _check_algorithm(contest: Contest, settings: Settings, algorithm: Algorithm) -> None:
    name, kind = settings.algorithm.name, type(algorithm)
    if kind.collect is not Algorithm.collect:
        reason = f"{name} mixes updates that start from different models"
        if not contest.rule.is_plain_mean or contest.detectors:
            raise InputError(f"{reason}, so no --aggregator or --detect can compare them.")
        if contest.attack and contest.attack.needs_rounds:
            raise InputError(f"{reason}, and the attack {settings.attack} needs whole rounds.")
    if settings.aggregator.name == "fltrust" and kind.client_update is not Algorithm.client_update:
        raise InputError(f"fltrust compares with a plain update, and those of {name} are not.")


def _check_cohort(contest: Contest, settings: Settings, cohort: int, attackers: int) -> None:
    where = " at the smallest edge" if settings.edges > 1 else ""
    try:
        if not contest.rule.is_plain_mean:
            contest.rule.check(cohort)
    except InputError as error:
        raise InputError(f"--aggregator{where}: {error}") from None
    for spec, detector in zip(settings.detect, contest.detectors, strict=True):
        least = detector.least_cohort(contest.rule.least_cohort)
        if cohort < least:
            raise InputError(f"--detect {spec} needs {least} clients a round{where}, not {cohort}.")
    if contest.attack and attackers and (concern := contest.attack.concern(cohort, attackers)):
        warnings.warn(concern, stacklevel=1)
