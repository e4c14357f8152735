"""Keras' optimisers by name. Keras itself checks their parameters, once it is loaded."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from mpifed.core.catalog import Catalog
from mpifed.core.errors import InputError, suggest
from mpifed.core.specs import Spec
from mpifed.core.user_code import blame

_KERAS_CLASSES = (
    "SGD Adam AdamW Adadelta Adafactor Adagrad Adamax Ftrl Lamb Lion Muon Nadam RMSprop".split()
)
_NOT_EXTRAS = ("name", "learning_rate", "ema_momentum")


def _factory(class_name: str) -> Callable[..., Any]:
    def make(**params: Any) -> Any:
        import keras

        optimizer_class = getattr(keras.optimizers, class_name)
        known = inspect.signature(optimizer_class).parameters
        for key in params.keys() - known:
            raise InputError(f"{class_name} has no parameter {key!r}. {suggest(key, known)}")
        return optimizer_class(**params)

    make.__doc__ = f"keras.optimizers.{class_name}, with any of its parameters."
    return make


OPTIMIZERS: Catalog[Any] = Catalog("optimiser", {n.lower(): _factory(n) for n in _KERAS_CLASSES})


def check_optimizer(spec: Spec) -> None:
    OPTIMIZERS.check(spec)
    if not spec.file and spec.params.keys() & {"lr", "learning_rate"}:
        raise InputError("give the learning rate with --lr, not as a parameter.")


def make_optimizer(spec: Spec, lr: float, scales_loss: bool = False) -> Any:
    """A new Keras optimiser whose rate the engine can set."""
    from keras import optimizers

    with blame(f"the optimiser {spec}"):
        made = OPTIMIZERS.make(spec)
        given = made if isinstance(made, optimizers.Optimizer) else made()
        if not isinstance(given, optimizers.Optimizer):
            raise InputError(f"{spec} gave a {type(given).__name__}, not a Keras optimiser.")
        config = given.get_config()
        if config.get("use_ema"):
            raise InputError("use_ema has no effect here: a client sends its last weights.")
        if isinstance(config.get("learning_rate"), dict):
            raise InputError(f"{spec} has a schedule of its own; use --lr and --lr-schedule.")
        if not spec.is_built_in and not math.isclose(
            own := float(given.learning_rate), lr, rel_tol=1e-5
        ):
            warnings.warn(
                f"--lr {lr:g} replaces the optimiser's own rate of {own:g}.", stacklevel=1
            )
        optimizer = type(given).from_config(config)
        for name, value in vars(given).items():  # a config leaves these out
            if name.startswith("_exclude_from_weight_decay") and not name.endswith("cache"):
                setattr(optimizer, name, value)
    if scales_loss and not isinstance(optimizer, optimizers.LossScaleOptimizer):
        return optimizers.LossScaleOptimizer(optimizer)  # as compile() does for float16
    return optimizer


def is_plain_sgd(optimizer: Any, trainable: Sequence[Any]) -> bool:
    """Whether a step is w − lr·g and nothing else, so that the optimiser has no state."""
    import keras

    if type(optimizer) is not keras.optimizers.SGD:
        return False
    extras = any(value for key, value in optimizer.get_config().items() if key not in _NOT_EXTRAS)
    return not extras and all(v.constraint is None and v.dtype == "float32" for v in trainable)
