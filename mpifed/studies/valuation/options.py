"""The valuation's own settings, beside those of training."""

import dataclasses
from dataclasses import dataclass

from mpifed.core.settings import FIELDS, setting
from mpifed.core.specs import Spec


@dataclass(frozen=True, kw_only=True)
class Options:
    method: Spec | None = setting(
        "valuation",
        None,
        "by retraining: exact, loo, tmc. From one run's updates: one-round, per-round, "
        "multi-round, decayed, gtg. Leave it out to see what each would cost",
    )
    utility: str | None = setting(
        "valuation",
        None,
        "the test score to share out: accuracy, loss or a metric such as auc "
        "(default: accuracy, or loss in regression)",
    )
    source: str | None = setting("valuation", None, "value this finished run's saved updates")
    force: bool = setting("valuation", False, "run it however many trainings it takes", free=True)


# `from` cannot name a field.
OWN = {{"source": "from"}.get(f.name, f.name): f for f in dataclasses.fields(Options)}
DEFAULTS = {"name": "value", "server_trains": True}

# These only add to the records of a run's rounds, which neither retraining nor --from writes.
RECORD_FLAGS = (
    "save_weights",
    "save_updates",
    "eval_clients",
    "local_baseline",
    "keep_best",
    "detect",
    "profile",
)


def default_utility(task: str) -> str:
    return "loss" if task == "regression" else "accuracy"


def _with_default(key: str) -> dataclasses.Field:
    field = FIELDS[key]
    meaning = field.metadata["meaning"] + " (default: yes)" * (DEFAULTS[key] is True)
    changed = setting(field.metadata["group"], DEFAULTS[key], meaning, free=True)
    changed.name, changed.type = key, field.type
    return changed


ALL = OWN | FIELDS | {key: _with_default(key) for key in DEFAULTS}
