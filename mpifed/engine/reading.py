"""Reading the examples of several clients in one go."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mpifed.core.errors import blaming_client
from mpifed.core.protocols import Batch, LocalWork

Span = tuple[LocalWork, int, int]  # a client's steps, from the first up to a stop


def rows_of(spans: Sequence[Span]) -> np.ndarray | None:
    """The numbers of their training rows, if their examples are those rows unchanged."""
    rows = [work.rows.numbers(first, stop) for work, first, stop in spans if work.rows]
    return np.concatenate(rows) if len(rows) == len(spans) else None


def read_together(spans: Sequence[Span]) -> Batch:
    if len(spans) > 1 and (source := spans[0][0].rows) and (rows := rows_of(spans)) is not None:
        with suppress(Exception):  # one by one, the error comes again with its client
            return source.fetch(rows)
    batches = []
    for work, first, stop in spans:
        with blaming_client(work.client):
            batches.append(work.read(first, stop))
    return Batch.joined(batches) if len(batches) > 1 else batches[0]
