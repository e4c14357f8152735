"""Choosing the scaling of pixels and of a table's target so that it suits the user's model."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mpifed.cluster.placement import Place
from mpifed.cluster.world import World
from mpifed.core import heartbeat
from mpifed.core.errors import InputError
from mpifed.core.settings import Settings, flag, parse_values
from mpifed.data.federation import Federation
from mpifed.engine import backends
from mpifed.engine.portability import refusing_tensorflow
from mpifed.runtime.setup.trainer import device_of

_REASONS = {
    ("preprocess", "pixels:high=255"): "scales the pixels itself",
    ("preprocess", "none"): "takes whole numbers",
    ("target_scaling", "divide"): "has an output that is bounded below",
    ("target_scaling", "none"): "has an output or a loss that needs the target's own units",
}


def suited_to_model(
    world: World, requested: Settings, data: Federation, places: Sequence[Place]
) -> dict[str, Any]:
    """The settings, among those left to mpifed, whose usual value does not suit the model.

    The first worker builds the model to find out, since rank 0 loads no Keras.
    """
    if not requested.model or requested.model.is_built_in or requested.resume:
        return {}
    if not (data.store.description.encoder or _chooses_pixels(requested, data)):
        return {}
    first = next(place for place in places if place.threads)
    own = world.together(lambda: _probe(requested, data, first) if world.rank == first.rank else {})
    chosen = world.all_gather(own)[first.rank]
    for key, value in chosen.items():
        warnings.warn(f"the model {_REASONS[key, value]}, so {flag(key)} is {value}.", stacklevel=1)
    return parse_values(chosen)


def _chooses_pixels(settings: Settings, data: Federation) -> bool:
    return data.divides_pixels and not (settings.preprocess or settings.uint8_pixels)


def _probe(settings: Settings, data: Federation, place: Place) -> dict[str, str]:
    assert settings.model
    chosen: dict[str, str] = {}
    x, wants_raw_columns = data.problem.sample.x, False
    with heartbeat.slow(), refusing_tensorflow(settings.backend):
        backends.start(settings.backend, device_of(place, settings))
        from mpifed.engine.keras import probing

        trial = probing.trial_model(settings.model, data.problem, settings.seed)
        # If the model cannot run on this data, the trainer says why.
        with trial as model, suppress(Exception):
            if data.store.description.encoder:
                wants_raw_columns = not settings.preprocess and probing.centres_inputs(model, x)
                if data.has_scalable_target and not settings.target_scaling:
                    chosen["target_scaling"] = probing.target_scaling(model, x)
            elif probing.takes_integers(model, x):
                chosen["preprocess"] = "none"
            elif probing.scales_pixels(model, x):
                chosen["preprocess"] = "pixels:high=255"
    if wants_raw_columns:
        raise InputError(
            f"{settings.model} normalises its inputs as if they were in the table's units, but "
            "they come standardised, and ordered by name. Take that layer out, or give the data "
            "as arrays."
        )
    return {key: value for key, value in chosen.items() if (key, value) in _REASONS}
