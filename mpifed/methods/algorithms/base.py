"""The base class of all algorithms, which is FedAvg."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from mpifed.core.errors import InputError
from mpifed.core.layout import Layout
from mpifed.core.protocols import GradientRule
from mpifed.core.settings import Settings
from mpifed.methods.hierarchy import synchronous_mean
from mpifed.methods.views import Client, Mean, RoundServer, Server

Message = np.ndarray | Mapping[str, Any]


class Algorithm:
    """FedAvg (McMahan et al. 2017): add the clients' mean update to the global weights.

    A subclass overrides what differs; docs/extending.md explains each part. Every rank has its
    own instance, so whatever must last belongs in `client.state` or `server.state`.
    """

    mu: float = 0.0  # the pull of the global weights on a client's
    gradient: ClassVar[GradientRule | None] = None
    weighting: ClassVar[Literal["examples", "equal"] | None] = None  # None follows the sampler
    columns: ClassVar[tuple[str, ...]] = ()  # of rounds.csv, filled from `server.record`
    has_personal_models: ClassVar[bool] = False  # whether it calls `client.train_personal`
    needs_one_server: ClassVar[bool] = False
    sends_plain_updates: ClassVar[bool] = True  # a client's model less the one that it received

    @property
    def suits_privacy(self) -> bool:
        """Whether all that leaves a client is one update, which depends on no earlier round."""
        return not has_own_client_update(self) and not has_own_round(self)

    def start(self, server: Server) -> None:
        """Set up the server's state, before round 1."""

    def client_update(self, client: Client) -> Message:
        """What a client sends: its update, or a dict with that as "delta" and more to average."""
        return client.train(mu=self.mu) - client.weights

    def server_update(self, server: Server, mean: Mean) -> np.ndarray:
        """The new global weights."""
        return server.weights + mean.delta

    def private(self, layout: Layout) -> list[int]:
        """The tensors that each client keeps to itself, by their place in `layout.tensors`."""
        return []

    def adapt(self, settings: Settings) -> Settings:
        """The settings to run with. Raise InputError for those under which it has no meaning."""
        return settings

    def collect(self, server: RoundServer) -> Mean | None:
        """Have clients train, and give their mean; None leaves the weights as they are."""
        return synchronous_mean(server)


def overrides(algorithm: Algorithm, method: str) -> bool:
    return getattr(type(algorithm), method) is not getattr(Algorithm, method)


def has_own_client_update(algorithm: Algorithm) -> bool:
    return overrides(algorithm, "client_update")


def has_own_round(algorithm: Algorithm) -> bool:
    """Whether it replaces the synchronous round, as FedBuff does."""
    return overrides(algorithm, "collect")


def need_sgd(settings: Settings, name: str, *allowed: str) -> None:
    spec = settings.optimizer
    extras = [key for key, value in spec.params.items() if value and key not in allowed]
    if spec.name != "sgd" or spec.file or extras:
        kind = f"sgd, with {' or '.join(allowed)} at most" if allowed else "plain sgd"
        raise InputError(f"{name} is defined for {kind}, not for --optimizer {spec}.")
