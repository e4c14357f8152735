"""The models of Bhagoji et al. 2019, and explaining a run's predictions."""

import pytest

from mpifed.core.specs import Spec
from mpifed.engine.zoo import MODELS


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count", "dropout"),
    [
        ("fashion-cnn", (28, 28, 1), 10, 3_382_346, [0.25, 0.5]),
        ("census-mlp", (104,), 2, 27_394, [0.5]),
        ("census-mlp", (108,), 2, 28_418, [0.5]),
    ],
)
def test_the_models_of_the_study(keras, name, shape, classes, count, dropout):
    model = MODELS.make(Spec(name))(shape, classes)
    assert model.count_params() == count
    assert [layer.rate for layer in model.layers if hasattr(layer, "rate")] == dropout
