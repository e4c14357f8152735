"""Looking behind a model's last softmax or sigmoid, and its gradient by the input, on JAX."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np


def ends_in_sigmoid(output: Callable[[], jax.Array]) -> bool:
    return _last_squashing(output, ("sigmoid",)) is not None


def logits_behind(output: Callable[[Any], jax.Array], x: Any) -> Callable[[Any], jax.Array] | None:
    """The function that gives what goes into the output's softmax or sigmoid, if it has one."""
    names = ("softmax", "sigmoid")
    if (index := _last_squashing(lambda: output(x), names)) is None:
        return None

    def logits(x: Any) -> jax.Array:
        values, calls = _recording(lambda: output(x), names)
        return calls[index][0].reshape(values.shape)

    return logits


def with_gradient(
    logits: Callable[[Any], jax.Array], sample: np.ndarray
) -> Callable[..., Any] | None:
    """From inputs and a label to each row's logit and its gradient; None if there is none."""

    def chosen(x: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, backward = jax.vjp(lambda x: logits(x)[:, label], x)
        return values, backward(jnp.ones_like(values))[0]

    # An input that is only looked up, as by an Embedding, has no part in the linearised function.
    x = jnp.asarray(sample, jnp.float32)
    linear = jax.make_jaxpr(jax.linearize(logits, x)[1])(x).jaxpr
    is_used = any(own is linear.invars[0] for step in linear.eqns for own in step.invars)
    return jax.jit(chosen) if is_used else None


def _last_squashing(output: Callable[[], jax.Array], names: tuple[str, ...]) -> int | None:
    """The number of the call of one of these functions that makes the output."""
    values, calls = _recording(output, names)
    for index, (_, result) in reversed(list(enumerate(calls))):
        if result.size == values.size and (result.ravel() == values.ravel()).all():
            return index
    return None


def _recording(
    output: Callable[[], jax.Array], names: tuple[str, ...]
) -> tuple[jax.Array, list[tuple[jax.Array, jax.Array]]]:
    """The output, and what went into and came out of each call of these functions of `jax.nn`."""
    calls = []

    def recorded(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def call(x: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
            calls.append((x, result := function(x, *arguments, **options)))
            return result

        return call

    with ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch.object(jax.nn, name, recorded(getattr(jax.nn, name))))
        return output(), calls
