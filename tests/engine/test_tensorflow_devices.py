"""TensorFlow's path for GPUs, with two CPU devices that stand in for them."""

import numpy as np
import pytest
import reference
from support import assert_close, python
from toy import X, clients, trainer

from mpifed.core.trainer import Wanted
from mpifed.engine.config import Device

pytestmark = pytest.mark.only("tensorflow")

SECOND_GPU = Device("1", gpu_index=1)
SHARDS = [(0, 27), (27, 34)]


@pytest.fixture(autouse=True)
def tf(keras, monkeypatch):
    """As if it had started before the rank was pinned, and so saw both GPUs."""
    import tensorflow as tf

    cpus = tf.config.list_logical_devices("CPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: cpus)
    monkeypatch.setattr("mpifed.engine.tensorflow.startup.start", lambda device: True)
    monkeypatch.setattr("mpifed.engine.tensorflow.startup.compute_capability", lambda device: 9)
    return tf


@pytest.mark.parametrize("middle", ["nothing", "centring"], ids=["copied", "moved"])
def test_a_model_that_was_built_before_trains_on_the_ranks_own_device(middle):
    model = reference.builder(middle)(X.shape[1:], 3)
    assert model.weights[0].value.device.endswith("CPU:0")
    there = trainer(model, shortcuts=False)
    start = there.weights().flat
    expected = there.train(clients(SHARDS, start), Wanted()).total
    here = trainer(model, device=SECOND_GPU)
    assert all(weight.value.device.endswith("CPU:1") for weight in here.objective.model.weights)
    assert_close([here.train(clients(SHARDS, start), Wanted()).total], [expected])
    here.close()


def test_tokens_and_labels_stay_on_the_device_as_int64(keras):
    def build(input_shape, num_classes):
        body = [keras.layers.Embedding(5, 2), keras.layers.Flatten(), keras.layers.Dense(3)]
        return keras.Sequential([keras.Input(input_shape, dtype="int32"), *body])

    tokens = np.random.default_rng(0).integers(5, size=(400, 4), dtype=np.int32)
    resident, streamed = trainer(build, x=tokens, device=SECOND_GPU), trainer(build, x=tokens)
    batch = clients(SHARDS, resident.weights().flat, x=tokens)
    assert_close(*([made.train(batch, Wanted()).total] for made in (resident, streamed)))
    assert [part.dtype.name for part in resident._reader._resident] == ["int64", "int64"]

    tokens[:] = 99  # past the vocabulary, so it must not be read again
    assert np.isfinite(resident.train(batch, Wanted()).total).all()
    resident.close()


@pytest.mark.parametrize(("precision", "takes_tf32"), [("float32", False), ("tf32", True)])
def test_determinism_and_tf32_hold_for_the_run_alone(precision, takes_tf32):
    from tensorflow.python.framework import config

    def switches():
        return config.is_op_determinism_enabled(), config.tensor_float_32_execution_enabled()

    made = trainer(reference.builder("nothing"), device=SECOND_GPU, precision=precision)
    assert switches() == (True, takes_tf32)
    made.close()
    assert switches() == (False, True)


@pytest.mark.mpi
def test_under_a_launcher_a_model_built_early_reserves_no_gpu():
    code = "import os, mpifed; print(os.environ.get('TF_FORCE_GPU_ALLOW_GROWTH'))"
    assert python("-c", code, ranks=2).stdout.count("true") == 2
    assert python("-c", code).stdout == "None\n"
