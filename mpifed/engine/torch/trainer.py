"""Picking the Trainer for a model on PyTorch. Keras and transformers load only where needed."""

from typing import TYPE_CHECKING

from mpifed.engine.config import TrainerConfig

if TYPE_CHECKING:
    from mpifed.engine.dense.trainer import Backend


def create(config: TrainerConfig) -> "Backend":
    if not config.is_module:
        from mpifed.engine.torch.keras_trainer import KerasModelTrainer

        return KerasModelTrainer(config)
    if config.model.is_pretrained:
        from mpifed.engine.torch.pretrained import PretrainedTrainer

        return PretrainedTrainer(config)
    from mpifed.engine.torch.module_trainer import ModuleTrainer

    return ModuleTrainer(config)
