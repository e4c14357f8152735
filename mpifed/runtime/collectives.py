"""The steps that all ranks take together. Rank 0 announces each, and the others follow."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from mpifed.cluster.resources import peak_rss_mb
from mpifed.core.errors import FAILURES, Abandoned, one_line
from mpifed.core.protocols import ClientReport
from mpifed.results.files import replacing
from mpifed.results.recorder import Recorder
from mpifed.runtime.common.client_state import StateShard
from mpifed.runtime.common.evaluation import ClientScore, Tested
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import (
    Arrays,
    CohortResult,
    Command,
    EndRound,
    Evaluate,
    EvaluateClients,
    Finish,
    SaveModel,
    SumKey,
    Train,
    TrainReport,
    TrainRoot,
    shapes_of_sums,
    train_scores,
)
from mpifed.runtime.common.stopwatch import Phase, Stopwatch
from mpifed.runtime.worker.worker import Worker

T = TypeVar("T")
P = ParamSpec("P")
OnError = Callable[[BaseException], None]


def _in_step(
    step: Callable[Concatenate["Collectives", P], T],
) -> Callable[Concatenate["Collectives", P], T]:
    """An exception that leaves such a step leaves the other ranks waiting inside it."""

    @functools.wraps(step)
    def guarded(collectives: "Collectives", /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            return step(collectives, *arguments, **options)
        except FAILURES:
            collectives.on_error = None
            raise

    return guarded


class Collectives:
    """One rank's part. What a step returns is complete on rank 0 only.

    With `on_error`, an exception goes there if it can, and the ranks wind up as for a stop.
    """

    def __init__(
        self,
        job: Job,
        stopping: threading.Event,
        recorder: Recorder | None,
        on_error: OnError | None = None,
    ) -> None:
        self.stopping, self.on_error = stopping, on_error
        self.round, self._has_given_up = job.rounds_done + 1, False
        self._job, self._world = job, job.world
        self._arrays: Arrays = {"global": job.start.flat}
        self._parcel, self._has_parcels = StateShard({}, 0), False
        self._worker = Worker(job, job.trainer, stopping) if job.trainer else None
        self._recorder = recorder
        self._trained: dict[str, list[ClientReport]] = {"fed": [], "local": []}
        self._alone_accuracies: list[float] = []
        self.watch = Stopwatch()
        self._waits: dict[type, float] = {}  # the last one for each kind of report

    @_in_step
    def announce(
        self, order: Command, arrays: Arrays | None = None, parcels: list[StateShard] | None = None
    ) -> None:
        """On rank 0: send an order, the arrays that the ranks lack, and their parcels."""
        arrays = self._arrays if arrays is None else arrays
        known = {id(array): name for name, array in self._arrays.items()}
        forms = {name: known.get(id(a)) or (a.shape, a.dtype.str) for name, a in arrays.items()}
        with self.watch.during("comm"):
            self._world.broadcast((order, forms, parcels is not None))
            for array in arrays.values():
                if id(array) not in known:
                    self._world.broadcast_array(np.ascontiguousarray(array))
            self._parcel = StateShard({}, 0) if parcels is None else self._world.scatter(parcels)
        self._arrays, self._has_parcels = arrays, parcels is not None

    def follow(self) -> Finish:
        """On the other ranks: carry out orders up to the last, which is returned."""
        while True:
            match order := self._receive():
                case Train():
                    self.train(order)
                case TrainRoot():
                    self.train_root(order)
                case Evaluate():
                    self.evaluate(order)
                case EvaluateClients():
                    self.evaluate_clients(order)
                case EndRound():
                    self.end_round(order)
                case SaveModel():
                    self.save_model(order)
                case Finish():
                    self.finish()
                    return order

    @_in_step
    def train(self, order: Train) -> CohortResult:
        sums: dict[SumKey, np.ndarray] = {}
        rows: dict[int, np.ndarray] = {}

        def train_here(worker: Worker) -> TrainReport:
            nonlocal sums, rows
            share = worker.train(order, self._arrays, self._parcel)
            sums, rows = share.sums, share.rows
            for phase, seconds in () if order.alone else share.seconds.items():
                self.watch.move(seconds, "training", phase)
            return share.report

        report = self._work("baseline" if order.alone else "training", train_here, TrainReport())
        clients = report.clients if report else []
        if self._recorder:
            self._trained["local" if order.alone else "fed"] += clients
        if self._recorder and not order.alone:
            with self.watch.during("recording"):
                self._recorder.add_clients({"round": order.number, **c._asdict()} for c in clients)
        reports, width = self._gather(report, self._has_parcels), self._job.start.layout.size
        with self.watch.during("wait"):
            shapes = self._world.broadcast(shapes_of_sums(reports))
        with self.watch.during("comm"):
            for key, shape in shapes:
                if key not in sums:
                    sums[key] = self._job.sums.zeros(key, shape)
                self._world.reduce_sum(sums[key].reshape(-1))
            nothing = list[int](), np.empty((0, width), np.float32)
            places, table = self._world.gather_rows(rows, width) if order.shown else nothing
        return CohortResult(sums, _all_done(reports), places, table)

    @_in_step
    def train_root(self, order: TrainRoot) -> np.ndarray:
        """The first worker trains for the server. Gives a table with the update as its row."""
        job, rows = self._job, dict[int, np.ndarray]()
        if job.world.rank == min(job.threads):
            flat = self._arrays["global"]
            rows = self._work("training", lambda w: {0: w.train_root(order, flat)}, rows) or {}
        with self.watch.during("wait"):
            self._world.barrier()
        with self.watch.during("comm"):
            return self._world.gather_rows(rows, job.start.layout.size)[1]

    @_in_step
    def evaluate(self, order: Evaluate) -> list[Tested]:
        """The result of each piece."""
        flat, nothing = self._arrays["global"], dict[int, Tested]()
        own = self._work("testing", lambda worker: worker.evaluate(order, flat), nothing)
        parts = _all_done(self._gather(own, is_large=bool(self._job.settings.metrics)))
        by_index = {index: result for part in parts for index, result in part.items()}
        return [by_index[index] for index in sorted(by_index)]

    def test(self, flat: np.ndarray) -> dict[str, float]:
        """On rank 0: have a model scored on the common test set."""
        evaluation = self._job.evaluation
        self.announce(order := Evaluate(test_only=True), {"global": flat})
        tested = self.evaluate(order)
        return evaluation.score(list(zip(evaluation.test_pieces, tested, strict=True)))

    @_in_step
    def evaluate_clients(self, order: EvaluateClients) -> list[ClientScore]:
        nothing: list[ClientScore] = []
        own = self._work(
            "testing", lambda w: w.evaluate_clients(order, self._arrays, self._parcel), nothing
        )
        self._alone_accuracies += [
            s.value for s in own or () if s[1:4] == ("alone", "test", "accuracy")
        ]
        return sorted(score for part in _all_done(self._gather(own)) for score in part)

    @_in_step
    def end_round(self, order: EndRound) -> None:
        values = self.watch.lap() | {"fed-epoch-acc-top1": order.test_accuracy}
        for phase, clients in self._trained.items():
            scores = train_scores(clients)
            values |= {
                f"{phase}-train-loss": scores.loss,
                f"{phase}-train-acc-top1": scores.accuracy,
            }
            clients.clear()
        if self._alone_accuracies:
            values["local-epoch-acc-top1"] = float(np.mean(self._alone_accuracies))
            self._alone_accuracies.clear()
        if self._recorder:
            with self.watch.during("recording"):
                self._recorder.add_round(values)
        self.round += 1

    def save_model(self, order: SaveModel) -> list[str | None]:
        """The first worker writes the model. Gives what went wrong, if anything."""
        job, note = self._job, None
        if job.trainer and job.world.rank == min(job.threads):
            try:
                with replacing(job.folder / order.file) as draft:
                    job.trainer.save(self._arrays["global"], str(draft))
            except OSError:
                raise
            except Exception as error:  # a layer that cannot be saved must not cost the run
                note = f"{order.file} was not written ({one_line(error)}). The weights are kept."
        return self._gather(note)

    def finish(self) -> list[tuple[float, dict[Phase, float]]]:
        """Each rank's peak memory, and its times."""
        return self._gather((peak_rss_mb(), self.watch.means()))

    def give_up(self, error: BaseException) -> None:
        if not self.on_error:
            raise error
        self._has_given_up = True
        self.on_error(error)

    def close(self) -> None:
        if self._worker:
            self._worker.close(wait=self._has_given_up)  # else the job ends, and must not wait

    def _receive(self) -> Command:
        with self.watch.during("wait"):
            order, forms, self._has_parcels = self._world.broadcast()
        with self.watch.during("comm"):
            arrays = {}
            for name, form in forms.items():
                arrays[name] = self._arrays[form] if isinstance(form, str) else np.empty(*form)
                if not isinstance(form, str):
                    self._world.broadcast_array(arrays[name])
            self._arrays = arrays
            self._parcel = self._world.scatter([]) if self._has_parcels else StateShard({}, 0)
        return order

    def _work(self, phase: Phase, task: Callable[[Worker], T], when_idle: T) -> T | None:
        """This rank's share of a step, or None if it gave that up."""
        if not self._worker:
            return when_idle
        try:
            with self.watch.during(phase):
                return task(self._worker)
        except Abandoned:
            return None
        except FAILURES as error:
            self.give_up(error)
            return None

    def _gather(self, report: T, is_large: bool = False) -> list[T]:
        """A small report is sent off at once; a large one moves fast only if all ranks poll."""
        with self.watch.during("wait"):
            if not is_large:
                began, kind = time.perf_counter(), type(report)
                reports = self._world.gather(report, self._waits.get(kind, 0))
                self._waits[kind] = time.perf_counter() - began
                return reports
            self._world.barrier()
        with self.watch.during("comm"):
            return self._world.gather(report)


def _all_done(shares: list[T | None]) -> list[T]:
    if any(share is None for share in shares):
        raise Abandoned
    return [share for share in shares if share is not None]
