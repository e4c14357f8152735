"""A rank's own computing, spread over its threads: training clients and testing models."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from typing import TypeVar

import numpy as np

from mpifed.core.errors import Abandoned
from mpifed.core.protocols import Trainer
from mpifed.data.batches import Batcher
from mpifed.runtime.common.client_state import StateShard, WorkerStates
from mpifed.runtime.common.evaluation import ClientScore, Piece, Tested
from mpifed.runtime.common.exact_sum import FixedPoint
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import Arrays, Evaluate, EvaluateClients, Train, TrainRoot
from mpifed.runtime.common.scheduling import deal
from mpifed.runtime.worker.client import ALONE, own_model
from mpifed.runtime.worker.local_training import LocalRound

Task = TypeVar("Task")
Result = TypeVar("Result")


class Worker:
    def __init__(self, job: Job, trainer: Trainer, stopping: threading.Event) -> None:
        self._job, self._trainer, self._stopping = job, trainer, stopping
        self._batcher = Batcher(job.settings, job.data, self._go_on)
        self._threads = job.threads[job.world.rank]
        self._pool = ThreadPoolExecutor(self._threads)
        owners = deal(np.ones(len(job.evaluation.pieces)), job.threads)
        self._own_pieces = np.flatnonzero(owners == job.world.rank).tolist()

    def train(self, order: Train, arrays: Arrays, parcel: StateShard) -> LocalRound:
        def test(client: int, model: str, flat: np.ndarray) -> list[ClientScore]:
            splits = ("test",) if model == "trained" else ("test", "attack")
            return [score for split in splits for score in self._scores(client, model, split, flat)]

        share = LocalRound(self._job, order, arrays, parcel, self._batcher, test)
        tasks = share.tasks(self._threads, self._trainer.blocks_at_once)
        self._map(share.train_blocks, tasks)
        share.report.clients.sort()
        share.seconds["testing"] = share.report.test_seconds
        for phase in share.seconds:
            share.seconds[phase] /= max(1, min(self._threads, len(tasks)))
        share.report.test_seconds = share.seconds["testing"]
        return share

    def train_root(self, order: TrainRoot, flat: np.ndarray) -> np.ndarray:
        works = [self._batcher.root_work(order.turn, order.rows, order.steps)]
        limits = FixedPoint(self._job.start.layout, order.exponents).limits
        pull = self._job.pull_towards(flat)
        train = self._trainer.train
        [[(update, _)]] = self._map(lambda w: train(flat, [[w]], order.lr, limits, pull), works)
        return update

    def evaluate(self, order: Evaluate, flat: np.ndarray) -> dict[int, Tested]:
        """The results of this rank's pieces, by their index."""
        evaluation = self._job.evaluation
        wanted = evaluation.test_pieces if order.test_only else evaluation.pieces
        own = [index for index in self._own_pieces if index < len(wanted)]
        return dict(zip(own, self._map(lambda i: self._test(flat, wanted[i]), own), strict=True))

    def evaluate_clients(
        self, order: EvaluateClients, arrays: Arrays, parcel: StateShard
    ) -> list[ClientScore]:
        tray = WorkerStates(parcel, self._job.folder, "")

        def scores_of(client: int) -> list[ClientScore]:
            state, scores = tray.take(client), []
            for model, split in order.scores:
                if model == "alone" and ALONE not in state:  # it has not taken part yet
                    continue
                flat = own_model(self._job, model, state, arrays["global"], arrays.get("first"))
                scores += self._scores(client, model, split, flat)
            return scores

        own = order.clients[order.owners == self._job.world.rank].tolist()
        return [score for scores in self._map(scores_of, own) for score in scores]

    def close(self, wait: bool) -> None:
        """After a failure, other threads may still be training."""
        self._pool.shutdown(wait=wait, cancel_futures=True)
        self._trainer.close()

    def _scores(self, client: int, model: str, split: str, flat: np.ndarray) -> list[ClientScore]:
        evaluation = self._job.evaluation
        pool = [(piece, self._test(flat, piece)) for piece in evaluation.pieces_for(split, client)]
        scores = evaluation.score(pool) if pool else {}
        named = "test" if split == "attack" else split  # the goal's rows are test rows
        return [ClientScore(client, model, named, *score) for score in scores.items()]

    def _test(self, flat: np.ndarray, piece: Piece) -> Tested:
        self._go_on()
        evaluation = self._job.evaluation
        scores, predictions = self._trainer.evaluate(flat, evaluation.batch(piece))
        return Tested(scores, predictions if evaluation.needs_predictions(piece) else None)

    def _go_on(self) -> None:
        if self._stopping.is_set():
            raise Abandoned

    def _map(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Always on the pool: the main thread must stay free to take a signal."""
        futures = [self._pool.submit(function, task) for task in tasks]
        try:
            for future in as_completed(futures):
                future.result()  # an error shows at once, not after the tasks ahead of it
        except Abandoned:
            wait([future for future in futures if not future.cancel()])
            raise
        return [future.result() for future in futures]
