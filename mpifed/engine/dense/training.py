"""Training blocks of clients in stacks.

The small clients of a block share the first weights throughout, and only their sum is formed.
Large ones have weights of their own, and give the same bits whoever else is in their stack.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_info

from mpifed.core.protocols import GradientCorrection, LocalResult, LocalWork, Scores
from mpifed.engine.dense.factors import Drift
from mpifed.engine.dense.network import Network
from mpifed.engine.dense.stack import Stack
from mpifed.engine.reading import read_together

_SMALL_CLIENT_ROWS = 100
_WINDOW_ROWS = 64  # a row costs more the more rows lie before it, and a window's end costs a pass
_WINDOWS_READ_AT_ONCE = 3
_STACK_WEIGHTS = 2_000_000


def blocks_at_once(weights: int, batch_size: int) -> int:
    """A stack shares Python's overhead, which counts only in small steps on small models."""
    return max(1, min(8, _STACK_WEIGHTS // weights)) if batch_size <= _WINDOW_ROWS else 1


def blas_repeats() -> bool:
    """MKL's last bits depend on where in memory an array lies."""
    return all(library["internal_api"] != "mkl" for library in threadpool_info())


class _Done(NamedTuple):
    result: LocalResult
    summand: np.ndarray | None  # of its block; one client of a small stack brings that of all
    trained: np.ndarray | None


class DenseTraining:
    """One call of `Trainer.train`."""

    def __init__(
        self,
        network: Network,
        start: np.ndarray,
        lr: float,
        limits: np.ndarray,
        pull: GradientCorrection,
        on_trained: Callable[[int, np.ndarray], None] | None,
    ) -> None:
        self._network, self._start, self._lr, self._limits = network, start, lr, limits
        self._drift, self._on_trained = _drift(pull, lr), on_trained
        self._sizes = np.array([size for layer in network.layers for size in layer.tensor_sizes])

    @np.errstate(all="ignore")  # a client that overflows is reported as diverged
    def run(
        self, blocks: Sequence[Sequence[LocalWork]]
    ) -> list[tuple[np.ndarray, list[LocalResult]]]:
        stacks: dict[tuple[object, ...], list[tuple[int, int]]] = defaultdict(list)
        for number, block in enumerate(blocks):
            for place, work in enumerate(block):
                steps, batch = len(work.batch_sizes), int(work.batch_sizes[0])
                if steps * batch <= _SMALL_CLIENT_ROWS and not self._drift:
                    stacks["small", number, steps, batch.bit_length()].append((number, place))
                else:
                    stacks["large", work.batch_sizes.tobytes()].append((number, place))

        done: dict[tuple[int, int], _Done] = {}
        for (kind, *_), places in stacks.items():
            works = [blocks[number][place] for number, place in places]
            own = self._small(works) if kind == "small" else self._in_turns(works)
            done.update(zip(places, own, strict=True))
        return [
            self._summed(block, [done.pop((number, place)) for place in range(len(block))])
            for number, block in enumerate(blocks)
        ]

    def _summed(
        self, block: Sequence[LocalWork], done: list[_Done]
    ) -> tuple[np.ndarray, list[LocalResult]]:
        total, *others = (own.summand for own in done if own.summand is not None)
        for summand in others:
            total += summand
        for work, own in zip(block, done, strict=True):
            if self._on_trained and own.trained is not None:
                self._on_trained(work.client, own.trained)
        return total, [own.result for own in done]

    def _small(self, works: list[LocalWork]) -> Iterator[_Done]:
        steps = slice(0, len(works[0].batch_sizes))
        stack = self._stack(self._start, works, steps)
        stack.descend(0, steps.stop)
        squares = np.stack([part for own in stack.factors for part in own.squares()], axis=1)
        results = self._results(stack.scores(), squares)

        def change(clients: slice) -> np.ndarray:
            return np.concatenate([own.change(clients) for own in stack.factors], axis=None)

        trained = [
            self._start + change(slice(index, index + 1)) if self._on_trained else None
            for index in range(len(works))
        ]
        lost = [index for index, result in enumerate(results) if result.diverged]
        shares = np.array([work.share for work in works], np.float32)[:, None, None]
        for own in stack.factors:
            own.inputs[lost], own.errors[lost] = 0, 0
            own.errors *= shares
        return map(_Done, results, [change(slice(None)), *[None] * len(works)], trained)

    def _in_turns(self, works: list[LocalWork]) -> Iterator[_Done]:
        most = blocks_at_once(len(self._start), int(works[0].batch_sizes[0]))
        for first in range(0, len(works), most):
            yield from self._large(works[first : first + most])

    def _large(self, works: list[LocalWork]) -> Iterator[_Done]:
        sizes = works[0].batch_sizes
        stride = max(1, _WINDOW_ROWS // int(sizes[0]))
        at_once = stride * _WINDOWS_READ_AT_ONCE if sizes[0] <= _WINDOW_ROWS else 1
        flats, scores = np.tile(self._start, (len(works), 1)), np.zeros((len(works), 3))
        for first in range(0, len(sizes), at_once):
            count = min(at_once, len(sizes) - first)
            stack = self._stack(flats, works, slice(first, first + count))
            for taken in range(0, count, stride):
                stack.descend(taken, steps := min(stride, count - taken))
                for own in stack.factors:
                    own.close(steps)
            scores += stack.scores()
        for work, flat, own_scores in zip(works, flats, scores, strict=True):
            update = flat - self._start
            squares = [part @ part for part in np.split(update, np.cumsum(self._sizes)[:-1])]
            [result] = self._results(own_scores[None], np.array([squares]))
            update *= work.share
            summand = np.zeros_like(update) if result.diverged else update
            yield _Done(result, summand, flat if self._on_trained else None)

    def _stack(self, flat: np.ndarray, works: list[LocalWork], steps: slice) -> Stack:
        batch = read_together([(work, steps.start, steps.stop) for work in works])
        return Stack(self._network, flat, self._drift, works, steps, batch, self._lr)

    def _results(self, scores: np.ndarray, squares: np.ndarray) -> list[LocalResult]:
        """From a row for each client: its scores, and its update's squared norm in each tensor."""
        sound = (squares <= np.square(self._limits)).all(axis=1)  # false for nan too
        norms, sizes = np.sqrt(squares.sum(axis=1)), np.sqrt((squares / self._sizes).mean(axis=1))
        own = map(Scores._make, scores.tolist())
        columns = zip(own, norms.tolist(), sizes.tolist(), (~sound).tolist(), strict=True)
        return [LocalResult(sums.loss, sums.accuracy, *rest) for sums, *rest in columns]


def _drift(pull: GradientCorrection, lr: float) -> Drift | None:
    terms = [lr * pull.mu * pull.anchor] if pull.mu and pull.anchor is not None else []
    terms += [] if pull.offset is None else [-lr * pull.offset]
    return Drift(1 - lr * pull.mu, sum(terms[1:], terms[0])) if terms else None
