"""Starting JAX, set up for repeatable results and for sharing a GPU."""

import os
from pathlib import Path
from typing import Any

from mpifed.engine.config import Device

_LEAST_SECONDS_TO_CACHE = 0.1  # of compiling


def set_environment() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA's own logs
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def start(device: Device) -> bool:
    """Tells whether it sees a GPU."""
    import jax
    from keras.src.utils.module_utils import tensorflow

    # Keras would import it later just to see if it is there. It looks once, and now it is hidden.
    _ = tensorflow.available
    # XLA sizes its pool of threads as JAX starts, and splits sums by that size.
    os.environ["PJRT_NPROC"] = str(device.op_threads)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each of our threads computes itself
    try:
        return jax.default_backend() == "gpu"
    finally:
        del os.environ["PJRT_NPROC"]


def keep_programs_in(folder: Path) -> None:
    """Cache compiled programs on disk, unless the user has a folder for that already."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS_TO_CACHE)


def own_device(device: Device) -> Any:
    import jax

    if device.gpu is None:
        return jax.local_devices(backend="cpu")[0]
    gpus = jax.local_devices(backend="gpu")  # several, if it started before the pinning
    return gpus[device.gpu_index if len(gpus) > 1 else 0]


def compute_capability(device: Device) -> float | None:
    own = str(getattr(own_device(device), "compute_capability", ""))
    return float(own) if own[:1].isdigit() else None


def try_device(device: Device) -> str:
    """Multiply two matrices where a worker would, and say where that was."""
    import jax

    ones = jax.numpy.ones((8, 8), device=(own := own_device(device)))
    if not ((ones @ ones) == 8).all():
        raise ArithmeticError("a product of two matrices came out wrong")
    return f"JAX {jax.__version__} computes on {own.device_kind}"
