"""Local training of a small network, in NumPy and float64, with no code of mpifed's."""

import numpy as np

SHAPES = [(6, 4), (4,), (4, 3), (3,)]
MOMENTUM = 0.8  # of BatchNorm's moving averages
EPSILON = 1e-3


def builder(middle):
    """Dense, then "nothing", "batchnorm" or "centring" (a user's layer), then tanh and Dense."""

    def build(input_shape, num_classes):
        import keras
        from keras import layers

        class Centring(keras.Layer):
            def call(self, x):
                return x - keras.ops.mean(x, axis=0)

        norm = layers.BatchNormalization(momentum=MOMENTUM, center=False, scale=False)
        between = {"nothing": [], "batchnorm": [norm], "centring": [Centring()]}[middle]
        first = [keras.Input(input_shape), layers.Flatten(), layers.Dense(4)]
        return keras.Sequential([*first, *between, layers.Activation("tanh"), layers.Dense(3)])

    return build


def module_builder(middle):
    """The same as a PyTorch module, whose kernels and statistics lie as Keras' do."""
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tensors = torch.nn.ParameterList(0.5 * torch.randn(shape) for shape in SHAPES)
            self.norm = torch.nn.Module()
            if middle == "batchnorm":
                self.norm.register_buffer("moments", torch.tensor([[0.0] * 4, [1.0] * 4]))

        def forward(self, x):
            w1, b1, w2, b2 = self.tensors
            z = x.flatten(1) @ w1 + b1
            if middle == "batchnorm":
                mean, variance = self.norm.moments
                if self.training:
                    moments = mean, variance = torch.stack([z.mean(0), z.var(0, correction=0)])
                    self.norm.moments.mul_(MOMENTUM).add_((1 - MOMENTUM) * moments.detach())
                z = (z - mean) / (variance + EPSILON).sqrt()
            return (z - z.mean(0) if middle == "centring" else z).tanh() @ w2 + b2

    return Network


def forward(middle, flat, x, training):
    """The hidden units, the probabilities, and the batch's mean and variance."""
    w1, b1, w2, b2 = _tensors(flat)
    z = x.reshape(len(x), -1) @ w1 + b1
    moments = mean, variance = z.mean(axis=0), z.var(axis=0)
    if middle == "batchnorm":
        mean, variance = moments if training else flat[-8:].reshape(2, 4)
        z = (z - mean) / np.sqrt(variance + EPSILON)
    elif middle == "centring":
        z = z - mean
    odds = np.exp(np.tanh(z) @ w2 + b2)
    return z, odds / odds.sum(axis=1, keepdims=True), moments


def scores(probabilities, y):
    losses = -np.log(probabilities[np.arange(len(y)), y])
    return np.array([len(y), losses.sum(), (probabilities.argmax(axis=1) == y).sum()])


def train(middle, start, x, y, lr, anchor=0, mu=0, offset=0, momentum=0, velocity=0):
    """The update, the scores and the velocity after one pass in batches of 10."""
    flat, total, size = start.astype(float), np.zeros(3), sum(map(np.prod, SHAPES))
    for first in range(0, len(x), 10):
        bx, by = x[first : first + 10].reshape(-1, 6).astype(float), y[first : first + 10]
        z, probabilities, moments = forward(middle, flat, bx, training=True)
        total += scores(probabilities, by)
        outer = (probabilities - np.eye(3)[by]) / len(by)
        inner = outer @ _tensors(flat)[2].T * (1 - np.tanh(z) ** 2)
        if middle == "batchnorm":
            inner = inner - inner.mean(axis=0) - z * (inner * z).mean(axis=0)
            inner /= np.sqrt(moments[1] + EPSILON)
            flat[size:] = MOMENTUM * flat[size:] + (1 - MOMENTUM) * np.ravel(moments)
        elif middle == "centring":
            inner = inner - inner.mean(axis=0)
        parts = bx.T @ inner, inner.sum(axis=0), np.tanh(z).T @ outer, outer.sum(axis=0)
        gradient = np.concatenate(parts, axis=None) + mu * (flat[:size] - anchor) + offset
        velocity = momentum * velocity - lr * gradient
        flat[:size] += velocity
    return flat - start, total, velocity


def _tensors(flat):
    parts = np.split(flat, np.cumsum([np.prod(shape) for shape in SHAPES]))
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=False)]
