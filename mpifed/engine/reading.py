"""Reading the examples of several clients in one go."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mpifed.core.errors import blaming_client
from mpifed.core.protocols import Batch, Rows
from mpifed.core.trainer import ClientData

Span = tuple[ClientData, int, int]  # a client's steps, from the first up to a stop


def rows_of(spans: Sequence[Span]) -> Rows | None:
    """Their training rows, back to back, if their examples are stored rows unchanged."""
    rows = [data.rows(first, stop) for data, first, stop in spans if data.rows]
    if len(rows) < len(spans):
        return None
    return Rows(rows[0].source, np.concatenate([own.indices for own in rows]))


def read_together(spans: Sequence[Span]) -> Batch:
    if len(spans) > 1 and (rows := rows_of(spans)):
        with suppress(Exception):  # one by one, the error comes again with its client
            return rows.read()
    batches = []
    for data, first, stop in spans:
        with blaming_client(data.client):
            batches.append(data.read(first, stop))
    return Batch.joined(batches) if len(batches) > 1 else batches[0]
