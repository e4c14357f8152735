"""Telling whether rows that only fill up a batch can be kept out of a model's results."""

import keras
from keras import layers

from mpifed.engine.keras import models
from mpifed.engine.keras.objective import Objective

# Keras' own layers treat each row alone, but for these. BatchNorm does once it is given a mask.
_MIXING_ROWS = (layers.Lambda, layers.ActivityRegularization, layers.MixUp, layers.CutMix)
_ELEMENTWISE = {"Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Cast", "NotEqual"}


def can_pad(objective: Objective) -> bool:
    """Whether a row's loss is known not to depend on the rest of its batch, BatchNorm aside."""
    inside = models.all_layers(objective.model)
    return objective.is_mean_over_examples and all(map(_treats_rows_alone, inside))


def _treats_rows_alone(layer: keras.Layer) -> bool:
    functions = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    parts = [type(layer), *filter(None, functions)]
    operations = [op for op in getattr(layer, "operations", ()) if not isinstance(op, keras.Layer)]
    return (
        all(getattr(part, "__module__", "").startswith("keras.") for part in parts)
        and not isinstance(layer, (*_MIXING_ROWS, layers.JaxLayer))
        and all(type(op).__name__ in _ELEMENTWISE for op in operations)
        and layer.activity_regularizer is None
        and 0 not in keras.tree.flatten(getattr(layer, "axis", None))
    )
