"""The Trainer that takes the dense shortcut, and leaves the rest to a back end's."""

from collections.abc import Sequence

import numpy as np

from mpifed.core.layout import Weights
from mpifed.core.protocols import Rows
from mpifed.core.trainer import ClientBatch, Tested, Trained, Trainer, Wanted
from mpifed.engine.dense.network import Network
from mpifed.engine.dense.recognition import network_of
from mpifed.engine.dense.training import blas_repeats, clients_at_once, train
from mpifed.engine.keras.optimizers import is_plain_sgd
from mpifed.engine.keras.trainer import KerasTrainer


def with_dense_shortcut(trainer: KerasTrainer) -> Trainer:
    config = trainer.config
    on_one_core = not config.on_gpu and config.device.op_threads == 1 and trainer.lanes == 1
    if not (config.shortcuts and on_one_core and blas_repeats()):
        return trainer
    network = network_of(trainer.objective.model, trainer.layout, config.problem)
    return DenseTrainer(network, trainer) if network else trainer


class DenseTrainer:
    """It tests in NumPy, and trains there too under plain SGD."""

    lanes = clients_at_once = 1

    def __init__(self, network: Network, backend: KerasTrainer) -> None:
        self._network, self._backend = network, backend
        self.step, self.weights = backend.step, backend.weights
        self.save, self.close = backend.save, backend.close
        self.compiled_metrics = backend.compiled_metrics
        model, config = backend.objective.model, backend.config
        is_plain = is_plain_sgd(backend.make_optimizer(model), model.trainable_weights)
        self._trains = is_plain and not config.rule
        if self._trains:
            self.clients_at_once = clients_at_once(backend.layout.size, config.batch_size)

    def describe(self) -> str:
        return self._backend.describe() + " with the dense shortcut in NumPy" * self._trains

    def load(self, weights: Weights) -> None:
        self._backend.load(weights, traces=not self._trains)

    def train(self, clients: ClientBatch, wanted: Wanted) -> Trained:
        if self._trains:
            return train(self._network, clients, wanted)
        return self._backend.train(clients, wanted)

    def evaluate(
        self, weights: Sequence[np.ndarray], pieces: Sequence[Rows], predicts: bool
    ) -> list[Tested]:
        if self.compiled_metrics:
            return self._backend.evaluate(weights, pieces, predicts)
        results = map(self._network.evaluate, weights, (piece.read() for piece in pieces))
        return [Tested(scores, own if predicts else None) for scores, own in results]
