"""The sweep's folder: a name for each cell, the index and the tables."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mpifed.core import leases
from mpifed.core.config import absolute
from mpifed.core.errors import InputError, writing_in
from mpifed.core.settings import Settings
from mpifed.results import sweep as stored
from mpifed.results.folder import check_writable, read_manifest
from mpifed.results.sweep import StoredSweep
from mpifed.studies.sweep import tables
from mpifed.studies.sweep.checking import Digests
from mpifed.studies.sweep.grid import CASE, Cell, Grid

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


def cell_folders(folder: Path, cells: Sequence[Cell], by_cell: Sequence[Digests]) -> list[Path]:
    """A folder's name ends in its digest, by which a changed grid finds it again."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    by_digest = {name.rpartition("-")[2]: name for name in names}

    def found(digests: Digests) -> str:
        """A cell at the default precision stands for one in float32, where that is what it had."""
        name = None if digests.own in by_digest else by_digest.get(digests.at_default_precision)
        manifest = _manifest(folder / name) if name else None
        is_same = manifest and manifest["settings"]["precision"] == "float32"
        return digests.at_default_precision if is_same else digests.own

    digests = list(map(found, by_cell))
    for cell, digest in zip(cells, digests, strict=True):
        parts = (v if k == CASE else f"{k.rpartition('.')[2]}={v}" for k, v in cell.values.items())
        words = re.sub(r"[^\w.=]+", "-", "-".join(parts), flags=re.ASCII)[:100].strip("-.=")
        by_digest.setdefault(digest, f"{words or 'cell'}-{digest}")
    return [folder / by_digest[digest] for digest in digests]


def chosen_backend(folder: Path) -> str | None:
    """The back end of the cells that left the choice to mpifed, as all did before there was one."""
    begun = list(filter(None, map(_manifest, sorted(folder.glob("*/")))))
    left = [own for own in begun if own["requested"].items() >= _LEFT_TO_MPIFED.items()]
    older = [own for own in begun if own["settings"]["backend"] == "tensorflow"]
    return next((own["settings"]["backend"] for own in left or older), None)


def check_backend(homes: Sequence[Path], backend: str) -> None:
    """Back ends start from other weights, so one table must not hold both."""
    for home in homes:
        if (manifest := _manifest(home)) and (other := manifest["settings"]["backend"]) != backend:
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
        stored.write_index(folder, index | {"cells": cells})
        if before != cells:
            tables.remove(folder)
    return sum(map(Path.exists, {folder / cell["folder"] for cell in before} - set(folders)))


def write_tables(folder: Path) -> str:
    """Gives the summary as text."""
    with _taking_turns(folder):
        return tables.write(StoredSweep(folder))


def _manifest(cell: Path) -> dict[str, Any] | None:
    with suppress(InputError):  # it has not begun, or it is damaged and will be reported so
        return read_manifest(cell)
    return None


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """The tasks of an array write the same files."""
    with writing_in(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with leases.waiting_for(folder / ".in-use", f"write the tables of {folder}"):
            yield
