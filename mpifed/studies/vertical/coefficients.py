"""coefficients.csv: the model under its columns' names, as trained and in the data's own units."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mpifed.studies.vertical.layout import Silo
from mpifed.studies.vertical.matrix import INTERCEPT, Matrix


def coefficient_rows(
    matrix: Matrix, silos: Sequence[Silo], coefficients: np.ndarray, optimum: np.ndarray | None
) -> Iterator[list[Any]]:
    """The header, then a row for each feature and output, silo by silo."""
    described, features = matrix.store.description, matrix.features
    shift, scale = described.target_scale or (0.0, 1.0)
    raw = coefficients * scale / np.array([[feature.deviation] for feature in features])
    offset = shift - np.array([feature.mean for feature in features]) @ raw
    raw[matrix.stored_width :] += offset
    classes = described.class_names or [str(output) for output in range(matrix.outputs)]
    outputs = [[]] if matrix.outputs == 1 else [[name] for name in classes]

    yield [
        "silo",
        "column",
        "feature",
        *["class"] * len(outputs[0]),
        "coefficient",
        "optimum",
        "raw",
    ]
    for silo in silos:
        for place in silo.features:
            named = [silo.name, features[place].column, features[place].name]
            for index, output in enumerate(outputs):
                at = place, index
                best = None if optimum is None else optimum[at]
                yield [*named, *output, coefficients[at], best, raw[at]]
    if matrix.width == matrix.stored_width and offset.any():  # centring implies one in raw units
        for output, value in zip(outputs, offset, strict=True):
            yield [None, INTERCEPT, INTERCEPT, *output, 0.0, None, value]
