"""Pacing work that must be done now and then, such as a checkpoint."""

import time
from collections.abc import Callable


class Throttle:
    """Runs an action when it is due: `seconds` apart at least, for at most `share` of the time."""

    def __init__(self, action: Callable[[], None], seconds: float, share: float) -> None:
        self._action, self._seconds, self._share = action, seconds, share
        self._due = 0.0

    def do(self) -> None:
        began = time.monotonic()
        self._action()
        ended = time.monotonic()
        self._due = ended + max(self._seconds, (ended - began) / self._share)

    def do_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.do()
