"""Models and their compiled training. Importing this package loads no framework."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpifed.core.trainer import Trainer
    from mpifed.engine.config import TrainerConfig


def create(config: "TrainerConfig") -> "Trainer":
    from mpifed.engine.dense.trainer import with_dense_shortcut
    from mpifed.engine.tensorflow.trainer import TensorFlowTrainer

    return with_dense_shortcut(TensorFlowTrainer(config))
