"""Arithmetic on a table of updates, a few columns at a time, so that the table is never copied.

Where the columns are cut depends on the table's shape alone, and partial results are added in
order. So the number of threads cannot change a bit, as long as BLAS itself has one thread.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_BLOCK_VALUES = 2**18  # enough to outweigh Python's overhead, and still in the cache
_LEAST_BLOCK_WIDTH = 256
_STRIPE_WIDTH = 2**15  # the columns that a thread takes on at a time


@dataclass(frozen=True)
class Rows:
    """The rows of `table` that `index` lists."""

    table: np.ndarray
    index: np.ndarray
    threads: int = 1

    @classmethod
    def of(cls, table: np.ndarray, threads: int = 1) -> "Rows":
        return cls(table, np.arange(len(table)), threads)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def width(self) -> int:
        return self.table.shape[1]

    def take(self, which: np.ndarray) -> "Rows":
        """The rows that a mask, or ascending positions, pick."""
        return replace(self, index=self.index[which])

    def block(self, columns: slice) -> np.ndarray:
        """These columns, not to be written to."""
        is_whole = len(self) == len(self.table)
        return self.table[:, columns] if is_whole else self.table[self.index, columns]

    def total(
        self, work: Callable[[slice], np.ndarray], columns: Sequence[slice] | None = None
    ) -> Any:
        """The sum of `work` over the blocks of all columns, or of the given ranges."""
        return sum(self._by_stripe(lambda stripe: sum(map(work, self._blocks(stripe))), columns))

    def fill(self, out: np.ndarray, work: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Set each block of the columns of `out` to what `work` gives for it."""

        def fill_stripe(stripe: slice) -> None:
            for columns in self._blocks(stripe):
                out[..., columns] = work(columns)

        list(self._by_stripe(fill_stripe))
        return out

    def are_finite(self) -> np.ndarray:
        finite = self._map(lambda row: np.isfinite(self.table[row]).all(), self.index.tolist())
        return np.array(list(finite), bool)

    def lengths(self, origin: np.ndarray | None = None) -> np.ndarray:
        """How far each row lies from `origin`, or from zero."""

        def squares(columns: slice) -> np.ndarray:
            block = self.block(columns).astype(np.float64)
            if origin is not None:
                block -= origin[columns]
            return np.square(block, out=block).sum(axis=1)

        return np.sqrt(self.total(squares))

    def weighted_sum(self, weights: np.ndarray) -> np.ndarray:
        """In float64 and in row order. A row of weight zero is not read."""
        total = np.zeros(self.width)
        terms = [(row, weight) for row, weight in zip(self.index, weights, strict=True) if weight]

        def add_stripe(stripe: slice) -> None:
            part, term = total[stripe], np.empty_like(total[stripe])
            for row, weight in terms:
                term[:] = self.table[row, stripe]
                term *= weight
                part += term

        list(self._by_stripe(add_stripe))
        return total

    def mean(self, weights: np.ndarray) -> np.ndarray:
        total = self.weighted_sum(weights)
        total /= weights.sum(dtype=np.float64)
        return total

    def _blocks(self, stripe: slice) -> list[slice]:
        return _cut(stripe.start, stripe.stop, max(_BLOCK_VALUES // len(self), _LEAST_BLOCK_WIDTH))

    def _by_stripe(
        self, work: Callable[[slice], Any], columns: Sequence[slice] | None = None
    ) -> Iterator[Any]:
        stripes = []
        for part in [slice(None)] if columns is None else columns:
            start, stop, step = part.indices(self.width)
            if step != 1:
                raise ValueError(f"a range of columns cannot have a step, as {part} has")
            stripes += _cut(start, stop, _STRIPE_WIDTH)
        return self._map(work, stripes)

    def _map(self, work: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        if self.threads == 1 or self.width <= _STRIPE_WIDTH:
            yield from map(work, items)
        else:
            with ThreadPoolExecutor(self.threads) as pool:
                yield from pool.map(work, items)


def weighted_mean(updates: np.ndarray, weights: ArrayLike, threads: int = 1) -> np.ndarray:
    """The mean of the rows, added up in float64 and in order, as float32.

    >>> weighted_mean(np.array([[1.0, 0.0], [5.0, 8.0]]), [3, 1])
    array([2., 2.], dtype=float32)
    """
    shares = np.asarray(weights, np.float64)
    if not shares.sum() > 0:
        raise ValueError(f"the weights of a mean must add up to more than 0, not {shares.sum()}")
    return Rows.of(updates, threads).mean(shares).astype(np.float32)


def _cut(start: int, stop: int, width: int) -> list[slice]:
    return [slice(left, min(left + width, stop)) for left in range(start, stop, width)]
