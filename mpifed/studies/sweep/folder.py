"""The sweep's folder: what earlier starts left in it, the index and the tables."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mpifed.core import leases
from mpifed.core.config import absolute
from mpifed.core.errors import InputError, writing_in
from mpifed.core.settings import Settings
from mpifed.results import older_defaults
from mpifed.results import sweep as stored
from mpifed.results.folder import check_writable
from mpifed.results.sweep import StoredSweep
from mpifed.studies.sweep import tables
from mpifed.studies.sweep.digests import Earlier
from mpifed.studies.sweep.grid import Grid
from mpifed.studies.sweep.homes import digests_in, manifest_of
from mpifed.studies.sweep.older_sweeps import has_older_defaults

_LEFT_TO_MPIFED = {"backend": "auto", "lanes": None}


def locate(settings: Settings) -> Path:
    """The same for every start of a sweep. Nothing is made yet."""
    folder = Path(absolute(settings.results), settings.name)
    check_writable(folder)
    is_used = folder.is_dir() and any(not name.startswith(".") for name in os.listdir(folder))
    if stored.is_sweep(folder):
        stored.read_index(folder)
    elif is_used:
        raise InputError(f"{folder} is no sweep's folder. Choose another --name or --results.")
    return folder


def earlier_starts(folder: Path) -> Earlier:
    if not stored.is_sweep(folder):
        return Earlier()
    index = stored.read_index(folder)
    if (rounds := index.get("rounds_tried")) is None:
        begun = filter(None, map(manifest_of, folder.glob("*/")))
        rounds = [own["rounds"] for own in (*index["cells"], *(run["settings"] for run in begun))]
    return Earlier(set(digests_in(folder)), set(rounds))


def chosen_backend(folder: Path) -> str | None:
    """The back end of the cells that left the choice to mpifed, as all did before there was one."""
    begun = list(filter(None, map(manifest_of, sorted(folder.glob("*/")))))
    left = [own for own in begun if own["requested"].items() >= _LEFT_TO_MPIFED.items()]
    older = [own for own in begun if own["settings"]["backend"] == "tensorflow"]
    return next((own["settings"]["backend"] for own in left or older), None)


def check_backend(homes: Sequence[Path], backend: str) -> None:
    """Back ends start from other weights, so one table must not hold both."""
    for home in homes:
        manifest = manifest_of(home)
        if manifest and (other := manifest["settings"]["backend"]) != backend:
            raise InputError(
                f"{home} was run on {other}, and this start of the sweep would take {backend}. "
                f"Give --backend {backend} to run all cells on that."
            )


def write_index(folder: Path, grid: Grid, folders: Sequence[Path], best_by: str | None) -> int:
    """Gives how many cells of the last start have a folder, but no place in this grid."""
    cells = [
        {"folder": own.name, "values": cell.values, "rounds": cell.rounds}
        for cell, own in zip(grid.cells, folders, strict=True)
    ]
    index = {"name": folder.name, "axes": grid.axes, "best_by": best_by, "best_per": grid.best_per}
    with _taking_turns(folder):
        before = stored.read_index(folder)["cells"] if stored.is_sweep(folder) else []
        tried = {*earlier_starts(folder).rounds, *(cell.rounds for cell in grid.cells)}
        defaults = 1 if has_older_defaults(folder) else older_defaults.DEFAULTS
        history = {"defaults": defaults, "rounds_tried": sorted(tried)}
        stored.write_index(folder, index | history | {"cells": cells})
        if before != cells:
            tables.remove(folder)
    return sum(map(Path.exists, {folder / cell["folder"] for cell in before} - set(folders)))


def write_tables(folder: Path) -> str:
    """Gives the summary as text."""
    with _taking_turns(folder):
        return tables.write(StoredSweep(folder))


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """The tasks of an array write the same files."""
    with writing_in(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with leases.waiting_for(folder / ".in-use", f"write the tables of {folder}"):
            yield
