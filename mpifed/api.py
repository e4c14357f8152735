"""The Python interface: `run`, `load_run` and `load_sweep`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpifed.core.errors import InputError, one_line
from mpifed.core.protocols import Batch, Head, Problem
from mpifed.core.scores import VALIDATION
from mpifed.core.settings import overlay, parse_values
from mpifed.core.specs import Spec
from mpifed.core.trees import Tree, from_json, map_tree, row_count, take
from mpifed.engine import backends
from mpifed.methods.algorithms import Algorithm as Algorithm
from mpifed.results import checkpoints, provenance
from mpifed.results import folder as names
from mpifed.results.reader import StoredRun
from mpifed.results.stored_config import read_settings
from mpifed.results.sweep import StoredSweep

if TYPE_CHECKING:
    import keras

_PREDICT_ROWS = 256


class Run(StoredRun):
    """A results folder."""

    def model(
        self,
        *,
        trust_code: bool = False,
        custom_objects: dict[str, Any] | None = None,
        last: bool = False,
    ) -> "keras.Model":
        """The Keras model of the round that --keep-best chose by validation, else of the `last`.

        A model with layers of your own needs their classes: pass them in `custom_objects`, or set
        `trust_code` to run the copy of your model's file that the folder keeps.
        """
        self._need_keras_model()
        backends.start_to_predict(self.settings["backend"])
        from mpifed.engine.keras import models

        saved, is_code = self.path / names.MODEL, bool(Spec.parse(self.settings["model"]).file)
        if saved.exists() and not (trust_code and is_code):
            try:
                model = models.load_model(saved, custom_objects, trust_code)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"cannot load {saved}. For layers of your own, pass trust_code=True or "
                    f"custom_objects. ({one_line(error)})"
                ) from error
        else:
            problem = self._problem()
            model = models.build_model(self._spec("model", trust_code), problem)
            if not model.built:
                model(problem.sample.x)
        models.set_weights(model, self.weights() if last else self._chosen_weights())
        return model

    def predict(
        self,
        rows: Any,
        *,
        model: "keras.Model | None" = None,
        trust_code: bool = False,
        last: bool = False,
    ) -> np.ndarray:
        """Predict for new data, prepared as the run's own was.

        `rows` is a DataFrame or a file after a run on a table, else arrays like the stored ones.
        Gives the probability of class 1 for two classes, a row of probabilities for more, or the
        regressed values in the target's units. `model` takes the place of the run's own.
        """
        self._need_keras_model()
        from mpifed.data import new_inputs, transforms

        spec, x = self._spec("preprocess", trust_code), self._encoded(rows)
        if described := self.info["data"]["inputs"]:
            x = new_inputs.conform(x, described, spec.name if spec.is_built_in else "")
        backends.start_to_predict(self.settings["backend"])  # slow, so only after the checks
        from mpifed.engine.keras.objective import Objective

        x, preprocess = map_tree(np.asarray, x), transforms.PREPROCESSORS.make(spec)
        objective = Objective(
            model or self.model(trust_code=trust_code, last=last), self._problem()
        )
        parts = (
            take(x, slice(i, i + _PREDICT_ROWS)) for i in range(0, row_count(x), _PREDICT_ROWS)
        )
        predicted = [objective.predict(transforms.for_model(preprocess(part))) for part in parts]
        mean, deviation = self.info["data"]["target_scale"] or (0, 1)
        return np.concatenate(predicted or [np.ones(0)]) * deviation + mean

    def _chosen_weights(self) -> list[np.ndarray]:
        """Those of the round whose scores stand for the run."""
        if not (self.settings.get("keep_best") or "").startswith(VALIDATION):
            return self.weights()
        stored = checkpoints.read(self.path)[0]
        flat = stored.part("run").get("best", stored.weights.flat)
        return dataclasses.replace(stored.weights, flat=flat).arrays()

    def _need_keras_model(self) -> None:
        if (kind := self.info["kind"]) in ("value", "vertical"):
            instead = "values" if kind == "value" else "coefficients"
            raise InputError(f"`mpifed {kind}` leaves no Keras model; see this run's `{instead}`.")

    def _encoded(self, rows: Any) -> Tree:
        path = self.path / names.ENCODER
        if not path.exists():
            return rows
        from mpifed.data.tables.encoder import encode

        return encode(json.loads(path.read_bytes()), rows)

    def _spec(self, key: str, trust_code: bool) -> Spec:
        spec = Spec.parse(self.settings[key])
        if spec.file and not trust_code:
            raise InputError(f"its {key} comes from {spec.file}; pass trust_code=True to run that.")
        return provenance.copy_of(spec, self.path, key)

    def _problem(self) -> Problem:
        data = self.info["data"]
        heads = map_tree(lambda fields: Head(*fields), from_json(data["heads"]))
        x, y = (
            map_tree(lambda form: np.ones((2, *form[1:]), form[0]), from_json(data[part]))
            for part in "xy"
        )
        return Problem(data["name"], heads, Batch(x, y))


class Sweep(StoredSweep):
    """The folder of `mpifed sweep`."""

    def _open(self, folder: Path) -> Run:
        return Run(folder)


def run(config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train, and return the results. Under `mpirun`, every rank makes this call.

    The keywords are the flags of `mpifed train`, with underscores; they win over the TOML file
    `config`. Where a flag takes a spec, the object itself will do, such as a Keras model.
    """
    from mpifed.cluster.world import World
    from mpifed.runtime.run import federate

    world = World.connect()
    given = world.together(
        lambda: overlay(read_settings(config) if config else {}, parse_values(settings))
    )
    return Run(federate(world, given))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a results folder. This loads neither Keras nor MPI."""
    return Run(path)


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Open a sweep's folder. This loads neither Keras nor MPI."""
    return Sweep(path)
