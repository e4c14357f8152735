"""Writing files so that a reader, or a resume after a kill, never meets half of one."""

import csv
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """A draft that takes the place of `path` once the block has ended without an error."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        if durable:
            flush(draft)
        draft.replace(path)
        if durable:
            flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def whole_lines(path: Path) -> list[str]:
    """The file's lines, less a last one that is still being written."""
    return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]


def as_text_cell(text: str) -> str:
    """Guard a user's text with an apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def csv_text(rows: Iterable[Sequence[Any]], whole_numbers_from: int | None = None) -> str:
    """Columns known to hold whole numbers skip the checks, which counts in a very long table."""
    buffer, cut = io.StringIO(), whole_numbers_from
    cells = ([*map(_cell, row[:cut]), *(() if cut is None else row[cut:])] for row in rows)
    csv.writer(buffer, lineterminator="\n").writerows(cells)
    return buffer.getvalue()


class Table:
    """A CSV file that grows by rows. It is made when the first row comes.

    A file that is there already keeps its own columns, in their order.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path, self.columns = path, columns
        self._file: io.TextIOWrapper | None = None

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        if self._file is None:
            self._file = self._path.open("a+", encoding="utf-8", errors="backslashreplace")
            self._file.seek(0)
            if header := self._file.readline():
                by_cell = {_cell(column): column for column in self.columns}
                self.columns = [by_cell.get(cell, cell) for cell in next(csv.reader([header]))]
                self._file.seek(0, os.SEEK_END)
            else:
                self._file.write(csv_text([self.columns]))
        self._file.write(csv_text([row.get(key) for key in self.columns] for row in rows))
        self._file.flush()

    def sync(self) -> None:
        if self._file and not self._file.closed:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text_cell(" ".join(value.splitlines()))
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else float(value)
    return value


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
