"""Models in keras.ops alone, and one that calls TensorFlow."""

import keras
import numpy as np
from keras import layers, ops


def images(input_shape, num_classes):
    """Convolutions and pooling in all their forms, and live and frozen BatchNorm."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Conv2D(3, 4, strides=2, padding="same", activation="tanh"),
            layers.MaxPooling2D(3, 2, "same"),
            layers.BatchNormalization(),
            layers.Conv2D(4, (2, 3), kernel_regularizer="l2"),
            layers.GroupNormalization(2),
            layers.MaxPooling2D(),
            layers.DepthwiseConv2D(2),
            layers.BatchNormalization(trainable=False),
            layers.Flatten(),
            layers.Dense(num_classes, "softmax"),
        ]
    )


def tokens_and_numbers():
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, (90, 5)) * (np.arange(5) < rng.integers(1, 6, (90, 1)))
    x = {"tokens": tokens, "numbers": rng.normal(size=(90, 2)).astype(np.float32)}
    return (x, tokens[:, 0] % 3), (x, tokens[:, 0] % 3)


def masked(input_shape, num_classes):
    """Two inputs, and a mask that reaches a recurrent layer."""
    tokens = keras.Input(input_shape["tokens"], dtype="int32")
    numbers = keras.Input(input_shape["numbers"])
    read = layers.LSTM(4)(layers.Embedding(9, 3, mask_zero=True)(tokens))
    joined = layers.Concatenate()([read, layers.Dense(2, trainable=False)(numbers)])
    return keras.Model({"tokens": tokens, "numbers": numbers}, layers.Dense(num_classes)(joined))


class Contrast(keras.Model):
    """A loss that is no mean over rows."""

    def __init__(self, num_classes):
        super().__init__()
        self.pool, self.head = layers.AveragePooling2D(7), layers.Dense(num_classes)

    def call(self, x):
        values = self.head(ops.reshape(self.pool(x), (-1, 16)))
        self.add_loss(0.1 * ops.sum(ops.var(values, axis=0)))
        return values


def contrast(input_shape, num_classes):
    return Contrast(num_classes)


def calls_tensorflow(input_shape, num_classes, shape_is_known=False):
    def relu(x):
        import tensorflow as tf

        return tf.nn.relu(x)

    middle = layers.Lambda(relu, output_shape=(4,) if shape_is_known else None)
    first = [keras.Input(input_shape), layers.Flatten(), layers.Dense(4)]
    return keras.Sequential([*first, middle, layers.Dense(num_classes)])
