"""Training a block of clients: small ones as one stack, and a large one window by window."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from mpifed.core.protocols import LocalResult, LocalWork, Pull, Scores
from mpifed.engine.dense.factors import Drift
from mpifed.engine.dense.network import Network
from mpifed.engine.dense.stack import Stack
from mpifed.engine.reading import read_together

_WINDOW_ROWS = 100  # a row costs more the more rows lie before it, and a window's end costs a pass
_WINDOWS_READ_AT_ONCE = 6


class DenseTraining:
    """One call of `Trainer.train`."""

    def __init__(
        self, network: Network, start: np.ndarray, lr: float, limits: np.ndarray, pull: Pull
    ) -> None:
        self._network, self._start, self._lr, self._limits = network, start, lr, limits
        self._drift = _drift(pull, lr)
        self._sizes = np.array([size for layer in network.layers for size in layer.tensor_sizes])

    @np.errstate(all="ignore")  # a client that overflows is reported as diverged
    def run(
        self, block: Sequence[LocalWork], on_trained: Callable[[int, np.ndarray], None] | None
    ) -> tuple[np.ndarray, list[LocalResult]]:
        stacks: dict[tuple[int, int], list[int]] = defaultdict(list)
        for place, work in enumerate(block):
            steps, batch = len(work.batch_sizes), int(work.batch_sizes[0])
            is_small = steps * batch <= _WINDOW_ROWS and not self._drift
            stacks[(steps, batch.bit_length()) if is_small else (0, place)].append(place)

        total: np.ndarray | None = None
        results: dict[int, LocalResult] = {}
        trained: dict[int, np.ndarray] | None = {} if on_trained else None
        for (steps, _), places in stacks.items():
            works = {place: block[place] for place in places}
            part, own = (self._stack if steps else self._alone)(works, trained)
            total = part if total is None else np.add(total, part, out=total)
            results.update(zip(places, own, strict=True))
        if on_trained and trained:
            for place, work in enumerate(block):
                on_trained(work.client, trained.pop(place))
        assert total is not None
        return total, [results[place] for place in range(len(block))]

    def _stack(
        self, works: dict[int, LocalWork], trained: dict[int, np.ndarray] | None
    ) -> tuple[np.ndarray, list[LocalResult]]:
        """No client's own update is ever formed, unless someone wants to see it."""
        clients = list(works.values())
        steps = slice(0, len(clients[0].batch_sizes))
        stack = self._stacked(self._start, clients, steps)
        stack.descend(0, steps.stop)
        squares = np.stack([part for own in stack.factors for part in own.squares()], axis=1)
        results = self._results(stack.scores(), squares)
        if trained is not None:
            for index, place in enumerate(works):
                changes = [own.change(slice(index, index + 1)) for own in stack.factors]
                trained[place] = self._start + np.concatenate(changes, axis=None)
        lost = [index for index, result in enumerate(results) if result.diverged]
        shares = np.array([work.share for work in clients], np.float32)[:, None, None]
        for own in stack.factors:
            own.inputs[lost], own.errors[lost] = 0, 0
            own.errors *= shares
        return np.concatenate([own.change() for own in stack.factors], axis=None), results

    def _alone(
        self, works: dict[int, LocalWork], trained: dict[int, np.ndarray] | None
    ) -> tuple[np.ndarray, list[LocalResult]]:
        [(place, work)] = works.items()
        flat, steps, scores = self._start.copy(), len(work.batch_sizes), np.zeros((1, 3))
        stride = max(1, _WINDOW_ROWS // int(work.batch_sizes[0]))
        for first in range(0, steps, stride * _WINDOWS_READ_AT_ONCE):
            count = min(stride * _WINDOWS_READ_AT_ONCE, steps - first)
            stack = self._stacked(flat, [work], slice(first, first + count))
            for done in range(0, count, stride):
                stack.descend(done, taken := min(stride, count - done))
                for own in stack.factors:
                    own.close(taken)
            scores += stack.scores()
        if trained is not None:
            trained[place] = flat
        update = flat - self._start
        parts = np.split(update, np.cumsum(self._sizes)[:-1])
        results = self._results(scores, np.array([[part @ part for part in parts]]))
        if results[0].diverged:
            return np.zeros_like(update), results
        return np.multiply(update, work.share, out=update), results

    def _stacked(self, flat: np.ndarray, works: list[LocalWork], steps: slice) -> Stack:
        batch = read_together([(work, steps.start, steps.stop) for work in works])
        return Stack(self._network, flat, self._drift, works, steps, batch, self._lr)

    def _results(self, scores: np.ndarray, squares: np.ndarray) -> list[LocalResult]:
        """From a row for each client: its scores, and its update's squared norm in each tensor."""
        sound = (squares <= np.square(self._limits)).all(axis=1)  # false for nan too
        norms, sizes = np.sqrt(squares.sum(axis=1)), np.sqrt((squares / self._sizes).mean(axis=1))
        columns = zip(scores.tolist(), norms.tolist(), sizes.tolist(), sound.tolist(), strict=True)
        return [
            LocalResult(Scores(*own).loss, Scores(*own).accuracy, norm, size, not is_sound)
            for own, norm, size, is_sound in columns
        ]


def _drift(pull: Pull, lr: float) -> Drift | None:
    terms = [lr * pull.mu * pull.anchor] if pull.mu and pull.anchor is not None else []
    terms += [] if pull.offset is None else [-lr * pull.offset]
    return Drift(1 - lr * pull.mu, sum(terms[1:], terms[0])) if terms else None
