"""Clients' lasting states: in the server's memory up to a budget, and in files past it.

A state travels as the bytes of an .npz, or as the name of the file that holds them. Such a file is
never changed, so a checkpoint only has to name it.
"""

import io
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpifed.core.errors import InputError, RunError
from mpifed.methods.views import State
from mpifed.results import folder as names
from mpifed.results.files import flush

Entry = bytes | str

_loading = threading.Lock()  # NumPy parses headers with `ast`, which threads break in Python 3.11


def as_arrays(state: State) -> dict[str, np.ndarray]:
    """A copy in the form that a checkpoint gives back, so that a resume changes no type."""
    arrays = {name: np.array(state[name]) for name in sorted(state)}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise RunError(f"a state holds arrays and numbers only, and {name!r} is neither.")
    return arrays


@dataclass(frozen=True)
class StateShard:
    """What a rank gets with a command: its clients' states, and the bytes that they may gain."""

    entries: dict[int, Entry]
    allowance: int


class WorkerStates:
    """Loads and stores the states of the clients that this rank trains."""

    def __init__(self, shard: StateShard, folder: Path, stamp: str) -> None:
        self.changed: dict[int, Entry] = {}
        self._entries, self._allowance = shard.entries, shard.allowance
        self._folder, self._stamp = folder / names.CLIENT_STATE, stamp
        self._lock = threading.Lock()

    def take(self, client: int) -> State:
        if (entry := self._entries.get(client)) is None:
            return {}
        source = io.BytesIO(entry) if isinstance(entry, bytes) else self._folder / entry
        with _loading, np.load(source, allow_pickle=False) as arrays:
            return {name.removeprefix("_"): array for name, array in arrays.items()}

    def put(self, client: int, state: State) -> None:
        if not state and client not in self._entries:
            return
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **{f"_{k}": v for k, v in as_arrays(state).items()})
        entry: Entry = buffer.getvalue()
        with self._lock:
            self._allowance += _size(self._entries.get(client))
            if fits := len(entry) <= self._allowance:
                self._allowance -= len(entry)
        if not fits:
            entry = f"{self._stamp}-client{client}.npz"
            self._folder.mkdir(exist_ok=True)
            (self._folder / entry).write_bytes(buffer.getbuffer())
        self.changed[client] = entry


class ClientStates:
    """All clients' states, on the server. A round's changes count only once they are committed."""

    def __init__(self, folder: Path, budget: int, stored: Mapping[str, np.ndarray]) -> None:
        self._folder, self._budget = folder / names.CLIENT_STATE, budget
        self._entries = entries_in(stored)
        self._pending: dict[int, Entry] = {}
        self._dropped: list[Entry | None] = []
        self._used = sum(map(_size, self._entries.values()))
        self._checkpointed: list[set[str]] = []  # the files of the last two checkpoints

    def shard(self, clients: Iterable[int], ranks: int) -> StateShard:
        entries = {c: entry for c in clients if (entry := self._newest(c)) is not None}
        return StateShard(entries, (self._budget - self._used) // ranks)

    def stage(self, changed: Mapping[int, Entry]) -> None:
        for client, entry in changed.items():
            self._dropped.append(old := self._newest(client))
            self._used += _size(entry) - _size(old)
        self._pending |= changed

    def commit(self) -> None:
        self._entries |= self._pending
        for entry in self._dropped:
            if isinstance(entry, str) and not any(entry in files for files in self._checkpointed):
                (self._folder / entry).unlink(missing_ok=True)
        self._pending, self._dropped = {}, []

    def for_checkpoint(self) -> dict[str, np.ndarray]:
        """The committed states as arrays, after their files have been flushed."""
        if not self._entries:
            return {}
        for name in self._files().difference(*self._checkpointed):
            flush(self._folder / name)
        blobs = [e.encode() if isinstance(e, str) else e for e in self._entries.values()]
        return {
            "ids": np.array(list(self._entries)),
            "is_file": np.array([isinstance(entry, str) for entry in self._entries.values()]),
            "ends": np.cumsum([len(blob) for blob in blobs]),
            "bytes": np.frombuffer(b"".join(blobs), np.uint8),
        }

    def note_checkpoint(self) -> None:
        """Delete the files that only the checkpoint before the last two named."""
        self._checkpointed.append(self._files())
        if len(self._checkpointed) > 2:
            for name in self._checkpointed.pop(0).difference(*self._checkpointed):
                (self._folder / name).unlink(missing_ok=True)

    def _files(self) -> set[str]:
        return {entry for entry in self._entries.values() if isinstance(entry, str)}

    def _newest(self, client: int) -> Entry | None:
        return self._pending.get(client, self._entries.get(client))


def entries_in(stored: Mapping[str, np.ndarray]) -> dict[int, Entry]:
    if not stored:
        return {}
    blobs = (part.tobytes() for part in np.split(stored["bytes"], stored["ends"][:-1]))
    rows = zip(stored["ids"].tolist(), stored["is_file"], blobs, strict=True)
    return {client: Path(blob.decode()).name if is_file else blob for client, is_file, blob in rows}


def check_files(folder: Path, stored: Mapping[str, np.ndarray]) -> None:
    for entry in entries_in(stored).values():
        if isinstance(entry, str) and not (path := folder / names.CLIENT_STATE / entry).is_file():
            raise InputError(f"{path} is missing, so the run cannot be resumed.")


def _size(entry: Entry | None) -> int:
    return len(entry) if isinstance(entry, bytes) else 0
