"""The ordinary run that a valuation makes inside its own folder, when it needs updates."""

import dataclasses
import threading
from contextlib import ExitStack, closing

from mpifed.results import folder as names
from mpifed.results.recorder import Recorder
from mpifed.runtime.collectives import Collectives
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import Finish
from mpifed.runtime.records.console import Console
from mpifed.runtime.records.writer import RunWriter
from mpifed.runtime.server.loop import Server
from mpifed.runtime.steps.chain import with_pipelines
from mpifed.studies.valuation.request import INNER_RUN


class InnerRun:
    def __init__(self, job: Job) -> None:
        settings = dataclasses.replace(job.settings, save_updates=True, save_weights=True)
        self.folder = job.folder / INNER_RUN
        self._job = with_pipelines(dataclasses.replace(job, settings=settings, folder=self.folder))
        self.writer: RunWriter | None = None  # on rank 0, while it runs
        self.collectives: Collectives | None = None

    def run(self, stopping: threading.Event, console: Console, stack: ExitStack) -> Finish:
        job, world = self._job, self._job.world
        if world.from_root(self._is_finished):
            return Finish("finished")
        if world.rank == 0:
            self.folder.mkdir(exist_ok=True)
            self.writer = RunWriter(job, job.settings, command="", kind="train")
        world.barrier()  # a resume rewinds the logs before any rank adds to them
        recorder = Recorder(self.folder, world.rank, job.rounds_done, job.settings.local_baseline)
        # Closing it would also close the trainer, which the valuation still needs.
        self.collectives = stack.enter_context(closing(Collectives(job, stopping, recorder)))
        with closing(recorder):
            if self.writer:
                finish = Server(job, self.collectives, self.writer, console).run(lambda: None)
            else:
                finish = self.collectives.follow()
        self.writer = self.collectives = None
        world.barrier()  # the folder is complete when any rank returns
        return finish

    def _is_finished(self) -> bool:
        is_there = bool(self._job.settings.resume)
        return is_there and names.read_manifest(self.folder)["status"] == "finished"
