"""Rank 0's records of a run: run.json, rounds.csv, the checkpoint and the coefficients."""

import csv
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mpifed.cluster.placement import Place
from mpifed.core.layout import Layout, Tensor, Weights
from mpifed.results import checkpoints, provenance, recorder
from mpifed.results import folder as names
from mpifed.results.checkpoints import Checkpoint
from mpifed.results.files import Table, csv_text, whole_lines, write_text
from mpifed.runtime.records.manifest import (
    common_manifest,
    describe_data,
    describe_ranks,
    write_encoder,
)
from mpifed.runtime.records.throttle import Throttle
from mpifed.studies.vertical.coefficients import coefficient_rows
from mpifed.studies.vertical.descent import TALLIES
from mpifed.studies.vertical.layout import Party
from mpifed.studies.vertical.settings import FOR_DATA, VerticalSettings
from mpifed.studies.vertical.setup import Job

_CHECKPOINT_SECONDS = 2


class Records:
    """They hold whole rounds only, so the watchdog's thread may save them at any moment."""

    def __init__(self, job: Job, folder: Path, requested: VerticalSettings, command: str) -> None:
        assert job.monitor and job.start is not None
        self._job, self._folder, self._optimum = job, folder, job.monitor.optimum
        self.rounds_done, self.coefficients = job.rounds_done, job.start
        self.manifest = _first_manifest(job, requested, command)
        self._lock, self._saved_round = threading.Lock(), -1
        if job.settings.resume:
            before = names.read_manifest(folder)
            self.manifest |= {key: before[key] for key in ("requested", "command")}
            recorder.rewind(folder, job.rounds_done)
        else:
            provenance.copy_code(folder, job.settings.for_data())
            write_encoder(folder, job.matrix.store)
        own = {key: value for key, value in job.settings.to_dict().items() if key not in FOR_DATA}
        provenance.write_settings(folder, job.settings.for_data(), own, FOR_DATA)
        scores = job.monitor.scores(job.start)
        columns = ["round", "lr", *scores, "seconds", "eval_seconds", *TALLIES]
        self._rounds = Table(folder / names.ROUNDS, columns)
        self._rounds.append([])
        self._checkpoint = Throttle(self._write, _CHECKPOINT_SECONDS, share=0.01)
        self._checkpoint.do()

    def objectives(self) -> dict[int, float]:
        """Of the rounds that were evaluated."""
        rows = csv.DictReader(whole_lines(self._folder / names.ROUNDS))
        return {int(row["round"]): float(row["objective"]) for row in rows if row["objective"]}

    def commit(self, row: Mapping[str, Any], coefficients: np.ndarray) -> None:
        with self._lock:
            self._rounds.append([row])
            self.rounds_done, self.coefficients = row["round"], coefficients
            self._checkpoint.do_if_due()

    def save(self, status: str, error: str | None = None) -> None:
        with self._lock:
            if status == "stopped" and self.manifest["status"] in ("finished", "failed"):
                return  # the signal came as the run ended
            self.manifest |= {"status": status, "error": error}
            self._write()

    def fail(self, error: str) -> None:
        """Like `save`, but if no checkpoint can be written, run.json tells of the last one."""
        try:
            self.save("failed", error)
        except OSError:
            with suppress(OSError):
                names.write_manifest(self._folder, self.manifest)

    def close(self, status: str, error: str | None, peak_rss_mb: Sequence[float]) -> None:
        """End the records, once no rank adds to them any more."""
        for rank, peak in zip(self.manifest["ranks"], peak_rss_mb, strict=True):
            rank["peak_rss_mb"] = peak
        self.save(status, error)
        self._rounds.close()
        if self._job.settings.resume or status != "finished":
            recorder.rewind(self._folder, self.rounds_done)

    def _write(self) -> None:
        if self._saved_round != self.rounds_done:
            job, values = self._job, self.coefficients
            self._rounds.sync()  # a checkpoint must not outlive its rows
            # Only tensors that stay out of training's float32 buffer keep their own type.
            layout = Layout((Tensor("coefficients", values.shape, "frozen", "float64"),))
            weights = Weights.from_arrays(layout, [values])
            checkpoint = Checkpoint(weights, self.rounds_done)
            checkpoints.write(self._folder, checkpoint, keep_last=self._saved_round >= 0)
            self.manifest |= {"rounds_done": self.rounds_done, "weights_sha256": weights.sha256}
            rows = coefficient_rows(job.matrix, job.silos, values, self._optimum)
            write_text(self._folder / names.COEFFICIENTS, csv_text(rows))
            self._saved_round = self.rounds_done
        names.write_manifest(self._folder, self.manifest)


def _first_manifest(job: Job, requested: VerticalSettings, command: str) -> dict[str, Any]:
    store, monitor, optimum = job.matrix.store, job.monitor, None
    assert monitor
    if monitor.optimum is not None:
        scores = monitor.scores(monitor.optimum)
        optimum = {k: v for k, v in scores.items() if k != "gap" and math.isfinite(v)}
    code = provenance.fingerprint_code(job.settings.for_data())
    notes = [*job.data.notes, *store.description.notes]
    silos = [
        {
            "name": silo.name,
            "columns": silo.columns,
            "features": len(silo.features),
            "hub_rank": job.rank_of[Party(index)],
            "client_rows": silo.sizes,
            "client_ranks": [job.rank_of[Party(index, j)] for j in range(len(silo.sizes))],
        }
        for index, silo in enumerate(job.silos)
    ]
    return {
        "kind": "vertical",
        **common_manifest(job.world, job.settings.to_dict(), requested.to_dict(), command, code),
        "data": describe_data(store, job.data.name, notes, job.fingerprint),
        "vertical": {"default_lr": monitor.default_step, "optimum": optimum, "silos": silos},
        "ranks": describe_ranks(
            [Place(rank, host, None, 1) for rank, host in enumerate(job.hosts)]
        ),
    }
