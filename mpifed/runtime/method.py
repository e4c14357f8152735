"""The method of a run: its algorithm and sampler, made and checked against the other settings."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpifed.core.errors import InputError
from mpifed.core.layout import Layout
from mpifed.core.settings import Settings
from mpifed.core.user_code import blame
from mpifed.methods.algorithms import ALGORITHMS, Algorithm
from mpifed.methods.algorithms.base import has_own_client_update, has_own_round
from mpifed.methods.compression import Compressor
from mpifed.methods.samplers import SAMPLERS, Sampler
from mpifed.methods.schedules import SCHEDULES
from mpifed.runtime.plan import cohort_size

MAX_EDGE_BYTES = 8 << 30  # each rank holds a model and a sum for every edge


@dataclass(frozen=True)
class Method:
    algorithm: Algorithm
    sampler: Sampler
    schedule: Callable[[int], float]  # the factor on the rate, after so many rounds
    weighs_equally: bool
    keeps_optimizer: bool
    private: np.ndarray  # the places in the flat buffer that never leave a client
    shared_weights: np.ndarray | slice  # and the trainable ones that do
    compressor: Compressor | None

    @property
    def is_personal(self) -> bool:
        return self.algorithm.has_personal_models or bool(self.private.size)

    @property
    def treats_clients_alike(self) -> bool:
        """Whether a block of clients can be trained and added up in one compiled call."""
        return not (
            has_own_client_update(self.algorithm) or self.private.size or self.keeps_optimizer
        )


def make_algorithm(settings: Settings) -> Algorithm:
    algorithm = ALGORITHMS.make(settings.algorithm)
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"--algorithm: {settings.algorithm} is no subclass of mpifed.Algorithm.")
    return algorithm


def adapted(settings: Settings, algorithm: Algorithm, sizes: np.ndarray) -> Settings:
    """The settings as the algorithm wants them. A pair that has no meaning is refused."""
    name, sampler = settings.algorithm.name, SAMPLERS.make(settings.sampler)
    if algorithm.needs_one_server and (settings.edges > 1 or settings.edge_rounds > 1):
        raise InputError(f"{name} is defined for one server: it takes no --edges or --edge-rounds.")
    if settings.edges > len(sizes):
        raise InputError(f"--edges is {settings.edges}, but there are only {len(sizes)} clients.")
    if settings.save_updates and settings.edge_rounds > 1:
        raise InputError(
            "--save-updates keeps one update a client and round, so not --edge-rounds."
        )
    if len({algorithm.weighting, getattr(sampler, "weighting", None)} - {None}) > 1:
        raise InputError(f"{name} and the sampler {settings.sampler} weigh clients differently.")
    if (getattr(sampler, "candidates", None) or len(sizes)) < cohort_size(settings, sizes):
        raise InputError(f"{settings.sampler} has fewer candidates than the cohort has clients.")
    if settings.compress and Compressor(settings.compress).feeds_back and has_own_round(algorithm):
        raise InputError(f"{name} may train a client twice at once, so it needs feedback=false.")
    with blame(f"the algorithm {settings.algorithm}"):
        return algorithm.adapt(settings)


def make_method(settings: Settings, algorithm: Algorithm, layout: Layout) -> Method:
    if settings.edges > 1 and 12 * layout.size * settings.edges > MAX_EDGE_BYTES:
        raise InputError(f"{settings.edges} edges of this model need more than 8 GiB on each rank.")
    sampler = SAMPLERS.make(settings.sampler)
    weighting = algorithm.weighting or getattr(sampler, "weighting", None)
    with blame(f"the algorithm {settings.algorithm}"):
        places = [layout.slices[i] for i in sorted(algorithm.private(layout)) if i in layout.slices]
    private = np.concatenate([np.arange(0), *(np.arange(p.start, p.stop) for p in places)])
    cut = layout.count("trainable")
    if settings.compress and np.count_nonzero(private < cut) == cut:
        raise InputError(f"{settings.algorithm} keeps every layer private: nothing to --compress.")
    return Method(
        algorithm,
        sampler,
        SCHEDULES.make(settings.lr_schedule),
        weighting == "equal" or settings.privacy is not None,
        settings.keep_optimizer,
        private,
        np.setdiff1d(np.arange(cut), private) if private.size else slice(cut),
        Compressor(settings.compress) if settings.compress else None,
    )
