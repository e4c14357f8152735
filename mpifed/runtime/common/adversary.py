"""The attackers of a run and the server's defences, checked against the other settings."""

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
from mpifed.methods.algorithms.base import has_own_client_update, has_own_round
from mpifed.methods.attacks import make_attack
from mpifed.methods.attacks.base import Attack, Goal, KnownData
from mpifed.methods.detectors import DETECTORS, Detector
from mpifed.methods.hierarchy import edge_of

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


def make_contest(
    settings: Settings, data: Federation, algorithm: Algorithm, cohort: int
) -> Contest:
    attack = make_attack(settings.attack) if settings.attack else None
    listed = _attackers(settings, data.sizes)
    groups = _usual_groups(settings, data.sizes, listed, cohort)
    is_attacker = np.zeros(len(data.sizes), bool)
    is_attacker[listed] = attack is not None
    contest = Contest(
        attack,
        is_attacker,
        attack.prepare(_arena(settings, data)) if attack else None,
        make_rule(settings.aggregator, max(attackers for _, attackers in groups)),
        tuple(map(DETECTORS.make, settings.detect)),
    )
    if data.train.head.task == "regression" and any(s.name == "accuracy" for s in settings.detect):
        raise InputError("--detect accuracy has no meaning in regression.")
    _check_algorithm(contest, settings, algorithm)
    for updates, attackers in sorted(groups):
        _check_cohort(contest, settings, updates, attackers)
    if not attack and settings.attackers != Settings.attackers and not contest.rule.faults:
        warnings.warn("--attackers has no effect without an --attack.", stacklevel=1)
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


def _arena(settings: Settings, data: Federation) -> KnownData:
    labels = np.asarray(leaves(data.store.test.y)[0])
    labels = labels.reshape(-1) if labels.size == len(labels) else labels
    sample = data.clean_batch(data.split.rows[:_SAMPLE_ROWS]).x
    return KnownData(
        data.problem.heads, labels.astype(int), sample, stream(settings.seed, "targets")
    )


def _usual_groups(
    settings: Settings, sizes: np.ndarray, listed: np.ndarray, cohort: int
) -> set[tuple[int, int]]:
    """The updates that the server, or each edge, can count on, and the attackers among them."""
    able = np.flatnonzero(sizes)
    everyone, attackers = (
        np.bincount(edge_of(clients, len(sizes), settings.edges), minlength=settings.edges) * cohort
        for clients in (able, listed[sizes[listed] > 0])
    )
    pairs = np.array([everyone // len(able), -(-attackers // len(able))]).T
    return {(updates, bad) for updates, bad in pairs[everyone > 0].tolist()}


def _check_algorithm(contest: Contest, settings: Settings, algorithm: Algorithm) -> None:
    name = settings.algorithm.name
    if has_own_round(algorithm):
        reason = f"{name} mixes updates that start from different models"
        if not contest.rule.is_plain_mean or contest.detectors:
            raise InputError(f"{reason}, so no --aggregator or --detect can compare them.")
        if contest.attack and contest.attack.needs_rounds:
            raise InputError(f"{reason}, and the attack {settings.attack} needs whole rounds.")
    if contest.goal and not algorithm.sends_plain_updates:
        raise InputError(f"the attack {settings.attack} steers a model, and {name} sends none.")
    if settings.aggregator.name == "fltrust" and has_own_client_update(algorithm):
        raise InputError(f"fltrust compares with a plain update, and those of {name} are not.")


def _check_cohort(contest: Contest, settings: Settings, cohort: int, attackers: int) -> None:
    where = " at an edge" if settings.edges > 1 else ""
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
