"""A client, as an algorithm's `client_update` meets it, and the models that a client keeps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpifed.core.errors import RunError
from mpifed.core.protocols import GradientCorrection, LocalResult, LocalWork
from mpifed.methods.views import State
from mpifed.runtime.common.exact_sum import FixedPoint
from mpifed.runtime.common.job import Job

# The runtime's own entries in a client's state begin with a dot.
PRIVATE, PERSONAL, ALONE = ".private", ".personal", ".alone"


def own_model(
    job: Job, model: str, state: State, flat: np.ndarray, first: np.ndarray | None
) -> np.ndarray:
    """A client's "personal", "alone" or "global" model, given the global and the first weights."""
    if model == "alone" or (model == "personal" and job.method.algorithm.has_personal_models):
        return np.asarray(state.get(ALONE if model == "alone" else PERSONAL, first))
    if model == "personal" and PRIVATE in state:
        flat = flat.copy()
        flat[job.method.private] = state[PRIVATE]
    return flat


class LocalClient:
    """It hides the statistics and the runtime's part of the state from the algorithm."""

    def __init__(
        self,
        job: Job,
        work: LocalWork,
        lr: float,
        fixed: FixedPoint,
        cohort_size: int,
        start: np.ndarray,
        first: np.ndarray | None,
        shared: Mapping[str, np.ndarray],
        state: State,
    ) -> None:
        self.id, self.examples = work.client, int(job.data.sizes[work.client])
        self.steps, self.lr, self.cohort_size = len(work.batch_sizes), lr, cohort_size
        self.settings, self.shared = job.settings, shared
        self.kept = {key: value for key, value in state.items() if key.startswith(".")}
        self.state = {key: value for key, value in state.items() if key not in self.kept}
        self._job, self.work, self._fixed = job, work._replace(share=1.0), fixed
        self._first, self._cut = first, job.start.layout.count("trainable")
        if PRIVATE in state:
            start = start.copy()
            start[job.method.private] = state[PRIVATE]
        self._received = start
        self.weights = start[: self._cut]
        self.weights.flags.writeable = False
        self.trained = start  # the whole model after the first call of `train`
        self._lost_personal = False
        self.result: LocalResult | None = None

    def train(
        self,
        start: np.ndarray | None = None,
        *,
        anchor: np.ndarray | None = None,
        mu: float = 0.0,
        offset: np.ndarray | None = None,
    ) -> np.ndarray:
        flat = self._received
        if start is not None:
            flat = np.concatenate([self._vector(start, "start"), flat[self._cut :]])
        anchor = self.weights if anchor is None else self._vector(anchor, "anchor")
        pull = GradientCorrection(
            anchor, mu, None if offset is None else self._vector(offset, "offset")
        )
        trained, result = self._descend(flat, pull, "")
        if self.result is None:
            self.trained, self.result = trained, result
        elif result.diverged:
            self.result = self.result._replace(diverged=True)
        return trained[: self._cut].copy()

    def train_personal(self, *, mu: float = 0.0) -> None:
        if not self._job.method.algorithm.has_personal_models:
            raise RunError("an algorithm that calls train_personal must set has_personal_models.")
        self._lost_personal |= self.train_own(
            PERSONAL, GradientCorrection(self.weights, mu)
        ).diverged

    def train_own(self, key: str, pull: GradientCorrection) -> LocalResult:
        """Go on with a lasting model; one that diverges stays as it was."""
        self.kept[key], result = self._descend(
            np.asarray(self.kept.get(key, self._first)), pull, key
        )
        return result

    def message(self) -> dict[str, Any]:
        """Run the algorithm, and give the vectors that it wants to send."""
        message = self._job.method.algorithm.client_update(self)
        return dict(message) if isinstance(message, Mapping) else {"delta": message}

    def pack(self, parts: dict[str, Any]) -> dict[str, np.ndarray] | None:
        """The message with "delta" in the whole buffer's layout, or None if the client diverged."""
        method = self._job.method
        statistics = self.trained[self._cut :] - self._received[self._cut :]
        delta = np.concatenate([self._vector(parts.pop("delta", ()), "update"), statistics])
        if method.private.size:
            self.kept[PRIVATE] = self._received[method.private] + delta[method.private]
            delta[method.private] = 0
        vectors = {"delta": delta} | {k: np.asarray(v, np.float32) for k, v in parts.items()}
        has_diverged = self._lost_personal or (self.result and self.result.diverged)
        return None if has_diverged or not self._fixed.admits(vectors) else vectors

    def _descend(
        self, flat: np.ndarray, pull: GradientCorrection, model: str
    ) -> tuple[np.ndarray, LocalResult]:
        """With --keep-optimizer, each of a client's models has an optimiser of its own."""
        assert self._job.trainer is not None
        work, prefix = self.work, f".optimizer{model} "
        if self.settings.keep_optimizer:
            keys = sorted(key for key in self.kept if key.startswith(prefix))
            work = work._replace(moments=[self.kept[key] for key in keys])
        [(delta, [result])] = self._job.trainer.train(
            flat, [[work]], self.lr, self._fixed.limits, pull
        )
        if work.moments and not result.diverged:
            self.kept |= {f"{prefix}{i:05d}": moment for i, moment in enumerate(work.moments)}
        return flat + delta, result

    def _vector(self, value: object, what: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            vector = np.asarray(value, np.float32)
        if vector.shape != self.weights.shape:
            raise RunError(
                f"the {what} has the shape {vector.shape}, the weights {self.weights.shape}."
            )
        return vector
