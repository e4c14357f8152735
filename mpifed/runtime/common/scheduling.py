"""The plan of a round: its cohort, cut into blocks, dealt to the ranks."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpifed.core.errors import InputError
from mpifed.core.settings import Settings
from mpifed.methods.views import Group

_MAX_BLOCK_STEPS = 64
_BLOCKS_WANTED = 16  # a small cohort is cut finer, so that several ranks still have work


@dataclass(frozen=True)
class Plan:
    """Block b is the clients from bounds[b] up to bounds[b + 1]; rank owners[b] trains it."""

    cohort: np.ndarray
    groups: np.ndarray  # like the next two, one for each entry of the cohort
    turns: np.ndarray
    shares: np.ndarray
    bounds: np.ndarray
    owners: np.ndarray
    costs: np.ndarray

    def blocks_of(self, rank: int) -> list[slice]:
        """A rank's blocks, the costliest first."""
        own = sorted(np.flatnonzero(self.owners == rank), key=lambda block: -self.costs[block])
        return [slice(self.bounds[block], self.bounds[block + 1]) for block in own]


def cohort_size(settings: Settings, sizes: np.ndarray) -> int:
    if (settings.clients_per_round or 0) > len(sizes):
        raise InputError(
            f"--clients-per-round is {settings.clients_per_round}, but there are only "
            f"{len(sizes)} clients."
        )
    # The nudge keeps 0.29 × 100 from coming out as 28.
    by_fraction = max(1, int((settings.client_fraction or 1) * len(sizes) + 1e-9))
    return min(settings.clients_per_round or by_fraction, int(np.count_nonzero(sizes)))


def pinned(plan: Plan, workers: Sequence[int], may_cut: bool) -> Plan:
    """The plan with client k on worker k. Cutting a block that is added as one changes the bits."""
    bounds = np.arange(len(plan.cohort) + 1) if may_cut else plan.bounds
    owners = np.array(workers)[plan.cohort[bounds[:-1]]]
    return replace(plan, bounds=bounds, owners=owners, costs=np.diff(bounds))


def make_plan(
    groups: Sequence[Group], weights: np.ndarray, steps: np.ndarray, threads: Mapping[int, int]
) -> Plan:
    """`weights` and `steps` are for all groups' clients in turn; `threads` is by rank."""
    counts = [len(group.clients) for group in groups]
    group_of = np.repeat(np.arange(len(groups)), counts)
    bounds = np.union1d(cut_blocks(steps), np.cumsum(counts))
    costs = np.add.reduceat(steps, bounds[:-1])
    return Plan(
        cohort=np.concatenate([group.clients for group in groups]),
        groups=group_of,
        turns=np.concatenate([group.turns for group in groups]),
        shares=weights / np.bincount(group_of, weights)[group_of],
        bounds=bounds,
        owners=deal(costs, threads),
        costs=costs,
    )


def cut_blocks(steps: np.ndarray) -> np.ndarray:
    """Group neighbours with few steps. The cut sets the order of additions, so it ignores ranks.

    >>> cut_blocks(np.array([1, 1, 90, 2, 2, 2, 2]))
    array([0, 2, 3, 6, 7])
    """
    limit = min(_MAX_BLOCK_STEPS, int(steps.sum()) // _BLOCKS_WANTED)
    bounds, filled = [0], 0
    for position, count in enumerate(steps.tolist()):
        if filled and filled + count > limit:
            bounds.append(position)
            filled = 0
        filled += count
    return np.array([*bounds, len(steps)])


def deal(costs: np.ndarray, threads: Mapping[int, int]) -> np.ndarray:
    """Give each task, the costliest first, to the rank of the thread with the least work.

    >>> deal(np.array([2, 9, 3, 4]), {1: 1, 2: 1})
    array([2, 1, 2, 2])
    """
    loads = sorted((0, thread, rank) for rank, n in threads.items() for thread in range(n))
    owners = np.empty(len(costs), int)
    for task in np.argsort(-costs, kind="stable"):
        load, thread, rank = loads[0]
        owners[task] = rank
        heapq.heapreplace(loads, (load + int(costs[task]), thread, rank))
    return owners
