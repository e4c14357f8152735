"""Models that predict the next token. Their vocabulary is the data's classes."""

from typing import TYPE_CHECKING

from mpifed.core.values import Count
from mpifed.engine.keras.zoo.dense import Shape, stack

if TYPE_CHECKING:
    from keras import Model


def char_lstm(input_shape: Shape, num_classes: int, *, units: Count = 256) -> "Model":
    """An embedding of 8 and two LSTMs: the Shakespeare model of McMahan et al. 2017."""
    from keras import layers

    return stack(
        input_shape,
        layers.Embedding(num_classes, 8),
        layers.LSTM(units, return_sequences=True),
        layers.LSTM(units, return_sequences=True),
        layers.Dense(num_classes),
        dtype="int32",
    )


def word_lstm(input_shape: Shape, num_classes: int, *, units: Count = 670) -> "Model":
    """An embedding of 96, an LSTM and a projection: Reddi et al. 2021, arXiv:2003.00295."""
    from keras import layers

    return stack(
        input_shape,
        layers.Embedding(num_classes, 96),
        layers.LSTM(units, return_sequences=True),
        layers.Dense(96),
        layers.Dense(num_classes),
        dtype="int32",
    )
