"""A user's attack: a function that names what it wants to see, and gives the update to send."""

from dataclasses import dataclass

import numpy as np

from mpifed.core.calling import InjectedArguments
from mpifed.core.errors import InputError
from mpifed.methods.attacks.base import Attack, Attacker, Collusion

OFFERED = ("update", "honest", "train", "weights", "round", "client", "rng", "state")


@dataclass(frozen=True)
class OwnAttack(Attack):
    arguments: InjectedArguments

    def __post_init__(self) -> None:
        if self.colludes and (local := {"train", "state"} & set(self.arguments.names)):
            raise InputError(
                f"an attack that names honest runs on the server, so it cannot name {local.pop()}."
            )

    @property
    def colludes(self) -> bool:
        return "honest" in self.arguments.names

    @property
    def needs_rounds(self) -> bool:
        return self.colludes or "state" in self.arguments.names

    def craft(self, attacker: Attacker) -> np.ndarray:
        if self.colludes:
            wants_own = "update" in self.arguments.names
            return attacker.update() if wants_own else np.zeros_like(attacker.weights)
        known = {name: getattr(attacker, name) for name in ("weights", "round", "rng", "state")}
        known |= {"train": attacker.update, "client": attacker.id}
        return self.arguments.call(
            lambda name: attacker.update() if name == "update" else known[name]
        )

    def forge(self, updates: list[np.ndarray], plots: list[Collusion]) -> list[np.ndarray]:
        return [
            self.arguments.call((plot._asdict() | {"update": update.copy()}).get)
            for update, plot in zip(updates, plots, strict=True)
        ]
