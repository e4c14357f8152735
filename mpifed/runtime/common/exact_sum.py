"""Sums in 64-bit fixed point, which come out the same in any order of addition."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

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


class SumBuffers:
    """Sums that are used again from order to order, as fresh pages cost more than the adding."""

    def __init__(self) -> None:
        self._buffers: dict[object, np.ndarray] = {}

    def zeros(self, key: object, shape: tuple[int, ...]) -> np.ndarray:
        if key not in self._buffers or self._buffers[key].shape != shape:
            self._buffers[key] = np.empty(shape, np.int64)
        self._buffers[key].fill(0)
        return self._buffers[key]
