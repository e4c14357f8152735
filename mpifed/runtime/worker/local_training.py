"""A rank's share of one order to train: its blocks of clients, added into fixed-point sums."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import ParamSpec, TypeVar

import numpy as np

from mpifed.core.errors import blaming_client
from mpifed.core.protocols import ClientReport, GradientCorrection, LocalResult, LocalWork
from mpifed.data.batches import Batcher
from mpifed.methods.views import State
from mpifed.results import folder as names
from mpifed.results import weight_files
from mpifed.runtime.common.client_state import StateShard, WorkerStates
from mpifed.runtime.common.evaluation import ClientScore
from mpifed.runtime.common.exact_sum import FixedPoint
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import Arrays, SumKey, Train, TrainReport, check_alike
from mpifed.runtime.common.stopwatch import Phase
from mpifed.runtime.steps.attacker import LocalAttacker
from mpifed.runtime.steps.compression import transmit
from mpifed.runtime.worker.client import ALONE, LocalClient

P = ParamSpec("P")
T = TypeVar("T")

_UNTRAINED = LocalResult(math.nan, math.nan, math.nan, 0.0, False)


class LocalRound:
    """`train_blocks` may be called from several threads at once."""

    def __init__(
        self,
        job: Job,
        order: Train,
        arrays: Arrays,
        parcel: StateShard,
        batcher: Batcher,
        test: Callable[[int, str, np.ndarray], list[ClientScore]],
    ) -> None:
        self._job, self._order, self._arrays = job, order, arrays
        self._batcher, self._test = replace(batcher, timed=partial(self._timed, "reading")), test
        self._fixed = FixedPoint(job.start.layout, order.exponents)
        self._tray = WorkerStates(parcel, job.folder, f"round-{order.number:05d}-step{order.step}")
        self._shared = {
            k.removeprefix("shared "): a for k, a in arrays.items() if k.startswith("shared ")
        }
        for array in self._shared.values():
            array.flags.writeable = False  # all this rank's clients see the same one
        self._group_sizes = np.bincount(order.plan.groups)
        self._lock, self._testing = threading.Lock(), threading.local()
        self._has_links = bool(job.method.compressor) or order.clip is not None
        self._timing = threading.Lock()
        self.report = TrainReport(states=self._tray.changed)
        self.sums: dict[SumKey, np.ndarray] = {}
        self.seconds: dict[Phase, float] = defaultdict(float)  # of the blocks, apart from training
        self.rows: dict[int, np.ndarray] = {}  # the updates to gather, by place in the cohort

    def tasks(self, threads: int, most: int) -> list[list[slice]]:
        """This rank's blocks. Lone clients that the trainer can take together share a task."""
        plan, tasks = self._order.plan, list[list[slice]]()

        def kind(block: slice) -> int | None:
            can_share = block.stop - block.start == 1 and self._is_plain(block)
            return int(plan.groups[block.start]) if can_share else None

        for group, alike in groupby(plan.blocks_of(self._job.world.rank), kind):
            blocks = list(alike)
            turns = math.ceil(len(blocks) / (threads * most))
            size = 1 if group is None else math.ceil(len(blocks) / (threads * turns))
            tasks += [blocks[first : first + size] for first in range(0, len(blocks), size)]
        return tasks

    def train_blocks(self, blocks: list[slice]) -> None:
        job, plan, began = self._job, self._order.plan, time.perf_counter()
        self._testing.seconds = 0.0
        group = int(plan.groups[blocks[0].start])
        places = [place for block in blocks for place in range(block.start, block.stop)]
        columns = (column[places].tolist() for column in (plan.turns, plan.cohort, plan.shares))
        works = list(map(self._batcher.work, *columns))
        if self._is_plain(blocks[0]) and self._has_links:
            results = list(self._train_for_links(group, places, works))
        elif self._is_plain(blocks[0]):
            by_block = [works] if len(blocks) == 1 else [[work] for work in works]
            results = self._train_together(group, places, by_block)
        else:
            results = [self._train_one(group, *pair) for pair in zip(places, works, strict=True)]

        seconds = time.perf_counter() - began - self._testing.seconds
        a_step = seconds / sum(len(work.batch_sizes) for work in works)
        with self._lock:
            self.report.test_seconds += self._testing.seconds
            for work, result in zip(works, results, strict=True):
                role = "honest" if self._order.alone else job.contest.role(work.client)
                examples, took = int(job.data.sizes[work.client]), a_step * len(work.batch_sizes)
                self.report.clients.append(
                    ClientReport(work.client, group, examples, *result, took, role)
                )

    def _is_plain(self, block: slice) -> bool:
        """Whether the trainer can train and add up the block with no help."""
        has_attacker = self._job.contest.is_attacker[self._order.plan.cohort[block]].any()
        return self._job.method.treats_clients_alike and not self._order.alone and not has_attacker

    def _train_together(
        self, group: int, places: list[int], blocks: list[list[LocalWork]]
    ) -> list[LocalResult]:
        job, start, coming = self._job, self._arrays[f"start {group}"], iter(places)
        assert job.trainer is not None

        def look_at(client: int, trained: np.ndarray) -> None:
            self._look_at(next(coming), trained, trained - start)

        is_shown = not self._order.shown.isdisjoint(places)
        is_seen = is_shown or job.settings.save_updates or job.settings.eval_clients
        trained = job.trainer.train(
            start,
            blocks,
            self._order.lr,
            self._fixed.limits,
            job.pull_towards(start),
            look_at if is_seen else None,
        )
        for total, _ in trained:
            self._add(group, "delta", total, 1)
        results = [result for _, own in trained for result in own]
        for place, result in zip(places, results, strict=True):
            if result.diverged:
                self.rows.pop(place, None)
        return results

    def _train_for_links(
        self, group: int, places: list[int], works: list[LocalWork]
    ) -> Iterator[LocalResult]:
        """Each client is a block of its own, since the links need its very update."""
        trainer, start = self._job.trainer, self._arrays[f"start {group}"]
        assert trainer is not None
        terms = self._order.lr, self._fixed.limits, self._job.pull_towards(start)
        for first in range(0, len(works), trainer.blocks_at_once):
            some = slice(first, first + trainer.blocks_at_once)
            trained = trainer.train(start, [[w._replace(share=1.0)] for w in works[some]], *terms)
            for place, work, (delta, [result]) in zip(
                places[some], works[some], trained, strict=True
            ):
                with blaming_client(work.client):
                    state = self._tray.take(work.client)
                    if not result.diverged:
                        result = self._deliver(
                            place, {"delta": delta}, state, result, start + delta
                        )
                    if not result.diverged:
                        self._tray.put(work.client, state)
                yield result

    def _train_one(self, group: int, place: int, work: LocalWork) -> LocalResult:
        start, order = self._arrays[f"start {group}"], self._order
        with blaming_client(work.client):
            client = LocalClient(
                self._job,
                work,
                order.lr,
                self._fixed,
                int(self._group_sizes[group]),
                start,
                self._arrays.get("first"),
                self._shared,
                self._tray.take(work.client),
            )
            if order.alone:
                result = client.train_own(ALONE, GradientCorrection())
            elif (result := self._send(place, client)).diverged:
                return result  # its state stays as it was
            self._tray.put(work.client, client.kept | client.state)
        return result

    def _send(self, place: int, client: LocalClient) -> LocalResult:
        """The start of a client's chain: it trains, or attacks."""
        job, attacker = self._job, None
        if job.contest.is_attacker[client.id]:
            attacker = LocalAttacker(job, self._order, place, client, self._batcher, self._arrays)
        vectors = client.pack(attacker.message() if attacker else client.message())
        result, trained = client.result or _UNTRAINED, client.trained
        if vectors is None:
            return result._replace(diverged=True)
        if attacker:
            trained = attacker.model(client.weights + vectors["delta"][: len(client.weights)])
            if attacker.goal and place in self._order.witnesses:
                if attacker.unboosted is not None:
                    unboosted = attacker.model(client.weights + attacker.unboosted)
                    self._score(client.id, "unboosted", unboosted)
                self._score(client.id, "boosted", trained)
            result = result._replace(update_size=job.start.layout.sizes_of(vectors["delta"])[1])
        return self._deliver(place, vectors, client.kept, result, trained)

    def _deliver(
        self,
        place: int,
        vectors: dict[str, np.ndarray],
        state: State,
        result: LocalResult,
        trained: np.ndarray,
    ) -> LocalResult:
        """The rest of the chain: compress, clip, and add to the sums."""
        job, plan = self._job, self._order.plan
        group, turn, client = (
            int(column[place]) for column in (plan.groups, plan.turns, plan.cohort)
        )
        delta, bytes_up, fits = transmit(
            job, vectors["delta"], state, turn, client, self._order.clip
        )
        if job.method.compressor and not self._fixed.admits({"delta": delta}):
            return result._replace(diverged=True, bytes_up=bytes_up)
        for name, vector in (vectors | {"delta": delta}).items():
            self._add(group, name, vector, float(plan.shares[place]))
        if job.contest.is_on:  # to compare the roles, the norm is of what was sent
            result = result._replace(update_norm=job.start.layout.sizes_of(delta)[0])
        self._look_at(place, trained, delta)
        return result._replace(bytes_up=bytes_up, fits_clip=fits)

    def _add(self, group: int, name: str, values: np.ndarray, share: float) -> None:
        if name == "delta" and self._job.contest.replaces_sum:
            return
        with self._lock:
            if (group, name) not in self.sums:
                self.sums[group, name] = self._job.sums.zeros((group, name), values.shape)
                self.report.shapes[group, name] = values.shape
            check_alike(name, self.sums[group, name].shape, values.shape)
            self._timed("summing", self._fixed.add)(self.sums[group, name], values, name, share)

    def _look_at(self, place: int, trained: np.ndarray, update: np.ndarray) -> None:
        job, client = self._job, int(self._order.plan.cohort[place])
        if place in self._order.shown:
            self.rows[place] = update
        if job.settings.save_updates and not job.contest.replaces_sum:
            with self._lock:
                save_update(job, self._order.number, client, update)
        if job.settings.eval_clients:
            self._score(client, "trained", trained)

    def _timed(self, phase: Phase, function: Callable[P, T]) -> Callable[P, T]:
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            took = time.perf_counter() - began
            with self._timing:
                self.seconds[phase] += took
            return result

        return call

    def _score(self, client: int, model: str, flat: np.ndarray) -> None:
        began = time.perf_counter()
        self.report.tested.extend(self._test(client, model, flat))
        self._testing.seconds += time.perf_counter() - began


def save_update(job: Job, number: int, client: int, update: np.ndarray) -> None:
    """Add an update to this rank's part of the round's file."""
    part = weight_files.update_part(names.round_file(job.folder, "updates", number), job.world.rank)
    facts = {"examples": job.data.sizes[client], "role": job.contest.role(client)}
    weight_files.add_update(part, job.start.layout, client, facts, update)
