"""Keeping the training set on a GPU, so that only row numbers travel there."""

import threading
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mpifed.core.protocols import Batch, Problem, Rows
from mpifed.core.trees import leaves, map_tree
from mpifed.engine.reading import Span, read_together, rows_of

MAX_RESIDENT_BYTES = 1 << 30  # several ranks may share a device


def fits_device(problem: Problem, rows: int) -> bool:
    arrays = leaves(problem.sample.x) + leaves(problem.sample.y)
    return rows * sum(array[0].nbytes for array in arrays) <= MAX_RESIDENT_BYTES


class Reader:
    """With `rows`, the whole set is copied to the device on first use. Else all is streamed."""

    def __init__(self, rows: int, device: str) -> None:
        self._rows, self._device = rows, device
        self._resident: Batch | None = None
        self._copying = threading.Lock()

    def read(self, spans: Sequence[Span]) -> Batch:
        source = spans[0][0].rows
        if not self._rows or not source or (rows := rows_of(spans)) is None:
            return read_together(spans)
        parts = self._whole(source)
        return Batch(*(map_tree(lambda array: tf.gather(array, rows), part) for part in parts))

    def _whole(self, source: Rows) -> Batch:
        with self._copying, tf.device(self._device):
            if self._resident is None:
                parts = source.fetch(np.arange(self._rows))
                self._resident = Batch(*(map_tree(tf.identity, part) for part in parts))
            return self._resident
