"""The server's defences: its aggregation rule and its detectors."""

from dataclasses import dataclass

import numpy as np

from mpifed.cluster.resources import free_memory
from mpifed.core.errors import InputError
from mpifed.core.layout import Layout
from mpifed.core.settings import Settings
from mpifed.methods.aggregators import Rule, make_rule
from mpifed.methods.detectors import DETECTORS, Detector
from mpifed.methods.hierarchy import edge_of
from mpifed.runtime.common.adversary import Adversary


@dataclass(frozen=True)
class Defense:
    rule: Rule
    detectors: tuple[Detector, ...]
    faces_colluders: bool  # whose updates are made on the server, after the sum

    @classmethod
    def of(
        cls, settings: Settings, sizes: np.ndarray, adversary: Adversary, cohort: int
    ) -> "Defense":
        groups = usual_groups(settings, sizes, adversary.listed, cohort)
        rule = make_rule(settings.aggregator, max(attackers for _, attackers in groups))
        return cls(rule, tuple(map(DETECTORS.make, settings.detect)), adversary.colludes)

    @property
    def replaces_sum(self) -> bool:
        """Whether the server makes the mean from the single updates, and not from their sum."""
        return not self.rule.is_plain_mean or self.faces_colluders

    @property
    def needs_every_update(self) -> bool:
        return self.replaces_sum or bool(self.detectors)

    def check_memory(self, layout: Layout, cohort: int) -> None:
        if not self.needs_every_update:
            return
        each = 4 * layout.size * (self.rule.copies + bool(self.detectors or self.faces_colluders))
        needed, free = cohort * each + 24 * cohort**2, free_memory()  # and a table of distances
        if needed > free:
            raise InputError(
                f"this run gathers every update on the server: {cohort:,} clients × "
                f"{layout.size:,} weights need {needed / 2**30:.1f} GiB there, and "
                f"{free / 2**30:.1f} GiB are free. Lower --clients-per-round to about "
                f"{int(free / (needed / cohort)):,}, or use the plain mean, which needs only a sum."
            )


def usual_groups(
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
