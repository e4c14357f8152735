"""Models of tokens. For those that predict the next, the vocabulary is the data's classes."""

from typing import TYPE_CHECKING

from mpifed.core.protocols import HASHED_IDS
from mpifed.core.values import Count
from mpifed.engine.keras.zoo.dense import Shape, stack

if TYPE_CHECKING:
    from keras import Model


def bag_of_words(input_shape: Shape, num_classes: int) -> "Model":
    """A linear model of a text's hashed words, with their counts over the root of their sum."""
    import keras
    from keras import layers, ops

    ids = keras.Input(input_shape, dtype="int32")
    is_word = ops.expand_dims(ops.cast(ops.not_equal(ids, 0), "float32"), -1)
    by_word = layers.Embedding(HASHED_IDS, num_classes, embeddings_initializer="zeros")(ids)
    summed = ops.sum(by_word * is_word, 1) / ops.sqrt(ops.maximum(ops.sum(is_word, 1), 1))
    bias = layers.Embedding(1, num_classes, embeddings_initializer="zeros")(ids[:, 0] * 0)
    return keras.Model(ids, summed + bias)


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
