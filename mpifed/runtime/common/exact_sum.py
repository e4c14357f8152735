"""Sums in 64-bit fixed point, which come out the same in any order of addition."""

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpifed.cluster.world import World
from mpifed.core.layout import Layout

_FRACTION_BITS = 38
_HEADROOM_BITS = 24  # 38 + 24 bits and a sign fit, since the shares of a sum add up to 1
_CHUNK = 1 << 15  # values converted at a time, so that the temporaries stay in the cache


@dataclass(frozen=True)
class FixedPoint:
    """Each tensor counts in units of 2⁻³⁸ × its scale, a power of two ≥ max(1, max|w|).

    That holds for the vector "delta". Other vectors that an algorithm sends have the scale 1.
    """

    layout: Layout
    exponents: tuple[int, ...]

    @classmethod
    def around(cls, layout: Layout, flat: np.ndarray) -> "FixedPoint":
        tensors = (flat[place] for place in layout.slices.values())
        largest = (max(tensor.max(initial=0), -tensor.min(initial=0)) for tensor in tensors)
        # Past 2³⁹, the square of the limit would overflow float32.
        return cls(layout, tuple(min(max(math.frexp(size)[1], 0), 39) for size in largest))

    @cached_property
    def limits(self) -> np.ndarray:
        """The largest norm, by tensor, of an update that may be added."""
        return np.exp2(np.add(self.exponents, _HEADROOM_BITS))

    def admits(self, vectors: Mapping[str, np.ndarray]) -> bool:
        return all(
            np.abs(values.ravel()[part]).max() <= 2.0 ** (exponent + _HEADROOM_BITS)
            for name, values in vectors.items()
            for part, exponent in self._chunks(name, values.size)
        )

    def add(
        self, total: np.ndarray, values: np.ndarray, name: str = "delta", share: float = 1
    ) -> None:
        total, values = total.reshape(-1), values.reshape(-1)
        for part, exponent in self._chunks(name, len(total)):
            units = values[part] * np.float32(share * 2.0 ** (_FRACTION_BITS - exponent))
            np.add(total[part], units, out=total[part], dtype=np.int64, casting="unsafe")

    def decode(self, total: np.ndarray, name: str = "delta", factor: float = 1) -> np.ndarray:
        values, units = np.empty(total.size, np.float32), total.reshape(-1)
        for part, exponent in self._chunks(name, total.size):
            values[part] = units[part] * (factor * 2.0 ** (exponent - _FRACTION_BITS))
        return values.reshape(total.shape)

    def _chunks(self, name: str, size: int) -> list[tuple[slice, int]]:
        by_tensor = zip(self.layout.slices.values(), self.exponents, strict=True)
        return [
            (slice(start, min(start + _CHUNK, place.stop)), exponent)
            for place, exponent in (by_tensor if name == "delta" else [(slice(0, size), 0)])
            for start in range(place.start, place.stop, _CHUNK)
        ]


SumKey = tuple[int, str]  # a group, and the name of a vector
SumForm = tuple[int, ...]


class ExactSums:
    """The sums of one command to train. Threads may add."""

    def __init__(self, layout: Layout, exponents: tuple[int, ...]) -> None:
        self._fixed, self._lock = FixedPoint(layout, exponents), threading.Lock()
        self._sums: dict[SumKey, np.ndarray] = {}

    def add(self, key: SumKey, values: np.ndarray, share: float) -> None:
        with self._lock:
            total = self._sums.setdefault(key, np.zeros(values.shape, np.int64))
            self._fixed.add(total, values, key[1], share)

    def forms(self, rank: int) -> dict[SumKey, SumForm]:
        return {key: total.shape for key, total in self._sums.items()}

    def reduce(self, world: World, forms: Mapping[SumKey, SumForm]) -> None:
        for key in sorted(forms):
            world.reduce_sum(self._sums.setdefault(key, np.zeros(forms[key], np.int64)).reshape(-1))

    def values(self, group: int, factor: float = 1) -> dict[str, np.ndarray]:
        own = {name: total for (g, name), total in self._sums.items() if g == group}
        return {name: self._fixed.decode(total, name, factor) for name, total in own.items()}

    def sizes(self) -> dict[str, int]:
        return {name: total.size for (_, name), total in self._sums.items()}


def merged_forms(by_rank: Iterable[Mapping[SumKey, SumForm]]) -> dict[SumKey, SumForm]:
    return {key: form for forms in by_rank for key, form in forms.items()}
