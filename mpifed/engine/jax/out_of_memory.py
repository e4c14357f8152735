"""Turning a device's lack of memory into a message that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from mpifed.core.errors import RunError


@contextmanager
def explaining_memory(lanes: int) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        fix = f"--lanes {lanes // 2}" if lanes > 1 else "a smaller --batch-size"
        raise RunError(
            f"the device ran out of memory at --lanes {lanes}. Start a run with {fix}, or put "
            "fewer ranks on it."
        ) from None
