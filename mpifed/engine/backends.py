"""Choosing a back end and starting it. Each has a folder with the same modules in it."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from types import ModuleType

from mpifed.core.errors import InputError
from mpifed.engine.config import Device
from mpifed.engine.importing import hiding, muted, spared

TITLES = {"tensorflow": "TensorFlow", "jax": "JAX"}
_HOW_TO_INSTALL = {"tensorflow": "pip install tensorflow", "jax": "mpifed's `jax` extra"}


def choose(asked: str, prefers_jax: bool = False) -> str:
    """The back end for --backend, which must be installed. Nothing is imported to tell."""
    if asked == "auto":
        asked = loaded() or os.environ.get("KERAS_BACKEND") or ""
        if asked and asked not in TITLES:
            raise InputError(
                f"Keras' back end is set to {asked}, and mpifed trains on tensorflow or jax. "
                "Change KERAS_BACKEND, or give --backend."
            )
    if not asked:
        takes_jax = prefers_jax or not is_installed("tensorflow")
        asked = "jax" if takes_jax and is_installed("jax") else "tensorflow"
    if not is_installed(asked):
        raise InputError(f"{TITLES[asked]} is not installed. Get it with {_HOW_TO_INSTALL[asked]}.")
    return asked


def for_stored_run(trained_on: str) -> str:
    """The back end to load a run's model on: the process's or the user's, or else the run's."""
    choices = loaded(), os.environ.get("KERAS_BACKEND"), trained_on, *TITLES
    return choose(next((b for b in choices if b and b in TITLES and is_installed(b)), trained_on))


def is_installed(backend: str) -> bool:
    return importlib.util.find_spec(backend) is not None


def jax_has_gpu_plugin() -> bool:
    plugins = importlib.util.find_spec("jax_plugins")
    found = pkgutil.iter_modules(plugins.submodule_search_locations) if plugins else ()
    return any(plugin.name.startswith(("xla_cuda", "xla_rocm")) for plugin in found)


def loaded() -> str | None:
    """The back end that Keras runs on in this process, if Keras has been imported."""
    return sys.modules["keras"].backend.backend() if "keras" in sys.modules else None


def set_environment(backend: str) -> None:
    """Set what Keras and the back end read on import, which any of the user's files may cause."""
    if (running := loaded()) and running != backend:
        raise InputError(
            f"Keras runs on {running} in this process already, and cannot change to {backend}. "
            f"Set KERAS_BACKEND={backend} before Keras is imported."
        )
    if not running and (named := os.environ.get("KERAS_BACKEND")) and named != backend:
        warnings.warn(f"this run's back end is {backend}, not KERAS_BACKEND={named}.", stacklevel=1)
    os.environ["KERAS_BACKEND"] = backend
    module("startup", backend).set_environment()


def start(backend: str, device: Device) -> None:
    """Import Keras on this back end, set up for repeatable results on the device."""
    set_environment(backend)
    others = [name for name in TITLES if name != backend]  # each would import the other
    unused = [name for name in spared if (backend, name) != ("jax", "scipy")]
    with muted(), hiding([*unused, *others]):
        importlib.import_module("keras")
        has_gpu = module("startup").start(device)
    if device.gpu is not None and not has_gpu:
        raise InputError(
            f"this job was given GPU {device.gpu}, but {TITLES[backend]} cannot use it. Install "
            "its build for CUDA (mpifed's `cuda` extra) or for ROCm, or train on cores with "
            "--gpus none."
        )


def start_to_predict(trained_on: str) -> None:
    """Import Keras unless it is there, so that a later run here still gets its usual bits."""
    if not loaded():
        start(for_stored_run(trained_on), Device(threads=os.cpu_count() or 1))


def module(name: str, backend: str | None = None) -> ModuleType:
    """A module of a back end, by default of the one that is loaded."""
    if (backend := backend or loaded()) not in TITLES:
        raise InputError(f"Keras runs on {backend} here, and mpifed needs tensorflow or jax.")
    return importlib.import_module(f"mpifed.engine.{backend}.{name}")
