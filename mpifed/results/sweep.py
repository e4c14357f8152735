"""A sweep's folder: its sweep.json, and reading the cells that this lists."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpifed.core.errors import InputError
from mpifed.results import folder as names
from mpifed.results import sweep_scores
from mpifed.results.files import write_text
from mpifed.results.outcome import Outcome, outcome_of
from mpifed.results.reader import StoredRun
from mpifed.results.sweep_scores import MARKS

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1

INDEX = "sweep.json"
CELL_LOG = "output.txt"
CELL_ERROR = "error.txt"  # also of a cell that failed before it had a run.json

_REQUIRED = ("name", "axes", "best_by", "best_per", "cells")


def is_sweep(path: Path) -> bool:
    return (path / INDEX).is_file()


def write_index(folder: Path, index: dict[str, Any]) -> None:
    write_text(folder / INDEX, json.dumps({"format": FORMAT, **index}, indent=1) + "\n")


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.is_file():
        problem = f"it has no {INDEX}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not the folder of a sweep: {problem}.")
    return names.read_json(path, FORMAT, _REQUIRED)


def status_of(cell: Path, rounds: int) -> Outcome:
    """The outcome of a cell of so many rounds. It is "waiting" until it begins, or goes on."""
    outcome = Outcome("waiting")
    try:
        if (cell / names.MANIFEST).exists():
            outcome = outcome_of(cell, names.read_manifest(cell), rounds)
    except InputError as error:
        return Outcome("failed", str(error))
    if (cell / CELL_ERROR).exists() and outcome.status != "finished":
        return Outcome("failed", (cell / CELL_ERROR).read_text("utf-8", "replace").split("\n")[0])
    return outcome


class StoredSweep:
    """Each attribute reads the cells anew, so a sweep that is still going shows its progress."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        read_index(self.path)

    def __repr__(self) -> str:
        return f"<Sweep {self.path}: {len(self.info['cells'])} cells>"

    @property
    def info(self) -> dict[str, Any]:
        """The content of sweep.json."""
        return read_index(self.path)

    @property
    def runs(self) -> list[StoredRun]:
        """The cells that have begun."""
        folders = (self.path / cell["folder"] for cell in self.info["cells"])
        return [self._open(folder) for folder in folders if (folder / names.MANIFEST).exists()]

    @property
    def cells(self) -> "pd.DataFrame":
        """A row for each cell: its values, folder and status, and its scores once finished."""
        import pandas as pd

        from mpifed.results.shown import ShownRun

        info, rows = self.info, []
        for cell in info["cells"]:
            status, error, is_ruined = status_of(
                folder := self.path / cell["folder"], cell["rounds"]
            )
            row = {"folder": cell["folder"], "status": status, "error": error, "ruined": is_ruined}
            is_done = status == "finished"
            rows.append(row | (sweep_scores.of_run(ShownRun(folder, cell)) if is_done else {}))
        # As objects, so that a whole number stays one beside the gaps that other cases leave.
        values = [cell["values"] for cell in info["cells"]]
        axes = pd.DataFrame([[own.get(a) for a in info["axes"]] for own in values], dtype=object)
        axes = axes.set_axis(info["axes"], axis="columns")
        table = pd.DataFrame(rows)
        table = table.assign(**{mark: table[mark].notna() for mark in MARKS if mark in table})
        return axes.join(table.drop(columns=axes.columns, errors="ignore"))

    @property
    def summary(self) -> "pd.DataFrame":
        """A row for each combination of values, with the mean and deviation over its seeds."""
        return sweep_scores.over_seeds(self.cells, self.info)

    def _open(self, folder: Path) -> StoredRun:
        return StoredRun(folder)
