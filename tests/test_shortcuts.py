"""Each fast path against the plain one, which is Keras' own arithmetic."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, finished, own, shards, train_command

import mpifed
from mpifed.core.protocols import Batch, GradientCorrection, Head, LocalWork, Problem, Rows
from mpifed.core.specs import Spec
from mpifed.engine.config import TrainerConfig
from mpifed.engine.dense.network import Layer, Network
from mpifed.engine.dense.training import DenseTraining

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 2, 3)).astype(np.float32)
LABELS = {
    "classification": RNG.integers(3, size=400).astype(np.int32),
    "binary": RNG.integers(2, size=400).astype(np.int32),
    "regression": RNG.normal(size=(400, 3)).astype(np.float32),
}
# Small clients that stack, with short last batches; large ones that span windows and reads.
BLOCKS = [[(0, 7), (7, 27), (27, 44), (44, 45)], [(45, 290)], [(100, 345), (0, 130)]]


def work(first, stop, y, batch=10):
    sizes = np.minimum(batch, np.arange(stop - first, 0, -batch))

    def rows(a, b):
        return np.arange(first, stop)[a * batch : b * batch]

    def fetch(numbers):
        return Batch(X[numbers], y[numbers])

    return LocalWork(first, 0.3, first, sizes, lambda a, b: fetch(rows(a, b)), Rows(rows, fetch))


def trainer(build, task="classification", class_weights=None, **options):
    from mpifed.engine.tensorflow.trainer import TensorFlowTrainer

    head = Head(task, 2 if task == "binary" else 3)
    problem = Problem("toy", head, Batch(X[:8], LABELS[task][:8]), class_weights)
    made = TensorFlowTrainer(
        TrainerConfig(Spec.parse(build), Spec("sgd"), problem, 10, 0, 0.1, **options)
    )
    made.load(made.weights())
    return made


def outcome(made, task="classification", mu=0.0, offset=None):
    start, y, seen = made.weights().flat, LABELS[task], []
    pull = GradientCorrection(
        0.5 * start, mu, None if offset is None else np.full_like(start, offset)
    )
    blocks = [[work(*rows, y) for rows in block] for block in BLOCKS]
    limits = np.full(len(made.weights().layout.slices), 1e7)
    trained = made.train(start, blocks, 0.1, limits, pull, lambda _, flat: seen.append(flat))
    scores, predictions = made.evaluate(seen[-1], Batch(X, y))
    sums, results = zip(*trained, strict=True)
    return [*sums, *seen, *(np.array(own, float) for own in results), predictions, scores.loss]


def chain(*makers, loss=None):
    def build(input_shape, num_classes):
        import keras

        model = keras.Sequential([keras.Input(input_shape)])
        for text in makers:
            model.add(eval(text, {"keras": keras, **vars(keras.layers)}))
        if loss:
            model.compile("adam", eval(loss, vars(keras.losses).copy()))
        return model

    return build


DEEP = ("Flatten()", "Dense(7, 'relu')", "Dense(5, 'tanh', use_bias=False)", "Dense(3)")
NESTED = "keras.Sequential([Dense(4), ReLU(), Dropout(0.0), Dense(4), Activation('sigmoid')])"


@pytest.mark.parametrize(
    ("build", "task", "options"),
    [
        (chain(*DEEP), "classification", {}),
        (chain(*DEEP), "regression", {"mu": 0.7, "offset": 0.01}),
        (chain("Rescaling(2, -1)", "Flatten()", NESTED, "Dense(1, 'sigmoid')"), "binary", {}),
        (
            chain("Reshape((6,))", "Dense(3)", "Softmax()", loss="'categorical_crossentropy'"),
            "classification",
            {"offset": -0.02, "class_weights": np.array([0.5, 2, 1], np.float32)},
        ),
    ],
)
def test_the_dense_shortcut_agrees_with_keras(keras, build, task, options):
    options = dict(options)
    common = {"task": task, "class_weights": options.pop("class_weights", None)}
    fast, plain = trainer(build, **common), trainer(build, **common, shortcuts=False)
    assert (fast.blocks_at_once, plain.blocks_at_once) == (8, 1)
    assert_close(outcome(fast, task, **options), outcome(plain, task, **options), 2e-5)


@pytest.mark.parametrize(
    "build",
    [
        chain("Dense(4)", "Flatten()", "Dense(3)"),
        chain("Flatten('channels_first')", "Dense(3)"),
        chain("Flatten()", "Dense(3, kernel_regularizer='l2')"),
        chain("Flatten()", "Dense(3, kernel_constraint='non_neg')"),
        chain("Flatten()", "Dense(4, trainable=False)", "Dense(3)"),
        chain("Flatten()", "Dense(4, 'gelu')", "Dense(3)"),
        chain("Flatten()", "Dense(4, 'softmax')", "Dense(3)"),
        chain("Flatten()", "Dense(4)", "ReLU(6)", "Dense(3)"),
        chain("Flatten()", "Dense(4)", "Dropout(0.5)", "Activation('tanh')", "Dense(3)"),
        chain("Flatten()", "Dense(3)", "Dropout(0.5)"),
        chain("Flatten()", "Dense(3, dtype='float64')"),
        chain("Flatten()", "Dense(3, 'relu')"),
        chain(*DEEP, loss="CategoricalCrossentropy(True, label_smoothing=0.1)"),
        chain(*DEEP, loss="SparseCategoricalCrossentropy(True, reduction='sum')"),
        chain(*DEEP, loss="'sparse_categorical_crossentropy'"),
        chain(*DEEP, loss="'mse'"),
    ],
)
def test_what_the_shortcut_would_get_wrong_is_not_recognised(keras, build):
    assert recognised(build(X.shape[1:], 3)) is None


def recognised(model):
    from mpifed.engine.dense.recognition import network_of
    from mpifed.engine.keras.models import layout_of
    from mpifed.engine.keras.objective import Objective

    problem = Problem("toy", Head("classification", 3), Batch(X[:8], LABELS["classification"][:8]))
    return network_of(Objective(model, problem).model, layout_of(model), problem)


def test_a_functional_model_is_recognised_only_as_a_plain_chain(keras):
    layers = keras.layers

    def around(middle):
        inputs = keras.Input(X.shape[1:])
        return keras.Model(inputs, layers.Dense(3)(middle(layers.Flatten()(inputs))))

    class Bare(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1

    compiled = around(layers.Dense(4))
    compiled.compile(keras.optimizers.SGD(Bare()), keras.losses.SparseCategoricalCrossentropy(True))
    assert recognised(compiled)
    whole_numbers = keras.Input(X.shape[1:], dtype="int32")
    assert not recognised(keras.Sequential([whole_numbers, layers.Flatten(), layers.Dense(3)]))
    twice = layers.Dense(6)
    assert recognised(around(layers.Dense(4, "relu"))).layers[0].activation == "relu"
    assert recognised(around(lambda x: twice(twice(x)))) is None
    assert recognised(around(lambda x: layers.Dense(6)(x) + x)) is None
    assert recognised(around(lambda x: 2 * layers.Dense(6)(x))) is None
    assert recognised(around(lambda x: layers.Dropout(0.5)(x, training=True))) is None
    assert recognised(around(lambda x: layers.Dropout(0.5)(x, training=False))) is None
    assert recognised(around(layers.Dropout(0.5))).layers[0].dropout == 0.5


def dense(layers, start, blocks, lr=0.1):
    network = Network(layers, "softmax", Head("classification", 3))
    limits = np.full(sum(len(layer.tensor_sizes) for layer in layers), 1e7)
    return DenseTraining(network, start, lr, limits, GradientCorrection(), None).run(blocks)


@given(st.integers(1, 40), st.sampled_from([1, 3, 10, 64, 70]), st.sampled_from([0, 0.3]))
def test_a_large_clients_bits_do_not_depend_on_its_stack(units, batch, dropout):
    layers = Layer(0, 6, units, True, "tanh"), Layer(7 * units, units, 3, True, dropout=dropout)
    start = np.random.default_rng(units).normal(size=10 * units + 3).astype(np.float32)
    blocks = [[work(first, first + 141, LABELS["classification"], batch)] for first in (0, 9, 50)]
    for block, (total, results) in zip(blocks, dense(layers, start, blocks), strict=True):
        [(alone, own_results)] = dense(layers, start, [block])
        assert (total.tobytes(), results) == (alone.tobytes(), own_results)


def test_dropout_against_a_plain_step_with_the_same_masks():
    layers = Layer(0, 6, 5, False, "tanh", dropout=0.2), Layer(30, 5, 3, False, dropout=0.5)
    start, y = RNG.normal(size=45).astype(np.float32), LABELS["classification"]
    [(total, _)] = dense(layers, start, [[work(0, 10, y)]])
    rng, (first, second) = np.random.default_rng([0, 0]), (own.matrix(start) for own in layers)
    masks = [(rng.random((10, n), np.float32) >= p) / (1 - p) for n, p in ((6, 0.2), (5, 0.5))]
    x = X[:10].reshape(10, 6) * masks[0]
    hidden = np.tanh(x @ first)
    odds = np.exp(hidden * masks[1] @ second)
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[y[:10]]) / 10
    gradients = x.T @ (error @ second.T * masks[1] * (1 - hidden**2)), (hidden * masks[1]).T @ error
    np.testing.assert_allclose(total, -0.1 * 0.3 * np.concatenate(gradients, axis=None), atol=1e-7)


def test_a_diverged_client_does_not_spoil_its_stack():
    layers, y = (Layer(0, 6, 3, True),), LABELS["classification"]
    start, good = np.ones(21, np.float32), work(0, 20, y)
    bad = good._replace(read=lambda a, b: Batch(np.inf * X[:20], y[:20]), rows=None)
    [(total, results)], [(alone, _)] = (dense(layers, start, [b]) for b in ([bad, good], [good]))
    assert [result.diverged for result in results] == [True, False]
    np.testing.assert_allclose(total, alone, atol=1e-7)


def test_xla_agrees_with_the_plain_graph(keras):
    build = chain("Flatten()", "Dense(7, 'elu')", "LayerNormalization()", "Dense(3)")
    assert_close(outcome(trainer(build)), outcome(trainer(build, shortcuts=False)), 1e-4)


def test_the_gpus_way_with_resident_data_agrees_on_a_cpu(keras, monkeypatch):
    import tensorflow as tf

    cpus, fetched = tf.config.list_logical_devices("CPU"), []
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: cpus)
    resident = trainer(chain(*DEEP), on_gpu=True, rows=len(X))
    assert_close(outcome(resident), outcome(trainer(chain(*DEEP))), 2e-5)
    again = work(0, 30, LABELS["classification"])
    again = again._replace(read=fetched.append, rows=again.rows._replace(fetch=fetched.append))
    resident.train(resident.weights().flat, [[again]], 0.1, np.full(5, 1e7), GradientCorrection())
    assert not fetched


def test_mixed_precision_stays_near_and_leaves_the_policy_alone(train, keras):
    common = {"model": own("small"), "partition": shards(200, 100), "lr": 0.02}
    mixed, full = train(**common, precision="mixed"), train(**common)
    assert mixed.model().layers[-1].compute_dtype == "bfloat16"
    assert mixed.info["weights_sha256"] != full.info["weights_sha256"]
    assert_close(mixed.weights(), full.weights(), 0.02)
    assert keras.config.dtype_policy().name == "float32"
    with pytest.raises(mpifed.InputError, match="made already"):
        train(model=full.model(), precision="mixed")


@pytest.mark.mpi
def test_stacks_on_three_ranks_give_the_bits_of_one_and_a_profile(train, tmp_path):
    sizes = own("sized:sizes=[300,300,300,300,300,120,5,9,12,20,20]", "parts.py")
    flags = ["--partition", sizes, "--model", "mlp:hidden=[33,17]", "--rounds", "4", "--profile"]
    done = train_command(tmp_path, *flags, ranks=3)
    run, alone = finished(done), train(partition=sizes, model="mlp:hidden=[33,17]", rounds=4)
    assert run.info["weights_sha256"] == alone.info["weights_sha256"]
    assert run.rounds["train_loss"].equals(alone.rounds["train_loss"])

    profile = pd.read_csv(run.path / "profile.csv", index_col="rank")
    assert (profile["training"] > 0).tolist() == [False, True, True]
    logs = sum(run.rank_log(1, f"fed-{phase}-time") for phase in ("comp", "comm", "wait"))
    assert profile.loc[1].sum() == pytest.approx(logs[1:].mean())
    assert "waiting for other ranks" in done.stderr
