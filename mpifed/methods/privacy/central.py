"""Central differential privacy: the accounting, and the noise that the server adds in a round."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpifed.core.errors import InputError
from mpifed.core.settings import Settings
from mpifed.core.streams import stream
from mpifed.methods.privacy import MECHANISMS
from mpifed.methods.privacy.accounting import Accountant
from mpifed.methods.privacy.mechanisms import FixedClipping, Randomness, SystemRandomness
from mpifed.methods.samplers import poisson_rate
from mpifed.methods.views import Mean


@dataclass(frozen=True)
class CentralDP:
    """The trusted server's part."""

    mechanism: FixedClipping
    accountant: Accountant
    cohort: float  # as expected; a sum is divided by this, whoever came
    seed: int

    @classmethod
    def of(cls, settings: Settings, sizes: np.ndarray, cohort: int) -> "CentralDP":
        assert settings.privacy is not None
        own, clients = MECHANISMS.make(settings.privacy), int(np.count_nonzero(sizes))
        rate = poisson_rate(settings, cohort, clients)
        try:
            if own.epsilon and own.horizon:
                terms = own.accountant, rate, own.epsilon, own.delta, own.horizon
                accountant = Accountant.calibrated(*terms)
            else:
                accountant = Accountant(own.accountant, rate, own.given_noise, own.delta)
            own.update_noise(accountant.noise, rate * clients)
        except InputError as error:
            raise InputError(f"--privacy: {error}") from None
        for concern in _concerns(own, clients, settings.rounds):
            warnings.warn(concern, stacklevel=1)
        return cls(own, accountant, rate * clients, settings.seed)

    def randomness(self, purpose: str, turn: int) -> Randomness:
        return SystemRandomness() if self.mechanism.secure_rng else stream(self.seed, purpose, turn)

    def release(self, mean: Mean, fits: np.ndarray, clip: float, number: int) -> tuple[Mean, float]:
        """From the mean of a round's clipped updates: what may be seen, and the next clip.

        `fits` says of each sampled client whether its update was within the clip.
        """
        own, noise, rng = self.mechanism, self.accountant.noise, self.randomness("noise", number)
        total = rng.standard_normal(len(mean.delta))
        total *= own.update_noise(noise, self.cohort) * clip
        total += np.float32(mean.clients) * mean.delta
        delta = (total / self.cohort).astype(np.float32)
        expected = max(1, round(self.cohort))  # the true counts have had no noise
        released = Mean(delta, np.zeros_like(mean.statistics), {}, expected, expected)
        return released, own.next_clip(clip, fits, noise, self.cohort, rng)

    def describe(self, rounds: int) -> dict[str, Any]:
        own, epsilon = self.accountant, self.accountant.epsilon(rounds)
        return {
            "accountant": own.kind,
            "delta": own.delta,
            "rate": own.rate,
            "noise": own.noise,
            "planned_epsilon": epsilon if math.isfinite(epsilon) else None,
        }


def _concerns(mechanism: FixedClipping, clients: int, rounds: int) -> list[str]:
    own, horizon = mechanism, mechanism.horizon or rounds
    found = {
        f"delta={own.delta:g} is not below 1/{clients:,}, so it allows a whole client's data to "
        "leak. Choose a smaller one.": own.delta >= 1 / clients,
        "secure_rng draws cohorts and noise from the operating system, so this run cannot be "
        "repeated.": own.secure_rng,
        f"the noise was calibrated for {horizon} rounds, so ε passes {own.epsilon} after "
        "those.": rounds > horizon,
    }
    return [concern for concern, holds in found.items() if holds]
