"""Loading TensorFlow, quietly and set up for repeatable results."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from mpifed.core.errors import InputError

_spared: list[str] = []


def spare_optional_imports() -> None:
    """For a process of our own: Keras imports these if it finds them, for wrappers and plots.

    That takes a third of its start and 160 MiB on every worker. They can still be imported later.
    """
    _spared[:] = ["pandas", "sklearn", "scipy", "matplotlib"]


def set_environment() -> None:
    """TensorFlow reads these when it is imported, which any of the user's files may do."""
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # else it depends on the processor's make
    # XLA runs on a device's own pool of op_threads, so each thread of ours gets a CPU device.
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


def load_tensorflow(
    threads: int, op_threads: int, gpu: str | None, deterministic: bool = True
) -> None:
    set_environment()
    with _muted(), _hiding(_spared):
        import keras
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow.")
    if gpu is not None and not gpus:
        raise InputError(
            f"this job was given GPU {gpu}, but TensorFlow cannot use it. Install its CUDA "
            "libraries (mpifed's `cuda` extra), or train on cores with --gpus none."
        )
    with suppress(RuntimeError):  # it is running already
        tf.config.threading.set_intra_op_parallelism_threads(op_threads)
    is_set = tf.config.threading.get_intra_op_parallelism_threads() == op_threads
    if not is_set or "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
        warnings.warn(
            "TensorFlow was loaded before mpifed could set it up, so the last bits may differ "
            "from a run on the command line. docs/api.md shows how to avoid that.",
            stacklevel=1,
        )
    with suppress(RuntimeError):  # likewise; none of these changes the bits
        tf.config.threading.set_inter_op_parallelism_threads(threads)
        cpu = tf.config.list_physical_devices("CPU")[0]
        copies = [tf.config.LogicalDeviceConfiguration()] * threads
        tf.config.set_logical_device_configuration(cpu, copies)
        for device in gpus:
            tf.config.experimental.set_memory_growth(device, True)
    if gpus and deterministic:
        tf.config.experimental.enable_op_determinism()


def load_tensorflow_to_predict() -> None:
    """If mpifed is the first to load it, a later run in this process still gets its usual bits."""
    if "tensorflow" not in sys.modules:
        load_tensorflow(os.cpu_count() or 1, op_threads=1, gpu=None)


def mixed_policy(on_gpu: bool) -> str:
    """bfloat16 needs no loss scaling, whose check would make a GPU wait at every step."""
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU") if on_gpu else []
    details = map(tf.config.experimental.get_device_details, gpus)
    is_old = any(own.get("compute_capability", (8, 0)) < (8, 0) for own in details)
    return "mixed_float16" if is_old else "mixed_bfloat16"


def try_device() -> str:
    """Multiply two matrices where a worker would, and say where that was."""
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    with tf.device("GPU" if gpus else "CPU"):
        tf.debugging.assert_equal(tf.ones((8, 8)) @ tf.ones((8, 8)), 8.0)
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {"device_name": "CPU"}
    return f"version {tf.__version__} computes on {details.get('device_name', 'a GPU')}"


@contextmanager
def _hiding(packages: Sequence[str]) -> Iterator[None]:
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def _muted() -> Iterator[None]:
    """Hold back what C++ logs before its log level applies, unless the import fails."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        yield
        return
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)
