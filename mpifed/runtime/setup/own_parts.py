"""The defaults that follow from the user's own model and optimiser, which a worker has to build."""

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
from mpifed.engine.keras.optimizers import own_rate
from mpifed.engine.portability import refusing_tensorflow
from mpifed.runtime.setup.trainer import device_of

_REASONS = {
    ("preprocess", "pixels:high=255"): "scales the pixels itself",
    ("preprocess", "none"): "takes whole numbers",
    ("target_scaling", "divide"): "has an output that is bounded below",
    ("target_scaling", "none"): "has an output or a loss that needs the target's own units",
}


def defaults_of_own_parts(
    world: World, requested: Settings, data: Federation, places: Sequence[Place]
) -> dict[str, Any]:
    """The optimiser's rate, and the scaling of pixels or of a target if the usual does not suit.

    Rank 0 loads no Keras, so the workers find out: all of them, so that an error names its ranks.
    """
    has_own_model = bool(requested.model and not requested.model.is_built_in)
    is_scaled = bool(data.store.description.encoder) or _chooses_pixels(requested, data)
    needs_rate = requested.lr is None and not requested.optimizer.is_built_in
    if requested.resume or not (needs_rate or (has_own_model and is_scaled)):
        return {}
    first = next(place for place in places if place.threads)

    def probe() -> dict[str, Any]:
        with heartbeat.slow(), refusing_tensorflow(requested.backend):
            backends.start(requested.backend, device_of(places[world.rank], requested))
            rate = {"lr": own_rate(requested.optimizer)} if needs_rate else {}
            return rate | (_scaling(requested, data) if has_own_model and is_scaled else {})

    own = world.together(probe if places[world.rank].threads else lambda: None)
    return parse_values(world.all_gather(own)[first.rank] or {})


def _chooses_pixels(settings: Settings, data: Federation) -> bool:
    return data.divides_pixels and not (settings.preprocess or settings.uint8_pixels)


def _scaling(settings: Settings, data: Federation) -> dict[str, str]:
    from mpifed.engine.keras import probing

    assert settings.model
    chosen: dict[str, str] = {}
    x, wants_raw_columns = data.problem.sample.x, False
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
    unusual = {key: value for key, value in chosen.items() if (key, value) in _REASONS}
    for key, value in unusual.items():
        warnings.warn(f"the model {_REASONS[key, value]}, so {flag(key)} is {value}.", stacklevel=1)
    return unusual
