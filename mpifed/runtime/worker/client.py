"""A client, as an algorithm's `client_update` meets it, and the models that a client keeps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.layout import is_finite
from mpifed.core.protocols import ClientReport
from mpifed.core.settings import Settings
from mpifed.core.trainer import ClientData, GradientCorrection, LocalResult
from mpifed.methods.views import State
from mpifed.runtime.common.method import Method
from mpifed.runtime.common.steps import ClientUpdate
from mpifed.runtime.worker.requests import Reply, Request

_PRIVATE = ".private"  # the runtime's own entries in a client's state begin with a dot
_UNTRAINED = LocalResult(math.nan, math.nan, math.nan, 0.0, False)


def own_model(
    method: Method, model: str, state: State, flat: np.ndarray, first: np.ndarray | None
) -> np.ndarray | None:
    """The "global" model or one that a client keeps, given the global and the first weights.

    A client that has not taken part yet has a "personal" model, but no other of its own.
    """
    if model == "personal" and method.algorithm.has_personal_models:
        return state.get(".personal", first)
    if model == "personal":
        return _with_private(flat, method, state)
    return flat if model == "global" else state.get(f".{model}")


@dataclass(frozen=True)
class Received:
    """What all the clients of a group get from the server."""

    settings: Settings
    method: Method
    lr: float
    cohort_size: int
    start: np.ndarray  # the whole buffer
    weights: np.ndarray  # its trainable part
    first: np.ndarray | None
    shared: Mapping[str, np.ndarray]


class LocalClient:
    """A client in a round. It hides the statistics and the runtime's part of the state.

    `ask` has the engine train it, together with the other clients of its batch.
    """

    def __init__(
        self,
        received: Received,
        report: ClientReport,
        turn: int,
        data: ClientData,
        state: State,
        ask: Callable[[Request], Reply],
    ) -> None:
        self.id, self.examples, self.steps = report.client, report.examples, len(data.batch_sizes)
        self.lr, self.cohort_size = received.lr, received.cohort_size
        self.settings, self.shared = received.settings, received.shared
        self.kept = {key: value for key, value in state.items() if key.startswith(".")}
        self.state = {key: value for key, value in state.items() if key not in self.kept}
        self.report, self.turn, self.data = report, turn, data
        self._method, self._first, self._ask = received.method, received.first, ask
        self._cut, self.weights = len(received.weights), received.weights
        self._start = _with_private(received.start, received.method, state)
        if self._start is not received.start:
            self.weights = self._start[: self._cut]
            self.weights.flags.writeable = False
        self.trained = self._start  # the whole model after the first call of `train`
        self._result: LocalResult | None = None
        self._has_diverged = False

    def train(
        self,
        start: np.ndarray | None = None,
        *,
        anchor: np.ndarray | None = None,
        mu: float = 0.0,
        offset: np.ndarray | None = None,
    ) -> np.ndarray:
        flat = self._start
        if start is not None:
            flat = np.concatenate([self._vector(start, "start"), flat[self._cut :]])
        anchor = self.weights if anchor is None else self._vector(anchor, "anchor")
        offset = None if offset is None else self._vector(offset, "offset")
        trained, result = self._descend(flat, GradientCorrection(anchor, mu, offset), "")
        if self._result is None:
            self.trained, self._result = trained, result
        return trained[: self._cut].copy()

    def train_personal(self, *, mu: float = 0.0) -> None:
        if not self._method.algorithm.has_personal_models:
            raise RunError("an algorithm that calls train_personal must set has_personal_models.")
        self._train_kept(".personal", GradientCorrection(self.weights, mu))

    def train_alone(self, model: str) -> None:
        """Go on with a lasting model that never meets the global one, and report its scores."""
        self._result = self._train_kept(f".{model}", GradientCorrection())

    def message(self) -> dict[str, Any]:
        """Run the algorithm, and give the vectors that it wants to send."""
        message = self._method.algorithm.client_update(self)
        return dict(message) if isinstance(message, Mapping) else {"delta": message}

    def update(self, message: Mapping[str, Any]) -> ClientUpdate:
        """A message as it enters the chain."""
        vectors = self._vectors(message) if self._method.sends_updates else {}
        is_lost = self._has_diverged or not all(map(is_finite, vectors.values()))
        result = (self._result or _UNTRAINED)._replace(diverged=is_lost)
        report, trained = self.report._replace(**result._asdict()), self.trained
        return ClientUpdate(report, self.turn, vectors, self.kept | self.state, lambda: trained)

    def _vectors(self, message: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Copies, with "delta" in the whole buffer's layout and without the private tensors."""
        statistics = self.trained[self._cut :] - self._start[self._cut :]
        delta = np.concatenate([self._vector(message.get("delta", ()), "update"), statistics])
        if (private := self._method.private).size:
            self.kept[_PRIVATE] = self._start[private] + delta[private]
            self._has_diverged |= not is_finite(delta)
            delta[private] = 0
        with np.errstate(over="ignore"):
            others = {k: np.array(v, np.float32) for k, v in message.items() if k != "delta"}
        return {"delta": delta} | others

    def _train_kept(self, key: str, correction: GradientCorrection) -> LocalResult:
        start = np.asarray(self.kept.get(key, self._first))
        self.kept[key], result = self._descend(start, correction, key)
        return result

    def _descend(
        self, flat: np.ndarray, correction: GradientCorrection, model: str
    ) -> tuple[np.ndarray, LocalResult]:
        """Train one of the client's models. With --keep-optimizer, each has its own optimiser."""
        prefix, earlier = f".optimizer{model} ", None
        if self.settings.keep_optimizer:
            earlier = [self.kept[key] for key in sorted(self.kept) if key.startswith(prefix)]
        update, result, later = self._ask(Request(self.data, flat, correction, earlier))
        if result.diverged:
            self._has_diverged = True
            return flat, result
        self.kept |= {f"{prefix}{index:05d}": array for index, array in enumerate(later)}
        return flat + update, result

    def _vector(self, value: object, what: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            vector = np.asarray(value, np.float32)
        if vector.shape != self.weights.shape:
            raise RunError(
                f"the {what} has the shape {vector.shape}, the weights {self.weights.shape}."
            )
        return vector


def _with_private(flat: np.ndarray, method: Method, state: State) -> np.ndarray:
    if method.private.size and _PRIVATE in state:
        flat = flat.copy()
        flat[method.private] = state[_PRIVATE]
    return flat
