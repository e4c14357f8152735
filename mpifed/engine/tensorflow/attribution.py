"""A model's logits, and their gradients by the input."""

import keras
import numpy as np
import tensorflow as tf

from mpifed.core.errors import InputError
from mpifed.core.protocols import Problem
from mpifed.engine.keras.objective import Objective

_ROWS = 16  # at a time, which bounds the memory that a large image takes
_SMALLEST_SHARE = 1e-30


class Logits(Objective):
    """The logits of a model's first output, with dropout off. Make a new one for new weights."""

    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        self.is_log_probability = False  # set when a softmax was found to hide its input
        inputs = tf.TensorSpec((None, *problem.sample.x.shape[1:]), tf.float32)
        traced = tf.function(self._with_gradient, autograph=False)
        self._traced = traced.get_concrete_function(inputs, tf.TensorSpec((), tf.int32))

    def at(self, x: np.ndarray, label: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the logit of `label` and its gradient."""
        parts = [
            self._traced(tf.constant(x[start : start + _ROWS], tf.float32), tf.constant(label))
            for start in range(0, len(x), _ROWS)
        ]
        values, gradients = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return values, gradients

    def _with_gradient(self, x: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chosen = tf.gather(self._logits(x), label, axis=1)
        (gradient,) = tf.gradients(chosen, x)
        if gradient is None:
            raise InputError(
                "this model has no gradient by its input, as when an Embedding looks up tokens, "
                "so it cannot be explained."
            )
        return chosen, tf.convert_to_tensor(gradient)

    def _logits(self, x: tf.Tensor) -> tf.Tensor:
        output = self.outputs[0]
        values = tf.nest.flatten(self._forward(x, training=False))[self._places[0]]
        if output.gives_probabilities:
            values = self._unsquashed(values)
        values = tf.cast(output.trimmed(values), tf.float32)
        if output.head.task == "regression":
            return tf.reshape(values, (-1, output.head.size))
        # A lone unit gives the log-odds of class 1, and so those of class 0 too.
        return tf.concat([-values, values], 1) if output.units == 1 else values

    def _unsquashed(self, shares: tf.Tensor) -> tf.Tensor:
        """What went into the last softmax or sigmoid, whose own gradient dies as it saturates."""
        op = shares.op
        while op.type in ("Identity", "Cast", "Reshape", "Squeeze"):
            op = op.inputs[0].op
        if op.type in ("Softmax", "Sigmoid"):
            return tf.reshape(op.inputs[0], tf.shape(shares))
        shares = tf.cast(shares, tf.float32)
        logs = tf.math.log(shares + _SMALLEST_SHARE)
        if self.outputs[0].units == 1:
            return logs - tf.math.log(1 - shares + _SMALLEST_SHARE)
        self.is_log_probability = True
        return logs
