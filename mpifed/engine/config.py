"""All that a trainer is made from."""

from dataclasses import dataclass
from pathlib import Path

from mpifed.core.protocols import GradientRule, Problem
from mpifed.core.specs import Spec


@dataclass(frozen=True)
class TrainerConfig:
    model: Spec
    optimizer: Spec
    problem: Problem
    batch_size: int  # the largest that will come
    seed: int
    lr: float
    rule: GradientRule | None = None
    on_gpu: bool = False
    replicas: int = 1
    weights_file: Path | None = None
    op_threads: int = 1
    shortcuts: bool = True
    is_mixed: bool = False
