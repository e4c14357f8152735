"""Finding out, on made-up inputs, what scaling of the data a user's model suits."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.src.backend.common import global_state

from mpifed.core.protocols import Problem
from mpifed.core.settings import TargetScaling
from mpifed.core.specs import Spec
from mpifed.core.trees import Tree, leaves, map_tree
from mpifed.engine.keras import models

_BYTE_SCALE = 16  # halfway from 1 to 255, by ratio
_HUGE_WEIGHT, _UNBOUNDED = 1e12, 1e9
_DRAWS = 24
_FAR_OFF = 3  # deviations
_SCALING_LAYERS = (keras.layers.Rescaling, keras.layers.Normalization)


@contextmanager
def trial_model(spec: Spec, problem: Problem, seed: int) -> Iterator[keras.Model]:
    """A model to probe. The layers of the one that trains get the names that they would alone."""
    numbers = copy.copy(global_state.get_global_attribute("object_name_uids"))
    try:
        with models.seeded(seed):
            yield models.build_model(spec, problem)
    finally:
        global_state.set_global_attribute("object_name_uids", numbers)


def takes_integers(model: keras.Model, x: Tree) -> bool:
    """Whether its one input is declared as whole numbers, or is looked up in an embedding."""
    declared = getattr(model, "inputs", None) or []
    if len(leaves(x)) > 1:
        return False
    layer, _ = next(iter(_inputs_of_weights(model, x)), (None, None))
    return isinstance(layer, keras.layers.Embedding) or any("int" in i.dtype for i in declared)


def scales_pixels(model: keras.Model, x: Tree) -> bool:
    """Whether pixels from 0 to 1 would reach its first weights shrunk again, or far off centre.

    That finds Rescaling and Normalization at any depth, and arithmetic such as `preprocess_input`.
    """

    def with_images_at(level: int) -> Tree:
        is_alone = len(leaves(x)) == 1
        return map_tree(lambda a: np.full_like(a, level * (is_alone or a.ndim == 4)), x)

    black, white = (_inputs_of_weights(model, with_images_at(level)) for level in (0, 1))
    for (_, dark), (_, light) in zip(black, white, strict=False):
        if dark.shape == light.shape and (gain := np.abs(light - dark).max(initial=0)) > 0:
            return bool(gain < 1 / _BYTE_SCALE or np.abs(dark).min() > _BYTE_SCALE * gain)
    return False


def centres_inputs(model: keras.Model, x: Tree) -> bool:
    """Whether it begins by subtracting a mean that no standardised feature has."""
    layer, _ = next(iter(_calls(model, x)), (None, None))
    if not isinstance(layer, keras.layers.Normalization):
        return False
    return bool(np.abs(np.asarray(layer.mean)).max() > _FAR_OFF)


def target_scaling(model: keras.Model, x: Tree) -> TargetScaling:
    """The most scaling of one regressed number that the model's output and its loss allow."""
    outputs = _forward(model, x)
    if len(tree.flatten(outputs)) > 1 or math.prod(tree.flatten(outputs)[0].shape[1:]) > 1:
        return "standardize"
    if _scales_its_output(model, x) or not _ignores_a_shift(getattr(model, "loss", None)):
        return "none"
    low, high = _output_range(model, x)
    if high < _UNBOUNDED:
        return "none"
    return "standardize" if low < -_UNBOUNDED else "divide"


def _forward(model: keras.Model, x: Tree, call: Callable[..., Any] | None = None) -> Any:
    declared: Any = getattr(model, "input_shape", None)
    if isinstance(x, np.ndarray) and isinstance(declared, tuple) and None not in declared[1:]:
        x = x.reshape(len(x), *declared[1:])
    x = map_tree(ops.convert_to_tensor, x)
    x = list(x) if isinstance(x, tuple) and isinstance(declared, list) else x
    return (call or model)(x, training=False)


def _has_weights(layer: keras.Layer) -> bool:
    """A container counts only for its own weights, and the statistics of Normalization do not."""
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        return True  # their cells are called inside a compiled loop
    own = layer._trainable_variables or layer._non_trainable_variables
    return bool(own) and not isinstance(layer, keras.layers.Normalization)


def _calls(model: keras.Model, x: Tree) -> list[tuple[keras.Layer, np.ndarray]]:
    """The layers that hold weights or scale, each with its first input, in the order of calling."""
    calls: list[tuple[keras.Layer, np.ndarray]] = []
    inside: list[keras.Layer] = []

    def recording(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if args and not inside:
                calls.append((layer, np.asarray(tree.flatten(args)[0], np.float32)))
            inside.append(layer)
            try:
                return call(*args, **kwargs)
            finally:
                inside.pop()

        return recorded

    _forward(model, x)  # builds it
    watched = [
        layer
        for layer in models.all_layers(model)
        if layer is not model and (_has_weights(layer) or isinstance(layer, _SCALING_LAYERS))
    ]
    for layer in watched:
        vars(layer)["call"] = recording(layer, layer.call)
    try:
        _forward(model, x)
    finally:
        for layer in watched:
            del vars(layer)["call"]
    return calls


def _inputs_of_weights(model: keras.Model, x: Tree) -> list[tuple[keras.Layer, np.ndarray]]:
    return [call for call in _calls(model, x) if _has_weights(call[0])]


def _scales_its_output(model: keras.Model, x: Tree) -> bool:
    return any(isinstance(layer, _SCALING_LAYERS) for layer, _ in _calls(model, x)[-1:])


def _output_range(model: keras.Model, x: Tree) -> tuple[float, float]:
    """What comes out when the weights that lead to a single unit are huge."""
    rng, weights = np.random.default_rng(0), model.trainable_variables
    is_last = [tuple(weight.shape)[-1:] == (1,) for weight in weights]
    if not any(is_last):
        return -math.inf, math.inf
    others = [variable.value for variable in model.non_trainable_variables]

    def call(inputs: Tree, training: bool) -> Any:
        drawn = [
            _HUGE_WEIGHT * rng.normal(size=weight.shape) if last else weight.value
            for weight, last in zip(weights, is_last, strict=True)
        ]
        return model.stateless_call(drawn, others, inputs, training=training)[0]

    x = map_tree(lambda a: rng.normal(size=a.shape).astype(a.dtype), x)
    values = np.array([tree.flatten(_forward(model, x, call))[0] for _ in range(_DRAWS)], float)
    values = values[~np.isnan(values)]
    return (values.min(), values.max()) if values.size else (-math.inf, math.inf)


def _ignores_a_shift(loss: Any) -> bool:
    """Whether it goes by the error alone, unlike a Poisson, logarithmic or relative loss."""
    if not (given := [own for own in tree.flatten(loss) if own is not None]):
        return True
    function, y = keras.losses.get(given[0]), np.array([[0.25], [0.75], [0.5]], np.float32)
    values = [
        np.asarray(function(*map(ops.convert_to_tensor, (y + shift, y[::-1] + shift))))
        for shift in (0, -1024, 1024)
    ]
    return all(np.allclose(value, values[0], rtol=1e-2) for value in values)
