"""Making a results folder that no other job can enter."""

from contextlib import ExitStack
from pathlib import Path

from mpifed.core.config import absolute
from mpifed.results import folder as names
from mpifed.results import lock


def new_folder(results: str, name: str, dataset: str, ranks: int, stack: ExitStack) -> Path:
    """`stack` holds its lock."""
    folder = names.create(Path(absolute(results)), name, dataset, ranks)
    stack.enter_context(lock.holding(folder))
    return folder
