"""What the server tells the ranks to do, and what they tell it in return.

An order comes with named arrays, which travel as buffers: "global", "first" (the weights before
round 1), "previous" (those of the round before), "start <group>" and "shared <name>".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.protocols import ClientReport, Scores
from mpifed.runtime.common.client_state import Entry
from mpifed.runtime.common.evaluation import ClientScore
from mpifed.runtime.common.scheduling import Plan

Arrays = Mapping[str, np.ndarray]
SumKey = tuple[int, str]  # a group, and the name of a vector


@dataclass(frozen=True)
class Train:
    number: int
    step: int  # counts the round's orders to train
    lr: float
    plan: Plan
    exponents: tuple[int, ...]  # of the round's fixed-point sums
    alone: bool = False  # train the local baseline's models instead
    shown: frozenset[int] = frozenset()  # the places in the cohort whose updates are gathered
    witnesses: tuple[int, ...] = ()  # an attacker in one of these has its own model tested
    clip: float | None = None  # the largest norm of an update in a private run
    divisor: float | None = None  # of the sum in such a run, whoever came


@dataclass(frozen=True)
class TrainRoot:
    """Train from the "global" array on the server's clean rows."""

    turn: int
    rows: int
    steps: int
    lr: float
    exponents: tuple[int, ...]


@dataclass(frozen=True)
class Evaluate:
    """Test the "global" array on the evaluation's pieces, or on the test set's alone."""

    test_only: bool = False


@dataclass(frozen=True)
class EvaluateClients:
    clients: np.ndarray
    owners: np.ndarray  # the rank for each
    scores: tuple[tuple[str, str], ...]  # which of a client's models, on which split


@dataclass(frozen=True)
class EndRound:
    test_accuracy: float


@dataclass(frozen=True)
class SaveModel:
    file: str


@dataclass(frozen=True)
class Finish:
    status: Literal["finished", "stopped", "failed"]
    error: str | None = None


Command = Train | TrainRoot | Evaluate | EvaluateClients | EndRound | SaveModel | Finish


@dataclass
class TrainReport:
    """What one rank did with its share of an order to train."""

    clients: list[ClientReport] = field(default_factory=list)
    tested: list[ClientScore] = field(default_factory=list)  # the trained models
    test_seconds: float = 0.0
    states: dict[int, Entry] = field(default_factory=dict)
    shapes: dict[SumKey, tuple[int, ...]] = field(default_factory=dict)  # of its sums


class CohortResult(NamedTuple):
    """What an order to train brings to rank 0."""

    sums: dict[SumKey, np.ndarray]
    reports: list[TrainReport]
    places: list[int]  # in the cohort, of the table's rows
    table: np.ndarray

    @property
    def clients(self) -> list[ClientReport]:
        return sorted(client for report in self.reports for client in report.clients)


def train_scores(clients: list[ClientReport]) -> Scores:
    """The honest clients' training scores, weighted by examples and added in order of id."""
    sound = sorted(c for c in clients if not c.diverged and c.role == "honest")
    return Scores.pooled((c.examples, c.examples * c.loss, c.examples * c.accuracy) for c in sound)


def check_alike(name: str, shape: tuple[int, ...], other: tuple[int, ...]) -> None:
    if shape != other:
        raise RunError(f"clients send {name!r} in two shapes, {shape} and {other}.")


def shapes_of_sums(reports: list[TrainReport | None]) -> list[tuple[SumKey, tuple[int, ...]]]:
    """The sums that any rank has, in the order in which all ranks reduce them."""
    shapes: dict[SumKey, tuple[int, ...]] = {}
    for report in filter(None, reports):
        for key, shape in report.shapes.items():
            check_alike(key[1], shapes.setdefault(key, shape), shape)
    return sorted(shapes.items())
