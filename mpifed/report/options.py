"""What a user may choose about a report. The command reads this before any heavy import."""

from dataclasses import dataclass

from mpifed.core.scores import Target

FORMATS = ("png", "pdf", "svg")
X_AXES = ("rounds", "time", "bytes")


@dataclass(frozen=True)
class Options:
    x: str = "rounds"
    formats: tuple[str, ...] = FORMATS
    score: str | None = None
    target: Target | None = None
    heatmap: tuple[str, str] | None = None
