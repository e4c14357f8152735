"""A rank's own computing, spread over its threads: training clients and testing models."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from functools import partial
from typing import TypeVar

import numpy as np

from mpifed.core import heartbeat
from mpifed.core.errors import Abandoned
from mpifed.core.protocols import ClientScore
from mpifed.core.trainer import GradientCorrection, Tested, Trainer
from mpifed.data.batches import Batcher
from mpifed.runtime.common.client_state import StateShard, WorkerStates
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import Arrays, Evaluate, EvaluateClients, Train, TrainServer
from mpifed.runtime.common.scheduling import assign
from mpifed.runtime.common.stopwatch import Phase, ThreadTimer
from mpifed.runtime.worker.client import own_model
from mpifed.runtime.worker.local_training import LocalTraining
from mpifed.runtime.worker.requests import Request, train_each
from mpifed.runtime.worker.scoring import Scorer

Task = TypeVar("Task")
Result = TypeVar("Result")


class Worker:
    def __init__(self, job: Job, trainer: Trainer, stopping: threading.Event) -> None:
        self._job, self._trainer, self._stopping = job, trainer, stopping
        self._timer = ThreadTimer()
        timed = partial(self._timer.timed, "reading")
        self._batcher = Batcher(job.settings, job.data, self._go_on, timed)
        self._scorer = Scorer(job.evaluation, trainer, self._go_on)
        self._threads = job.threads[job.world.rank]
        self._pool = ThreadPoolExecutor(self._threads)
        calls = job.evaluation.calls(job.evaluation.pieces, job.lanes)
        owners = assign(np.ones(len(calls)), job.threads)
        self._own_calls = [calls[index] for index in np.flatnonzero(owners == job.world.rank)]

    def train(
        self, command: Train, arrays: Arrays, shard: StateShard
    ) -> tuple[LocalTraining, dict[Phase, float]]:
        """This rank's share, and the seconds of it that went to other things than training."""
        helpers = self._batcher, self._scorer, self._timer
        training = LocalTraining(self._job, self._trainer, command, arrays, shard, *helpers)
        tasks = training.tasks(self._threads)
        self._timer.reset()
        self._map(training.train, tasks)
        seconds = self._timer.per_thread(max(1, min(self._threads, len(tasks))))
        training.report.clients.sort()
        training.report.test_seconds = seconds.get("testing", 0.0)
        training.report.sums = training.sums.forms(self._job.world.rank)
        return training, seconds

    def train_server(self, command: TrainServer, flat: np.ndarray) -> np.ndarray:
        job = self._job
        data = self._batcher.server_data(command.turn, command.rows, command.steps)
        correction = GradientCorrection(flat[: job.layout.trainable_size], job.method.algorithm.mu)
        train = partial(train_each, self._trainer, job.layout, command.lr)
        [[reply]] = self._map(train, [[Request(data, flat, correction)]])
        return np.zeros_like(flat) if reply.result.diverged else reply.update

    def evaluate(self, command: Evaluate, flat: np.ndarray) -> dict[int, Tested]:
        """The results of this rank's pieces, by their index."""
        evaluation = self._job.evaluation
        pieces = evaluation.test_pieces if command.test_only else evaluation.pieces

        def test(call: slice) -> list[tuple[int, Tested]]:
            tested = self._scorer.test([flat] * len(pieces[call]), pieces[call])
            return list(enumerate(tested, call.start))

        own = [call for call in self._own_calls if call.start < len(pieces)]
        return {index: result for part in self._map(test, own) for index, result in part}

    def evaluate_clients(
        self, command: EvaluateClients, arrays: Arrays, shard: StateShard
    ) -> list[ClientScore]:
        job, states = self._job, WorkerStates(shard, self._job.folder, "")
        known = arrays["global"], arrays.get("first")

        def scores_of(batch: np.ndarray) -> list[ClientScore]:
            heartbeat.working_on(batch.tolist())
            own = {client: states.take(client) for client in batch.tolist()}
            return self._scorer.client_scores(
                [
                    (client, model, split, flat)
                    for model, split in command.scores
                    for client, state in own.items()
                    if (flat := own_model(job.method, model, state, *known)) is not None
                ]
            )

        firsts = job.lanes * np.flatnonzero(command.owners == job.world.rank)
        batches = [command.clients[first : first + job.lanes] for first in firsts]
        return [score for scores in self._map(scores_of, batches) for score in scores]

    def close(self, wait: bool) -> None:
        """After a failure, other threads may still be training."""
        self._pool.shutdown(wait=wait, cancel_futures=True)
        self._trainer.close()

    def _go_on(self) -> None:
        heartbeat.beat()
        if self._stopping.is_set():
            raise Abandoned

    def _map(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Always on the pool: the main thread must stay free to take a signal."""
        futures = [self._pool.submit(heartbeat.busy()(function), task) for task in tasks]
        try:
            for future in as_completed(futures):
                future.result()  # an error shows at once, not after the tasks ahead of it
        except Abandoned:
            wait([future for future in futures if not future.cancel()])
            raise
        return [future.result() for future in futures]
