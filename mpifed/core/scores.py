"""Which way a score is better, and whether a round has reached a target."""

import math
import re
from collections.abc import Mapping

from mpifed.core.settings import Target

VALIDATION = ("val_", "client_")  # how the columns begin that --holdout adds
PERSONAL = "personal_test_"  # and those of the clients' own models, under private layers

_BETTER_WHEN_LOWER = re.compile(
    r"loss|error|cost|mse|mae|std|mape|msle|entropy|hinge|poisson|divergence|cosh|false_?(pos|neg)",
    re.IGNORECASE,
)


def merit(column: str, value: float) -> float:
    """The value, signed so that more is better.

    >>> merit("val_loss", 0.3), merit("val_auc", 0.9)
    (-0.3, 0.9)
    """
    return -value if _BETTER_WHEN_LOWER.search(column) else value


def reached(target: Target | None, row: Mapping[str, float]) -> bool:
    if target is None:
        return False
    column = target.column
    return merit(column, row.get(column, math.nan)) >= merit(column, target.value)


def infinite_loss(row: Mapping[str, float]) -> str | None:
    """The first of a round's evaluated losses that is not finite."""
    losses = ("test_loss", "val_loss", f"{PERSONAL}loss", "client_loss_mean")
    return next((column for column in losses if math.isinf(row.get(column, 0))), None)
