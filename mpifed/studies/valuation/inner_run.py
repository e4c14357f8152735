"""The ordinary run that a valuation makes inside its own folder, when it needs updates."""

import dataclasses
import threading
from contextlib import ExitStack, closing

from mpifed.results import folder as names
from mpifed.results.recorder import Recorder
from mpifed.runtime.console import Console
from mpifed.runtime.job import Job
from mpifed.runtime.ledger import Ledger
from mpifed.runtime.member import Member
from mpifed.runtime.orders import Finish
from mpifed.runtime.server import Server
from mpifed.studies.valuation.request import INNER_RUN


class InnerRun:
    def __init__(self, job: Job) -> None:
        settings = dataclasses.replace(job.settings, save_updates=True, save_weights=True)
        self.folder = job.folder / INNER_RUN
        self._job = dataclasses.replace(job, settings=settings, folder=self.folder)
        self.ledger: Ledger | None = None  # on rank 0, while it runs
        self.member: Member | None = None

    def run(self, stopping: threading.Event, console: Console, stack: ExitStack) -> Finish:
        job, world = self._job, self._job.world
        if world.from_root(self._is_finished):
            return Finish("finished")
        if world.rank == 0:
            self.folder.mkdir(exist_ok=True)
            self.ledger = Ledger(job, job.settings, command="", kind="train")
        world.barrier()  # a resume rewinds the logs before any rank adds to them
        recorder = Recorder(self.folder, world.rank, job.rounds_done, job.settings.local_baseline)
        # Closing it would also close the trainer, which the valuation still needs.
        self.member = stack.enter_context(closing(Member(job, stopping, recorder)))
        with closing(recorder):
            if self.ledger:
                finish = Server(job, self.member, self.ledger, console).run(lambda: None)
            else:
                finish = self.member.follow()
        self.ledger = self.member = None
        world.barrier()  # the folder is complete when any rank returns
        return finish

    def _is_finished(self) -> bool:
        is_there = bool(self._job.settings.resume)
        return is_there and names.read_manifest(self.folder)["status"] == "finished"
