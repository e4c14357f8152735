"""Models of dense layers, for any one input."""

from typing import TYPE_CHECKING, Any

from mpifed.core.errors import InputError
from mpifed.core.values import Count

if TYPE_CHECKING:
    from keras import Model

Shape = tuple[int, ...]

_MOST_LAYERS = 1000


def softmax(input_shape: Shape, num_classes: int) -> "Model":
    """One dense layer: multinomial logistic regression."""
    return mlp(input_shape, num_classes, hidden=())


def linear(input_shape: Shape, num_classes: int) -> "Model":
    """One dense layer that starts from zero: linear regression."""
    from keras import layers

    return stack(
        input_shape, layers.Flatten(), layers.Dense(num_classes, kernel_initializer="zeros")
    )


def mlp(input_shape: Shape, num_classes: int, *, hidden: tuple[Count, ...] = (200, 200)) -> "Model":
    """Dense ReLU layers; by default the 2NN of McMahan et al. 2017, arXiv:1602.05629."""
    from keras import layers

    if len(hidden) > _MOST_LAYERS:
        raise InputError(f"mlp takes {_MOST_LAYERS:,} hidden layers at most, not {len(hidden):,}.")
    dense = [layers.Dense(units, activation="relu") for units in hidden]
    return stack(input_shape, layers.Flatten(), *dense, layers.Dense(num_classes))


def census_mlp(input_shape: Shape, num_classes: int) -> "Model":
    """256 ReLU units with dropout: the census model of Bhagoji et al. 2019, arXiv:1811.12470."""
    from keras import layers

    # The study's code declares a second hidden layer, but only one reaches the output.
    hidden = [layers.Dense(256, activation="relu"), layers.Dropout(0.5)]
    return stack(input_shape, layers.Flatten(), *hidden, layers.Dense(num_classes))


def stack(input_shape: Shape, *layers: Any, dtype: str = "float32") -> "Model":
    import keras

    return keras.Sequential([keras.Input(input_shape, dtype=dtype), *layers])
