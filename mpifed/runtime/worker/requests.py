"""Single clients' requests to be trained, joined into batches for the engine."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpifed.core.layout import Layout
from mpifed.core.trainer import (
    ClientBatch,
    ClientData,
    GradientCorrection,
    LocalResult,
    OptimizerState,
    Trainer,
    Wanted,
)


class Request(NamedTuple):
    data: ClientData
    start: np.ndarray
    correction: GradientCorrection
    optimizer_state: OptimizerState | None = None  # None if it is not kept


class Reply(NamedTuple):
    update: np.ndarray
    result: LocalResult
    optimizer_state: OptimizerState


def train_each(
    trainer: Trainer, layout: Layout, lr: float, requests: Sequence[Request]
) -> list[Reply]:
    """One call of the engine for all requests that have the same kinds of correction."""
    kinds: dict[frozenset[str], list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        kinds[frozenset(request.correction.terms)].append(index)
    replies: dict[int, Reply] = {}
    for indices in kinds.values():
        clients = _joined([requests[index] for index in indices], lr)
        trained = trainer.train(clients, Wanted(total=False, updates=range(len(clients))))
        states = trained.optimizer_states or [()] * len(clients)
        for row, (index, result) in enumerate(zip(indices, trained.results(layout), strict=True)):
            replies[index] = Reply(trained.updates[row], result, states[row])
    return [replies[index] for index in range(len(requests))]


def _joined(requests: Sequence[Request], lr: float) -> ClientBatch:
    terms = [request.correction.terms for request in requests]
    correction = GradientCorrection(**{k: _stacked([own[k] for own in terms]) for k in terms[0]})
    states = [own.optimizer_state for own in requests if own.optimizer_state is not None]
    return ClientBatch(
        data=[request.data for request in requests],
        shares=np.ones(len(requests)),
        start=_stacked([request.start for request in requests]),
        lr=lr,
        correction=correction,
        optimizer_states=states or None,
    )


def _stacked(values: list[Any]) -> Any:
    """A value that all clients have in common stays a single one."""
    return values[0] if all(value is values[0] for value in values) else np.array(values)
