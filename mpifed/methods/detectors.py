"""Detectors flag suspicious updates (Bhagoji et al. 2019). They only watch: none is left out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from mpifed.core.catalog import Catalog
from mpifed.core.values import Positive, Share
from mpifed.methods.aggregators import squared_distances

HISTOGRAM_EDGES = np.linspace(-0.2, 0.2, 500)
HISTOGRAM_COLUMNS = ("below", "above", *(f"bin{i}" for i in range(len(HISTOGRAM_EDGES) - 1)))
_NEGLIGIBLE = 1e-7


class Evidence(NamedTuple):
    updates: np.ndarray
    is_attacker: np.ndarray  # only for describing the round, never for flagging
    kernels: list[slice]
    accuracy: Callable[[np.ndarray], float]  # of the round's starting model plus an update
    aggregate: Callable[[np.ndarray], np.ndarray]  # of the marked rows, by the run's rule
    threads: int = 1


class Finding(NamedTuple):
    scores: np.ndarray
    flags: np.ndarray
    figures: tuple[float, ...] = ()


class Detector(Protocol):
    score: ClassVar[str]  # like the next, a column of cohorts.csv
    flag: ClassVar[str]
    rates: ClassVar[tuple[str, str]]  # true and false positives: columns of rounds.csv
    figures: ClassVar[tuple[str, ...]]  # more of those

    def least_cohort(self, for_rule: int) -> int:
        """The fewest updates that it can judge, where the run's rule needs `for_rule`."""

    def __call__(self, evidence: Evidence) -> Finding: ...


@dataclass(frozen=True)
class AccuracyCheck:
    """Flag a client whose model tests more than `gap` below that of all the others."""

    gap: Share = 0.1

    score, flag = "accuracy_gap", "accuracy_flag"
    rates = ("accuracy_check_tpr", "accuracy_check_fpr")
    figures = ()

    def least_cohort(self, for_rule: int) -> int:
        return for_rule + 1

    def __call__(self, evidence: Evidence) -> Finding:
        rows = np.arange(len(evidence.updates))
        gaps = np.array(
            [
                evidence.accuracy(evidence.aggregate(rows != row)) - evidence.accuracy(update)
                for row, update in enumerate(evidence.updates)
            ]
        )
        return Finding(gaps, gaps > self.gap)


@dataclass(frozen=True)
class DistanceRanges:
    """Flag a client whose distances to the others lie outside the range of theirs.

    Its score is how far, and it is flagged from `widths` times the width of that range.
    """

    widths: Positive = 2.0

    score, flag = "distance_score", "distance_flag"
    rates = ("distance_tpr", "distance_fpr")
    figures = tuple(f"{r}_distance_{end}" for r in ("honest", "attacker") for end in ("min", "max"))

    def least_cohort(self, for_rule: int) -> int:
        return 4  # three others are the fewest whose distances have a range

    def __call__(self, evidence: Evidence) -> Finding:
        distances = np.sqrt(squared_distances(evidence.updates, evidence.threads, evidence.kernels))
        np.fill_diagonal(distances, np.nan)
        own_low, own_high = np.nanmin(distances, axis=1), np.nanmax(distances, axis=1)
        low, high = _least_without_each(distances), -_least_without_each(-distances)
        scores = np.maximum(np.abs(own_high - low), np.abs(own_low - high))
        flags = (scores >= self.widths * (high - low)) & (scores > 0)
        to_honest = distances[:, ~evidence.is_attacker]
        ranges = _range(to_honest[~evidence.is_attacker]) + _range(to_honest[evidence.is_attacker])
        return Finding(scores, flags, ranges)


def _least_without_each(distances: np.ndarray) -> np.ndarray:
    """Only the two clients of the closest pair change the least distance by leaving."""
    least = np.full(len(distances), np.nanmin(distances))
    for client in np.unravel_index(np.nanargmin(distances), distances.shape):
        least[client] = np.nanmin(np.delete(np.delete(distances, client, 0), client, 1))
    return least


def _range(distances: np.ndarray) -> tuple[float, float]:
    known = distances[~np.isnan(distances)]
    return (float(known.min()), float(known.max())) if len(known) else (math.nan, math.nan)


def positive_rates(flags: np.ndarray, is_attacker: np.ndarray) -> tuple[float, float]:
    """The share of attackers flagged, and that of honest clients.

    >>> positive_rates(np.array([1, 0, 0, 0, 1]), np.array([0, 0, 0, 0, 1], bool))
    (1.0, 0.25)
    """
    parts = flags[is_attacker], flags[~is_attacker]
    true, false = (float(part.mean()) if len(part) else math.nan for part in parts)
    return true, false


def histogram(update: np.ndarray, kernels: list[slice]) -> list[int]:
    """Counts of the kernels' entries that are not negligible: below, above, then in each bin."""
    entries = np.concatenate([update[:0], *(update[place] for place in kernels)])
    entries = entries[np.abs(entries) > _NEGLIGIBLE].astype(float)
    low, high = HISTOGRAM_EDGES[[0, -1]]
    counts, _ = np.histogram(entries, len(HISTOGRAM_EDGES) - 1, (low, high))
    return [int(np.sum(entries < low)), int(np.sum(entries > high)), *counts.tolist()]


DETECTORS: Catalog[Detector] = Catalog(
    "detector", {"accuracy": AccuracyCheck, "distance": DistanceRanges}
)
