"""How a regression target is scaled for training."""

import math

from mpifed.core.settings import TargetScaling


def scale_of(mean: float, deviation: float, scaling: TargetScaling) -> tuple[float, float] | None:
    """What to subtract from a target with this mean and deviation, and what to divide it by.

    >>> scale_of(4.0, 3.0, "standardize"), scale_of(4.0, 3.0, "divide"), scale_of(4.0, 3.0, "none")
    ((4.0, 3.0), (0.0, 5.0), None)
    """
    if scaling == "divide":
        return 0.0, math.hypot(mean, deviation)
    return (mean, deviation) if scaling == "standardize" else None


def describe(scale: tuple[float, float] | None) -> str:
    if scale is None:
        return "the target is used as it stands"
    mean, deviation = scale
    how = f"standardised, less {mean:.4g} and" if mean else "only"
    return f"the target is {how} divided by {deviation:.4g}, so losses are not in its units"
