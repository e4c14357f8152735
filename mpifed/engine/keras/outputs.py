"""One output of a model: its default loss, the targets that its loss wants, and its predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mpifed.core.errors import InputError
from mpifed.core.protocols import Head


@dataclass(frozen=True)
class Output:
    head: Head
    units: int
    gives_probabilities: bool
    last_step_only: bool  # a sequence comes out, and the data has one label for it
    loss_name: str | None  # if the loss is one of Keras' own; None for the user's

    @classmethod
    def probe(
        cls,
        head: Head,
        values: np.ndarray,
        labels_shape: tuple[int, ...],
        loss: Any,
        ends_in_sigmoid: Callable[[], bool],
    ) -> "Output":
        """Describe an output from its values on a few examples."""
        units = values.shape[-1] if values.ndim > 1 else 1
        last_step_only = head.task != "regression" and values.ndim == len(labels_shape) + 2
        shape = (len(values), units) if last_step_only or values.ndim == 1 else values.shape
        if head.task == "regression":
            fits, needs = values[0].size == head.size, f"the target is {head.size} number(s)"
        else:
            fits = shape[:-1] == labels_shape and (
                units >= head.size or (units, head.size) == (1, 2)
            )
            needs = f"the labels run from 0 to {head.size - 1}, and each class needs a unit"
        if not fits:
            raise InputError(f"the model's output has the shape {values.shape[1:]}, but {needs}.")
        are_shares = bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=1e-2))
        squashed = head.task != "regression" and ((units > 1 and are_shares) or ends_in_sigmoid())
        default = "sparse" if units > 1 else "default"
        name = default if loss is None else _stock_name(loss)
        return cls(head, units, squashed, last_step_only, name)

    def default_loss(self) -> keras.losses.Loss:
        if self.head.task == "regression":
            return keras.losses.MeanSquaredError()
        if self.units == 1:
            return keras.losses.BinaryCrossentropy(not self.gives_probabilities)
        return keras.losses.SparseCategoricalCrossentropy(not self.gives_probabilities)

    def trimmed(self, values: tf.Tensor) -> tf.Tensor:
        if self.last_step_only:
            return values[:, -1]
        if self.head.padding is not None:
            values._keras_mask = None  # the labels say what is padding; Keras would mask it twice
        return values[:, None] if values.shape.rank == 1 else values

    def targets(self, y: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        if self.head.task == "regression" or self.units == 1:
            return tf.reshape(tf.cast(y, tf.float32), tf.shape(values))
        is_dense = self.loss_name is not None and "sparse" not in self.loss_name
        return tf.one_hot(y, self.units) if is_dense else y

    def counted(self, y: tf.Tensor) -> tf.Tensor:
        """1 for each label that counts, and 0 for padding."""
        if self.head.task == "regression":
            return tf.ones(tf.shape(y)[:1])
        if self.head.padding is None:
            return tf.ones(tf.shape(y))
        return tf.cast(y != self.head.padding, tf.float32)

    def hits(self, y: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        if self.head.task == "regression":
            return tf.constant(np.nan)
        if self.units == 1:
            guesses = tf.cast(values[..., 0] > (0.5 if self.gives_probabilities else 0), tf.int64)
        else:
            guesses = tf.argmax(values, -1)
        return tf.cast(guesses == y, tf.float32)

    def predictions(self, values: tf.Tensor) -> tf.Tensor:
        """Regressed values, or probabilities: of class 1 if there are two, else of all."""
        values = tf.cast(values, tf.float32)
        if self.head.task == "regression":
            return tf.reshape(values, [-1]) if self.head.size == 1 else values
        if not self.gives_probabilities:
            values = tf.sigmoid(values) if self.units == 1 else tf.nn.softmax(values)
        return values[..., min(self.units - 1, 1)] if self.head.task == "binary" else values


def _stock_name(loss: Any) -> str | None:
    """The name of a loss that comes with Keras."""
    loss = keras.losses.get(loss)
    if not loss.__module__.startswith("keras."):
        return None
    return getattr(loss, "__name__", type(loss).__name__).lower()
