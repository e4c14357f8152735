"""The figures of `mpifed value`."""

from collections.abc import Iterator

from mpifed.report.style import Picture
from mpifed.results.reader import StoredRun


def pictures(run: StoredRun, label: str) -> Iterator[Picture]:
    yield from ()
