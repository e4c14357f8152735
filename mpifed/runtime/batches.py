"""The batches that a client trains on in a round."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpifed.core.protocols import Batch, LocalWork
from mpifed.core.settings import Settings
from mpifed.core.streams import stream
from mpifed.core.trees import row_count, take
from mpifed.data.federation import Federation


def batch_sizes(settings: Settings, sizes: np.ndarray) -> np.ndarray:
    """The size of a full batch, for clients of these sizes."""
    return np.minimum(sizes, settings.batch_size) if settings.batch_size else sizes


def step_counts(settings: Settings, sizes: np.ndarray) -> np.ndarray:
    if settings.local_steps:
        return np.full(len(sizes), settings.local_steps)
    return (settings.epochs or 1) * -(-sizes // batch_sizes(settings, sizes))


def stretch_of(local_steps: int, epoch_steps: int | None, turn: int) -> tuple[int, int]:
    """The steps before a turn, and its own, if a turn also ends with each epoch.

    >>> [stretch_of(6, 8, turn) for turn in (1, 2, 3)]
    [(0, 6), (6, 2), (8, 6)]
    """
    epoch_steps = epoch_steps or local_steps
    epochs, index = divmod(turn - 1, -(-epoch_steps // local_steps))
    within = index * local_steps
    return epochs * epoch_steps + within, min(local_steps, epoch_steps - within)


@dataclass(frozen=True)
class Batcher:
    settings: Settings
    data: Federation
    before_read: Callable[[], None] = lambda: None  # may raise, to give the round up

    def work(
        self,
        turn: int,
        client: int,
        share: float,
        *,
        epochs: int | None = None,
        extra: Batch | None = None,
    ) -> LocalWork:
        """A client reads an endless series of shuffled passes over its shard, a stretch a turn.

        With epochs, each pass ends in its own short batch. With a number of steps, all batches
        are full, and the next turn goes on where this one ends. `extra` rows join the shard.
        """
        settings, own = self.settings, int(self.data.sizes[client])
        full, size = (
            min(own, settings.batch_size or own),
            own + (row_count(extra.x) if extra else 0),
        )
        if settings.local_steps and not epochs:
            steps_before, steps = stretch_of(settings.local_steps, settings.epoch_steps, turn)
            sizes, before = np.full(steps, full), steps_before * full
        else:
            sizes = np.minimum(full, np.arange(size, 0, -full))
            sizes = np.tile(sizes, epochs or settings.epochs or 1)
            before = (turn - 1) * int(sizes.sum())

        def fetch(positions: np.ndarray, first: int) -> Batch:
            batch = self.data.train_batch(client, np.minimum(positions, own - 1), turn, first)
            return _with_extra(batch, extra, positions - own) if extra else batch

        return self._series(client, share, turn, size, before, sizes, fetch)

    def root_work(self, turn: int, rows: int, steps: int) -> LocalWork:
        """The server's own training, on clean rows that are drawn once for the run."""
        settings, every_row = self.settings, self.data.split.rows
        root = stream(settings.seed, "root").choice(every_row, min(rows, len(every_row)), False)
        full = min(len(root), int(batch_sizes(settings, self.data.sizes).max()))

        def fetch(positions: np.ndarray, _: int) -> Batch:
            return self.data.clean_batch(root[positions])

        before, sizes = (turn - 1) * steps * full, np.full(steps, full)
        return self._series(len(self.data.sizes), 1.0, turn, len(root), before, sizes, fetch)

    def _series(
        self,
        client: int,
        share: float,
        turn: int,
        size: int,
        before: int,  # the examples read in earlier turns
        sizes: np.ndarray,
        fetch: Callable[[np.ndarray, int], Batch],
    ) -> LocalWork:
        bounds = before + np.concatenate([[0], np.cumsum(sizes)])

        @functools.lru_cache(maxsize=1)
        def shuffled(index: int) -> np.ndarray:
            return stream(self.settings.seed, "shuffle", client, index).permutation(size)

        def read(first_step: int, stop_step: int) -> Batch:
            self.before_read()
            first, stop = int(bounds[first_step]), int(bounds[stop_step])
            passes = range(first // size, (stop - 1) // size + 1)
            parts = [shuffled(i)[max(first - i * size, 0) : stop - i * size] for i in passes]
            return fetch(np.concatenate(parts), first)

        seed = int(stream(self.settings.seed, "model", turn, client).integers(2**30))
        return LocalWork(client, share, seed, sizes, read)


def _with_extra(batch: Batch, extra: Batch, rows: np.ndarray) -> Batch:
    """The batch, with these of the extra rows in the places where `rows` is not negative."""
    chosen = np.where(rows < 0, np.arange(len(rows)), len(rows) + rows)
    return Batch(*(take(part, chosen) for part in Batch.joined([batch, extra])))
