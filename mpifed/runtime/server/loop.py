"""The round loop, which runs on rank 0."""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from mpifed.core.errors import FAILURES, Abandoned
from mpifed.core.scores import reached
from mpifed.methods.hierarchy import moved
from mpifed.results import folder as names
from mpifed.runtime.collectives import Collectives
from mpifed.runtime.common.evaluation import spread_over_clients
from mpifed.runtime.common.job import Job
from mpifed.runtime.common.messages import EndRound, Evaluate, Finish, SaveModel
from mpifed.runtime.records.console import Console
from mpifed.runtime.records.profile import profile_lines, write_profile
from mpifed.runtime.records.writer import Outcome, RunWriter
from mpifed.runtime.server.round import ServerRound

_DIVERGED_ROUNDS_ALLOWED = 3  # in a row, when a later cohort may hold other clients


class Server:
    def __init__(
        self, job: Job, collectives: Collectives, writer: RunWriter, console: Console
    ) -> None:
        self._job, self._settings = job, job.settings
        self._collectives, self._writer, self._console = collectives, writer, console
        self._round_ended = time.perf_counter()

    def run(self, conclude: Callable[[], None]) -> Finish:
        writer = self._writer
        try:
            self._run_rounds()
            if not self._hopeless():
                conclude()
        except Abandoned:
            order = Finish("stopped")
        except FAILURES as failure:
            self._collectives.give_up(failure)
            order = Finish("stopped")
        else:
            error = self._hopeless()
            order = Finish("failed" if error else "finished", error)
            writer.save("running")  # the weights are safe, whatever saving the model may do
            self._save_model(names.MODEL, writer.weights.flat)
            if writer.best is not None:
                self._save_model(names.BEST, writer.best)
        self._collectives.announce(order)
        peaks, times = zip(*self._collectives.finish(), strict=True)
        writer.close(order.status, order.error, list(peaks))
        if self._settings.profile:
            write_profile(self._job, times)
            self._console.say("\n".join(profile_lines(self._job, times)))
        return order

    def _run_rounds(self) -> None:
        settings, writer = self._settings, self._writer
        if settings.resume:
            self._console.say(f"resuming {self._job.folder} after round {writer.rounds_done}")
        with self._console.progress(writer.rounds_done, settings.rounds) as show:
            while writer.rounds_done < settings.rounds:
                if reached(settings.stop_at, writer.last_row) or self._hopeless():
                    return
                if self._collectives.stopping.is_set():
                    raise Abandoned
                outcome = self._run_round(writer.rounds_done + 1)
                with self._collectives.watch.during("recording"):
                    writer.commit(outcome)
                    show(writer.last_row)

    def _run_round(self, number: int) -> Outcome:
        settings, writer = self._settings, self._writer
        server = ServerRound(
            self._job,
            self._collectives,
            writer.clients,
            number,
            writer.weights.flat,
            writer.first,
            writer.states,
        )
        weights = dataclasses.replace(writer.weights, flat=server.advance())
        outcome = Outcome(
            server.summary(), weights, server.states(), server.tested, server.tables()
        )
        for note in server.notes():
            self._console.note(note)
        if settings.edges > 1:
            outcome.edges = {
                edge: moved(server.flat, server.edges[edge]) for edge in sorted(server.edges)
            }

        row, began = outcome.row, time.perf_counter()
        if server.is_evaluated or reached(settings.stop_at, row):
            if (curator := self._job.curator) and math.isnan(row["epsilon"]):
                row["epsilon"] = curator.accountant.epsilon(number)
            self._evaluate(server, outcome)
            row["eval_seconds"] += time.perf_counter() - began

        end = EndRound(row.get("test_accuracy", math.nan))
        self._collectives.announce(end)
        self._collectives.end_round(end)
        previous, self._round_ended = self._round_ended, time.perf_counter()
        row["seconds"] = self._round_ended - previous - row["eval_seconds"]
        return outcome

    def _evaluate(self, server: ServerRound, outcome: Outcome) -> None:
        job, flat, evaluation = self._job, outcome.weights.flat, self._job.evaluation
        for edge, own in outcome.edges.items():
            scores = self._collectives.test(own)
            counts = {
                "clients": server.edges[edge].clients,
                "examples": server.edges[edge].examples,
            }
            outcome.tables.setdefault(names.EDGES, []).append(
                {"edge": edge, **counts} | {f"test_{k}": v for k, v in scores.items()}
            )

        self._collectives.announce(Evaluate(), {"global": flat})
        columns, by_client = evaluation.summarise(self._collectives.evaluate(Evaluate()))
        wanted = [("personal", "val")] if job.method.is_personal and job.settings.holdout else []
        wanted += [("alone", "val"), ("alone", "test")] if job.settings.local_baseline else []
        if wanted:
            by_client += server.client_scores(np.flatnonzero(server.sizes), wanted, flat)
        used = "personal" if job.method.is_personal else "global"
        outcome.row |= (
            spread_over_clients([s for s in by_client if s[1:3] == (used, "val")]) | columns
        )
        outcome.scores += by_client

    def _save_model(self, file: str, flat: np.ndarray) -> None:
        order = SaveModel(file)
        self._collectives.announce(order, {"global": flat})
        for note in self._collectives.save_model(order):
            self._console.note(note)

    def _hopeless(self) -> str | None:
        """Why the run must stop, once every update diverges."""
        writer = self._writer
        takes_all = self._job.cohort_size == np.count_nonzero(self._job.data.sizes)
        allowed = 1 if takes_all else min(_DIVERGED_ROUNDS_ALLOWED, self._settings.rounds)
        if writer.diverged_rounds < allowed:
            return None
        if self._job.contest.attack:  # a ruined model is then a result
            self._console.note(
                "every update diverges: the attack, or a high --lr, ruined the model."
            )
            return None
        return (
            f"every client's update diverged in round {writer.rounds_done}. Try a lower "
            f"learning rate, such as --lr {self._settings.lr / 10:g}."
        )
