"""Looking behind a model's last softmax or sigmoid, and its gradient by the input."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_RESHAPING = ("Identity", "Cast", "Reshape", "Squeeze")


def ends_in_sigmoid(output: Callable[[], tf.Tensor]) -> bool:
    traced = tf.function(output, autograph=False).get_concrete_function()
    return _maker(traced.graph.outputs[0], (*_RESHAPING, "StridedSlice")).type == "Sigmoid"


def logits_behind(output: Callable[[Any], tf.Tensor], x: Any) -> Callable[[Any], tf.Tensor] | None:
    """The function that gives what goes into the output's softmax or sigmoid, if it has one."""
    traced = tf.function(lambda: output(x), autograph=False).get_concrete_function()
    if _maker(traced.graph.outputs[0], _RESHAPING).type not in ("Softmax", "Sigmoid"):
        return None

    def logits(x: tf.Tensor) -> tf.Tensor:
        values = output(x)
        return tf.reshape(_maker(values, _RESHAPING).inputs[0], tf.shape(values))

    return logits


def with_gradient(
    logits: Callable[[Any], tf.Tensor], sample: np.ndarray
) -> Callable[..., Any] | None:
    """From inputs and a label to each row's logit and its gradient; None if there is none."""

    def chosen(x: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        values = tf.gather(logits(x), label, axis=1)
        (gradient,) = tf.gradients(values, x)
        return values, None if gradient is None else tf.convert_to_tensor(gradient)

    forms = tf.TensorSpec((None, *sample.shape[1:]), tf.float32), tf.TensorSpec((), tf.int32)
    traced = tf.function(chosen, autograph=False).get_concrete_function(*forms)
    return None if traced.structured_outputs[1] is None else traced


def _maker(values: tf.Tensor, passed_over: tuple[str, ...]) -> tf.Operation:
    op = values.op
    while op.type in passed_over:
        op = op.inputs[0].op
    return op
