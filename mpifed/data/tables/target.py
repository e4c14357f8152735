"""The label column: which task it sets, and its values as a model takes them."""

import re
from dataclasses import dataclass

import numpy as np

from mpifed.core.errors import InputError
from mpifed.core.protocols import Task
from mpifed.data.tables import names, numbers
from mpifed.data.tables.roles import Roles
from mpifed.data.tables.table import Table

MAX_CLASSES = 10_000

# Only the pairs that the alphabet would get wrong need to be here.
_NEGATIVE = re.compile(r"no|n|false|neg|negative|-|normal|control|healthy|(no|not)[ _-].*|non.*")
_POSITIVE = re.compile(r"yes|y|true|pos|positive|\+|case|ja|da|(>|>=|≥) ?\d.*")


@dataclass(frozen=True)
class Target:
    task: Task
    values: np.ndarray  # classes from 0, or numbers as they were
    class_names: list[str] | None
    notes: list[str]


def unlabelled(table: Table, roles: Roles) -> np.ndarray:
    if roles.label is None:
        return np.zeros(len(table), bool)
    if (values := _numbers(table, roles, roles.label)) is not None:
        return np.isnan(values)
    return roles.categories(table, roles.label).absent


def read(table: Table, roles: Roles, task: Task | None) -> Target:
    if (label := roles.label) is None:
        return Target("classification", np.zeros(len(table), np.int32), None, [])
    values = _numbers(table, roles, label)
    if task == "regression" and values is None:
        raise InputError(f"--task regression needs numbers, but {label!r} of {table} is text.")
    if values is None:
        classes, codes, notes = _classes_of_words(table, roles, label)
        count = len(classes)
    else:
        distinct, codes = np.unique(values, return_inverse=True)
        count, notes = len(distinct), []
        classes = [f"{value:.15g}" for value in distinct[:MAX_CLASSES]]
    if count == 1:
        raise InputError(f"{table}: the label {label!r} is always {classes[0]!r}. Choose another.")

    if values is not None and (task == "regression" or (task is None and count > 2)):
        note = f"regression on {label!r}"
        if task is None and count <= 100 and (values == values.round()).all():
            note += f" (give --task classification if its {count} values are classes)"
        return Target("regression", values, None, [note])

    if task == "binary" and count > 2:
        raise InputError(
            f"--task binary needs two values, but {label!r} of {table} has {count:,}: "
            f"{names.listing(classes, 6)}."
        )
    if count > MAX_CLASSES or count > max(20, len(table) / 2):
        raise InputError(
            f"{table}: the label {label!r} has {count:,} values in {len(table):,} rows, such as "
            f"{classes[0][:60]!r}. Those are too many classes: check --label-column and --task."
        )
    task = task or ("binary" if count == 2 else "classification")
    if task == "binary":
        notes.append(f"binary task on {label!r}: {classes[1]!r} is 1, {classes[0]!r} is 0")
    else:
        notes.append(f"classification of {label!r} into {count}: {names.listing(classes, 10)}")
    return Target(task, codes.astype(np.int32), classes, notes)


def _numbers(table: Table, roles: Roles, label: str) -> np.ndarray | None:
    if label in roles.categorical:
        return None
    return numbers.if_numeric(table, label, roles.missing)


def _classes_of_words(
    table: Table, roles: Roles, label: str
) -> tuple[list[str], np.ndarray, list[str]]:
    found = roles.categories(table, label)
    classes, codes = found.names, found.codes
    if len(classes) == 2 and _polarity(found.keys[0]) > _polarity(found.keys[1]):
        classes, codes = classes[::-1], 1 - codes
    return classes, codes, found.notes(label)


def _polarity(word: str) -> int:
    return bool(_POSITIVE.fullmatch(word.lower())) - bool(_NEGATIVE.fullmatch(word.lower()))
