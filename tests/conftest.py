import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

import mpifed
from mpifed.engine.tensorflow.startup import load_tensorflow, set_environment

set_environment()  # collecting the doctests imports TensorFlow

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_caches(tmp_path_factory):
    """No test reads or fills the user's caches, or takes a GPU."""
    home = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPIFED_CACHE", str(home / "mpifed"))
        patch.setenv("KERAS_HOME", str(home / "keras"))
        patch.setenv("MPIFED_OFFLINE", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        yield


@pytest.fixture(scope="session")
def keras(own_caches):
    """Keras, started as a worker starts it."""
    load_tensorflow(threads=2, op_threads=1, gpu=None)
    import keras

    return keras


@pytest.fixture
def train(keras, tmp_path):
    """`mpifed.run` in this process, on a small job."""
    return functools.partial(mpifed.run, results=tmp_path / "results", threads=1, rounds=1)


@pytest.fixture(scope="session")
def full_data():
    if not os.environ.get("MPIFED_DATA"):
        pytest.skip("MPIFED_DATA is not set")
    return Path(os.environ["MPIFED_DATA"])
