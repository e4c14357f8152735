"""One client against Keras' own `fit` and `evaluate`, on the same batches and back end."""

import re

import numpy as np
import pytest
from fit_cases import CASES, ROWS
from support import assert_close, shards, thinned

from mpifed.core.streams import permutation
from mpifed.core.trees import take

pytestmark = pytest.mark.backends


def splits(case):
    return [(take(case.x, rows), take(case.y, rows)) for rows in (slice(ROWS), slice(ROWS, None))]


def fitted(case):
    """The trained model, its last training loss, and its scores on the test set."""
    model, ((x, y), test) = case.build(), splits(case)
    for number in range(case.rounds):
        order = permutation(ROWS, 0, "shuffle", 0, number)
        options = {"class_weight": case.class_weight, "shuffle": False, "verbose": 0}
        history = model.fit(take(x, order), take(y, order), 10, **options).history
    scores = model.evaluate(*test, batch_size=ROWS, return_dict=True, verbose=0)
    return model, history["loss"][0], scores


@pytest.mark.parametrize("name", thinned(CASES, jax=9, torch=4))
def test_a_model_trains_and_scores_as_in_keras(train, name):
    reference, train_loss, scores = fitted(case := CASES[name])
    for shortcuts in [False, True][: 1 + case.has_shortcut]:
        model = case.build()
        run = train(
            dataset=splits(case),
            model=model,
            optimizer=model.optimizer,
            keep_optimizer=case.rounds > 1,
            class_weight=case.class_weight,
            partition=shards(ROWS),
            rounds=case.rounds,
            shortcuts=shortcuts,
            **({"lanes": 1} if shortcuts else {}),
        )
        assert_close(run.weights(), reference.get_weights(), 2e-5)
        row = run.rounds.iloc[-1]
        assert not case.is_batch_mean or row.train_loss == pytest.approx(train_loss, rel=1e-4)
        for key, value in scores.items():
            name = {"acc": "accuracy"}.get(key, re.sub(r"_\d+$", "", key))
            if not name.endswith("_loss"):  # of one output
                assert row[f"test_{name}"] == pytest.approx(np.mean(value), abs=2e-5), name
