"""The last links of a client's chain: its update is compressed, and what arrives is clipped."""

from typing import NamedTuple

import numpy as np

from mpifed.core.streams import stream
from mpifed.methods.privacy.mechanisms import clipped
from mpifed.methods.views import State
from mpifed.runtime.common.job import Job

_RESIDUAL = ".residual"


class Arrival(NamedTuple):
    delta: np.ndarray
    bytes_up: int
    fits_clip: bool = True


def transmit(
    job: Job, delta: np.ndarray, state: State, turn: int, client: int, clip: float | None
) -> Arrival:
    """`delta` has the whole buffer's layout. Error feedback leaves its residual in `state`."""
    method, sent = job.method, job.method.shared_weights
    bytes_up = delta.nbytes - 4 * method.private.size
    if method.compressor:
        delta, whole = delta.copy(), delta[sent] + state.get(_RESIDUAL, 0)
        arrived, length = method.compressor(whole, stream(job.settings.seed, "codec", turn, client))
        if method.compressor.feeds_back:
            state[_RESIDUAL] = whole - arrived
        delta[sent], bytes_up = arrived, bytes_up - whole.nbytes + length
    if clip is None:
        return Arrival(delta, bytes_up)
    delta, fits = clipped(delta, clip)
    return Arrival(delta, bytes_up, fits)
