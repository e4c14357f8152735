"""Checking every cell before any runs, and finding out what each one's result will rest on."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mpifed.cluster.placement import Place
from mpifed.cluster.world import World
from mpifed.core import user_code
from mpifed.core.config import map_paths
from mpifed.core.errors import InputError, naming, suggest
from mpifed.core.layout import Layout
from mpifed.core.scores import VALIDATION
from mpifed.core.settings import FIELDS, Settings, plain
from mpifed.core.specs import Spec
from mpifed.engine.keras.optimizers import make_optimizer
from mpifed.methods.algorithms.base import overrides
from mpifed.results import folder as names
from mpifed.results import provenance, weight_files
from mpifed.runtime.common.method import make_method
from mpifed.runtime.records.columns import score_columns
from mpifed.runtime.setup import initial_weights, preflight
from mpifed.runtime.setup.resolve import ResolvedRun
from mpifed.runtime.setup.settings import checked_settings
from mpifed.runtime.setup.trainer import make_trainer, resolve_engine
from mpifed.studies.sweep.axes import INCIDENTAL
from mpifed.studies.sweep.grid import Cell, Grid

_SHAPING = ("model", "preprocess", "precision", "init_weights")  # what a model is built from


class Digests(NamedTuple):
    own: str  # of a cell's settings, the user's code and the data
    at_default_precision: str  # the same without --precision float32


class Checked(NamedTuple):
    digests: Digests
    code: dict[str, str]
    validation_scores: list[str]  # the likeliest one to choose by comes first
    is_personal: bool


def check_settings(grid: Grid) -> None:
    """What needs no data, so that a slip in the last cell shows at once."""
    for cell in grid.cells:
        with naming(f"in the cell {cell}"):
            if checked_settings(cell.given).clients == "workers":
                raise InputError("clients must be a number here, as cells share the workers.")


def check_data(cell: Cell) -> Checked:
    with _checking(cell) as (requested, training):
        code = provenance.fingerprint_code(requested)
        is_float32 = requested.precision == "float32"
        default = dataclasses.replace(requested, precision="auto") if is_float32 else requested
        digests = Digests(
            *(_digest(s, code, training.data.fingerprint) for s in (requested, default))
        )
        algorithm = training.strategy.algorithm
        is_personal = algorithm.has_personal_models or overrides(algorithm, "private")
        return Checked(digests, code, _validation_scores(training), is_personal)


class ModelChecker:
    """It builds each distinct model once, and traces none."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._layouts: dict[str, Layout] = {}

    def __call__(self, cell: Cell) -> None:
        with _checking(cell) as (_, training):
            settings, data, strategy = training.settings, training.data, training.strategy
            key = repr([data.store.fingerprint, *(getattr(settings, key) for key in _SHAPING)])
            if key not in self._layouts:
                settings = dataclasses.replace(settings, **resolve_engine(settings, [self._place]))
                trainer = make_trainer(settings, strategy.algorithm, data, self._place, 1)
                file = initial_weights.own_weights_file(settings)
                stored = weight_files.read_weights(file)[0] if file else None
                self._layouts[key] = initial_weights.share(World(), 0, trainer, stored).layout
            make_optimizer(settings.optimizer, settings.base_lr)
            make_method(settings, strategy, self._layouts[key])


def score_to_choose_by(grid: Grid, checked: list[Checked]) -> str | None:
    """The one that the file names, or else the likeliest of those that all cells have."""
    for cell, own in zip(grid.cells, checked, strict=True):
        if grid.best_by and grid.best_by not in own.validation_scores:
            hint = suggest(grid.best_by, own.validation_scores) or "It needs a holdout."
            raise InputError(f"best_by: the cell {cell} has no score {grid.best_by}. {hint}")
    shared = set.intersection(*(set(own.validation_scores) for own in checked))
    scores = [score for score in checked[0].validation_scores if score in shared]
    if any(own.is_personal for own in checked):  # val_* would be of the global model alone
        scores = [score for score in scores if score.startswith("client_")]
    return grid.best_by or next(iter(scores), None)


@contextmanager
def _checking(cell: Cell) -> Iterator[tuple[Settings, ResolvedRun]]:
    with naming(f"in the cell {cell}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the run itself notes them
        user_code.forget()
        requested = checked_settings(cell.given)
        yield requested, preflight.training_on(requested, ranks=1)


def _validation_scores(training: ResolvedRun) -> list[str]:
    settings, regresses = training.settings, training.data.train.head.task == "regression"
    scores = [
        column
        for column in score_columns(settings)
        if column.startswith(VALIDATION) and not (regresses and "accuracy" in column)
    ]
    return sorted(scores, key=lambda s: (s != settings.keep_best, s != "val_accuracy"))


def _digest(settings: Settings, code: dict[str, str], data: str) -> str:
    """Files count by content, so a project can move. Defaults do not, so settings can be added."""
    data_seed = None if settings.data_seed == settings.seed else settings.data_seed
    settings = dataclasses.replace(settings, data_seed=data_seed).map_specs(_spelled_one_way)
    own = {
        key: value
        for key, field in FIELDS.items()
        if key not in INCIDENTAL and (value := getattr(settings, key)) != field.default
    }
    facts: dict[str, Any] = {k: plain(v) for k, v in map_paths(own, lambda p: Path(p).name).items()}
    if settings.init_weights:
        facts["init_weights"] = _weights_digest(Path(settings.init_weights))
    return hashlib.sha256(json.dumps([facts, code, data], sort_keys=True).encode()).hexdigest()[:12]


def _spelled_one_way(_key: str, spec: Spec) -> Spec:
    """To the user's own code, 1 and 1.0 may differ."""
    params = {
        key: int(value)
        if spec.is_built_in and isinstance(value, float) and value.is_integer()
        else value
        for key, value in sorted(spec.params.items())
    }
    return dataclasses.replace(spec, params=params)


def _weights_digest(path: Path) -> str:
    if path.is_dir():
        return names.read_manifest(path)["weights_sha256"]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
