"""A stored run's Keras model, loaded to predict and to be explained."""

from pathlib import Path
from typing import Any

import keras

from mpifed.core.errors import InputError, one_line
from mpifed.core.layout import Weights
from mpifed.core.protocols import Problem
from mpifed.core.specs import Spec
from mpifed.engine.attribution import Attribution
from mpifed.engine.keras import models
from mpifed.engine.keras.attribution import attribution_of
from mpifed.engine.keras.objective import Objective


class StoredKerasModel:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def load(self, file: Path, custom_objects: dict[str, Any] | None, trust_code: bool) -> Any:
        try:
            return models.load_model(file, custom_objects, trust_code)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"cannot load {file}. For layers of your own, pass trust_code=True or "
                f"custom_objects. ({one_line(error)})"
            ) from error

    def build(self, spec: Spec) -> keras.Model:
        model = models.build_model(spec, self._problem)
        if not model.built:
            model(self._problem.sample.x)
        return model

    def set_weights(self, model: keras.Model, weights: Weights) -> None:
        models.set_weights(model, weights.arrays())

    def predictor(self, model: keras.Model) -> Objective:
        return Objective(model, self._problem)

    def attribution(self, model: keras.Model, problem: Problem) -> Attribution:
        return attribution_of(model, problem)
