"""The columns of rounds.csv, and the settings that name one."""

from collections.abc import Sequence
from itertools import product

from mpifed.core.errors import InputError, suggest
from mpifed.core.scores import VALIDATION
from mpifed.core.settings import Settings
from mpifed.methods import metrics
from mpifed.methods.attacks import has_goal


def score_columns(settings: Settings) -> list[str]:
    names = [*metrics.ALWAYS, *(metrics.name_of(spec) for spec in settings.metrics)]
    splits = ["test", "val"] if settings.holdout else ["test"]
    spread = (
        product(("accuracy", "loss"), ("mean", "worst_tenth", "std")) if settings.holdout else ()
    )
    return [
        *("train_loss", "train_accuracy"),
        *(f"{split}_{name}" for split in splits for name in names),
        *(f"client_{metric}_{figure}" for metric, figure in spread),
        *["attack_success"] * has_goal(settings.attack),
    ]


def round_columns(settings: Settings, own: Sequence[str]) -> list[str]:
    """`own` are those of the steps and of the algorithm."""
    scores = score_columns(settings)
    fixed = ["seconds", "eval_seconds", "bytes_down", "bytes_up", "diverged", "lr"]
    fixed += ["dropped"] if settings.client_dropout else []
    fixed += ["edge_bytes_down", "edge_bytes_up"] if settings.edges > 1 else []
    return ["round", "clients", "examples", *scores[:4], *fixed, *scores[4:], *own]


def edge_columns(settings: Settings) -> list[str]:
    tests = (column for column in score_columns(settings) if column.startswith("test_"))
    return ["round", "edge", "clients", "examples", *tests]


def check_columns(settings: Settings, task: str | None = None, is_final: bool = False) -> None:
    """Check --stop-at and --keep-best; once the data is known, against its task too.

    Until the check `is_final`, a model of the user's may still bring compiled metrics.
    """
    may_come = ("test_", "val_") if settings.holdout else ("test_",)
    is_open = not is_final and settings.model and not settings.model.is_built_in
    known = [c for c in score_columns(settings) if task != "regression" or "accuracy" not in c]
    target = settings.stop_at
    for flag, column in (
        ("--stop-at", target and target.column),
        ("--keep-best", settings.keep_best),
    ):
        if column and column not in known and not (is_open and column.startswith(may_come)):
            hint = suggest(column, known)
            if column.startswith(VALIDATION) and not settings.holdout:
                hint = "Validation scores need --holdout."
            elif (metric := column.partition("_")[2]) in metrics.METRICS.entries:
                hint = f"Add --metrics {metric}."
            raise InputError(f"{flag}: there is no score {column!r}. {hint}")
        if column and settings.eval_every == 0 and not column.startswith("train_"):
            raise InputError(f"{flag} {column} needs evaluations, but --eval-every is 0.")
