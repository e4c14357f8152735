"""A model's logits, and their gradients by the input."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mpifed.core.errors import InputError
from mpifed.core.protocols import Problem
from mpifed.engine import backends
from mpifed.engine.keras.objective import Objective

_ROWS = 16  # at a time, which bounds the memory that a large image takes
_SMALLEST_SHARE = 1e-30


class Logits(Objective):
    """The logits of a model's first output, with dropout off. Make a new one for new weights."""

    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        backend, output, x = backends.module("outputs"), self.outputs[0], problem.sample.x
        # The gradient of a softmax or sigmoid dies as it saturates, so its input is explained.
        self._behind = output.gives_probabilities and backend.logits_behind(self.first_output, x)
        is_hidden = output.gives_probabilities and not self._behind
        self.is_log_probability = is_hidden and output.units > 1
        self._with_gradient = backend.with_gradient(self._logits, x)
        if not self._with_gradient:
            raise InputError(
                "this model has no gradient by its input, as when an Embedding looks up tokens, "
                "so it cannot be explained."
            )

    def at(self, x: np.ndarray, label: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the logit of `label` and its gradient."""
        parts = [
            self._with_gradient(x[start : start + _ROWS].astype(np.float32), np.int32(label))
            for start in range(0, len(x), _ROWS)
        ]
        values, gradients = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return values, gradients

    def _logits(self, x: Any) -> Any:
        output = self.outputs[0]
        values = ops.cast(output.trimmed((self._behind or self.first_output)(x)), "float32")
        if output.head.task == "regression":
            return ops.reshape(values, (-1, output.head.size))
        if output.gives_probabilities and not self._behind:
            others = ops.log(1 - values + _SMALLEST_SHARE) if output.units == 1 else 0
            values = ops.log(values + _SMALLEST_SHARE) - others
        # A lone unit gives the log-odds of class 1, and so those of class 0 too.
        return ops.concatenate([-values, values], 1) if output.units == 1 else values
