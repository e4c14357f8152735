"""Drafts: a file or a folder is written under a name of its own, and then renamed into place."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpifed.core import leases
from mpifed.core.errors import naming_file

PREFIX = ".draft-"
_TOKEN_LENGTH = 12


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """A draft that takes the place of `path` once the block has ended without an error."""
    draft = draft_of(path)
    try:
        with naming_file(path):
            yield draft
            if durable:
                flush(draft)
            leases.confirm()
            draft.replace(path)
            if durable:
                flush(path.parent)
    except BaseException:
        remove(draft)
        raise


@contextmanager
def replacing_all(path: Path) -> Iterator[Path]:
    """Like `replacing`, but a draft that is a folder may also take the place of a full one."""
    old = draft_of(path)
    with replacing(path) as draft:
        yield draft
        if path.is_dir():
            path.rename(old)
    remove(old)


def draft_of(path: Path) -> Path:
    """A name that no other process uses. It ends as `path` does, since libraries go by that."""
    return path.with_name(f"{PREFIX}{uuid.uuid4().hex[:_TOKEN_LENGTH]}-{path.name}")


def take_over(path: Path) -> Iterator[Path]:
    """The drafts of `path` that others have left, for the holder of its lease.

    Each is renamed, so that a writer who was only paused can no longer publish it.
    """
    for left in list(path.parent.glob(f"{PREFIX}{'?' * _TOKEN_LENGTH}-{glob.escape(path.name)}")):
        with suppress(FileNotFoundError):
            yield left.rename(draft_of(path))


@contextmanager
def building(folder: Path, work: str) -> Iterator[None]:
    """Be the one process that writes a draft of `folder`. `work` is what others wait for."""
    with leases.waiting_for(folder.with_name(f".{folder.name}.in-use"), work):
        yield


def remove_left(path: Path) -> None:
    """Delete the drafts of killed processes. The caller is `building` this path."""
    for left in take_over(path):
        remove(left)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(draft: Path) -> None:
    with suppress(OSError):  # it must not hide the error that came first
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
