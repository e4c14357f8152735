"""The Trainer for Keras models: a replica for each thread, fed with tapes."""

import math
import queue
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mpifed.core.errors import ClientError, InputError
from mpifed.core.layout import Weights
from mpifed.core.protocols import (
    Batch,
    GradientCorrection,
    LocalResult,
    LocalWork,
    Scores,
    Stepped,
)
from mpifed.core.user_code import blame
from mpifed.engine.config import TrainerConfig
from mpifed.engine.dense.recognition import network_of
from mpifed.engine.dense.training import DenseTraining, blas_repeats, blocks_at_once
from mpifed.engine.keras import models
from mpifed.engine.keras.objective import Objective
from mpifed.engine.keras.optimizers import make_optimizer
from mpifed.engine.tensorflow.descent import is_plain_sgd
from mpifed.engine.tensorflow.device_data import Reader, fits_device
from mpifed.engine.tensorflow.replica import Replica
from mpifed.engine.tensorflow.startup import mixed_policy
from mpifed.engine.tensorflow.step_buffer import BufferFormat, Stretch

# Under these layers an example's loss does not depend on the rest of its batch, so a batch can
# be padded to the fixed shape that XLA needs. Convolutions are left out: XLA is slow at them.
_XLA_LAYERS = {
    getattr(keras.layers, name)
    for name in (
        "InputLayer Dense Flatten Reshape Rescaling Activation ReLU LeakyReLU ELU Softmax Dropout "
        "LayerNormalization Normalization Add Concatenate"
    ).split()
}
_MAX_PADDED_BATCH = 256  # beyond it, padding a short batch costs more than XLA saves


class TensorFlowTrainer:
    def __init__(self, config: TrainerConfig) -> None:
        self._config, self.blocks_at_once = config, 1
        self._devices = tf.config.list_logical_devices("GPU" if config.on_gpu else "CPU")
        self._policy = mixed_policy(config.on_gpu) if config.is_mixed else None
        self._first = self._build(0)
        model = self._first.model
        self._layout = models.layout_of(model)
        if not self._layout.count("trainable"):
            raise InputError(f"the model {config.model} has no trainable weights.")
        if config.is_mixed and not models.computes_in_half(model):
            raise InputError(
                f"--precision mixed cannot change the layers of {config.model}, which are made "
                "already. Give a function that makes them, or set their dtype policy yourself."
            )
        # The user may hold on to the model, or to layers of it.
        self._as_built = None if config.model.is_built_in else model.get_weights()
        if config.weights_file:
            models.load_weights_file(model, config.weights_file)
        # On a GPU, XLA's loops would ask the host after every step whether to go on.
        padded = config.shortcuts and not config.on_gpu and config.batch_size <= _MAX_PADDED_BATCH
        padded = padded and _suits_xla(self._first)
        self._format = BufferFormat.fitting(config.problem.sample, config.batch_size, padded)
        self._network = None
        if config.shortcuts and not config.on_gpu and config.op_threads == 1 and blas_repeats():
            self._network = network_of(model, self._layout, config.problem)
        is_resident = config.on_gpu and fits_device(config.problem, config.rows)
        self._reader = Reader(config.rows * is_resident, self._devices[0].name)
        self._replicating, self._has_replicas = threading.Lock(), False
        self._idle: queue.LifoQueue[Replica] = queue.LifoQueue()
        self._zeros = tf.zeros(self._layout.size)
        self._on_device: tuple[np.ndarray | None, tf.Tensor] = (None, self._zeros)
        self._copying = threading.Lock()

    def weights(self) -> Weights:
        return Weights.from_arrays(self._layout, self._first.model.get_weights())

    def load(self, weights: Weights) -> None:
        config, model = self._config, self._first.model
        self._loaded = weights
        optimizer = self._optimizer(model)
        self._is_dense_sgd = is_plain_sgd(optimizer, model.trainable_weights) and not config.rule
        if self._network and self._is_dense_sgd:
            self.blocks_at_once = blocks_at_once(self._layout.size, config.batch_size)
        else:
            self._replicate()

    def close(self) -> None:
        if self._as_built:
            models.set_weights(self._first.model, self._as_built)

    def train(
        self,
        start: np.ndarray,
        blocks: Sequence[Sequence[LocalWork]],
        lr: float,
        limits: np.ndarray,
        pull: GradientCorrection,
        on_trained: Callable[[int, np.ndarray], None] | None = None,
    ) -> list[tuple[np.ndarray, list[LocalResult]]]:
        if self._network and self._is_dense_sgd:
            return DenseTraining(self._network, start, lr, limits, pull, on_trained).run(blocks)
        return [self._train(start, block, lr, limits, pull, on_trained) for block in blocks]

    def _train(
        self,
        start: np.ndarray,
        block: Sequence[LocalWork],
        lr: float,
        limits: np.ndarray,
        pull: GradientCorrection,
        on_trained: Callable[[int, np.ndarray], None] | None,
    ) -> tuple[np.ndarray, list[LocalResult]]:
        origin, total = self._tensor(start), self._zeros
        constants = tf.constant(limits, tf.float32), tf.constant(lr, tf.float32), _terms(pull)
        results: list[LocalResult] = []
        # One at a time, the same compiled loop makes the same additions in the same order.
        is_single = on_trained or any(work.moments is not None for work in block)
        for clients in [[work] for work in block] if is_single else [block]:
            with self._replica() as replica:
                if moments := clients[0].moments:
                    replica.resume(origin, np.int32(clients[0].seed), moments)
                scores = np.zeros(3)
                for stretches in self._format.cut(clients):
                    total, rows = self._play(replica, stretches, origin, total, *constants)
                    for stretch, row in zip(stretches, rows, strict=False):
                        scores += row[:3]
                        if stretch.is_last:
                            results.append(_result(Scores(*scores), *row[3:]))
                            scores[:] = 0
                if moments is not None:
                    moments[:] = replica.moments()
                trained = replica.flat_weights() if on_trained else start
            if on_trained:
                on_trained(clients[0].client, trained)
        return np.asarray(total), results

    def step(
        self,
        flat: np.ndarray,
        batch: Batch,
        lr: float,
        moments: Any,
        seed: int | None,
        pull: GradientCorrection,
        ascend: bool,
    ) -> Stepped:
        terms = _terms(pull)
        numbers = np.float32(lr), np.float32(-1 if ascend else 1), np.int32(seed or 0)
        with self._replica() as replica:
            stepper = replica.stepper(seed is not None, terms)
            moments = moments or replica.fresh_moments()
            after, moments, scores = stepper(flat, moments, *batch, *numbers, terms)
        return Stepped(np.asarray(after), moments, Scores(*scores.numpy().tolist()).loss)

    def evaluate(self, flat: np.ndarray, batch: Batch) -> tuple[Scores, np.ndarray]:
        if self._network:
            return self._network.evaluate(flat, batch)
        with self._replica() as replica:
            scores, predictions = replica.test(self._tensor(flat), *batch)
            return Scores(*scores.numpy().tolist()), np.asarray(predictions)

    def save(self, flat: np.ndarray, path: str) -> None:
        model = self._first.model
        models.set_weights(model, replace(self._loaded, flat=flat).arrays())
        model.save(path)

    def _replicate(self) -> None:
        """Trace the model, once for each thread."""
        config = self._config
        first_weights = {id(weight) for weight in self._first.model.weights}
        self._has_replicas = True
        for index in range(config.replicas):
            objective = self._build(index) if index else self._first
            model = objective.model
            if index and any(id(weight) in first_weights for weight in model.weights):
                warnings.warn(
                    "the model's layers exist only once, so a rank trains one client at a time. "
                    "To use its threads, give a function that makes all of them anew.",
                    stacklevel=1,
                )
                return
            with tf.device(model.weights[0].value.device):
                models.set_weights(model, self._loaded.arrays())
                optimizer = self._optimizer(model)
                with blame(f"compiling the model {config.model}"):
                    self._idle.put(
                        Replica(objective, optimizer, config, self._layout, self._format)
                    )

    def _optimizer(self, model: keras.Model) -> Any:
        is_half = model.dtype_policy.name == "mixed_float16"
        return make_optimizer(self._config.optimizer, self._config.lr, scales_loss=is_half)

    def _build(self, index: int) -> Objective:
        config, problem = self._config, self._config.problem
        with (
            tf.device(self._devices[index % len(self._devices)]),
            models.seeded(config.seed),
            models.computing_in(self._policy),
        ):
            model = models.build_model(config.model, problem)
            try:
                with blame("running it"):
                    return Objective(model, problem)
            except InputError as error:
                raise InputError(f"{config.model} does not fit {problem.name}: {error}") from error

    def _play(
        self, replica: Replica, stretches: list[Stretch], *inputs: Any
    ) -> tuple[tf.Tensor, np.ndarray]:
        try:
            tape = self._format.pack(stretches, self._reader.read(stretches))
            total, rows = replica.loop(inputs[-1])(*inputs, tape)
            return total, rows.numpy()
        except ClientError:
            raise
        except Exception as error:
            if len(stretches) > 1:  # find the client that is to blame
                for stretch in stretches:
                    self._play(replica, [stretch], *inputs)
            raise ClientError(stretches[0].work.client) from error

    def _tensor(self, flat: np.ndarray) -> tf.Tensor:
        """The weights on the device; the same array is copied there only once."""
        with self._copying:
            if self._on_device[0] is not flat:
                self._on_device = (flat, tf.identity(flat))
            return self._on_device[1]

    @contextmanager
    def _replica(self) -> Iterator[Replica]:
        with self._replicating:
            if not self._has_replicas:  # the dense shortcut takes no single steps
                self._replicate()
        replica = self._idle.get()
        try:
            with tf.device(replica.device):
                yield replica
        finally:
            self._idle.put(replica)


def _terms(pull: GradientCorrection) -> dict[str, tf.Tensor]:
    given = {"anchor": pull.anchor, "mu": pull.mu} if pull.mu else {}
    given |= {} if pull.offset is None else {"offset": pull.offset}
    return {name: tf.constant(value, tf.float32) for name, value in given.items()}


def _result(scores: Scores, squared_norm: float, mean_square: float, sound: float) -> LocalResult:
    return LocalResult(
        scores.loss, scores.accuracy, math.sqrt(squared_norm), math.sqrt(mean_square), not sound
    )


def _suits_xla(objective: Objective) -> bool:
    def suits(layer: keras.Layer) -> bool:
        is_container = isinstance(layer, keras.Model) and layer.__module__.startswith("keras.")
        activation = getattr(layer, "activation", keras.activations.linear)
        return (
            (is_container or type(layer) in _XLA_LAYERS)
            and all(isinstance(op, keras.Layer) for op in getattr(layer, "operations", ()))
            and getattr(activation, "__module__", "").startswith("keras.")
            and layer.activity_regularizer is None
        )

    return objective.is_mean_over_examples and all(map(suits, models.all_layers(objective.model)))
