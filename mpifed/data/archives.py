"""Unpacking archives that nobody vouches for: plain files only, in one folder, up to a limit."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from stat import S_IFDIR, S_IFMT, S_IFREG
from typing import IO

from mpifed.core.errors import InputError
from mpifed.core.heartbeat import beat
from mpifed.core.progress import progress

SUFFIXES = (".tar", ".tar.gz", ".tar.bz2", ".zip", ".lzma")
MAX_FILES = 100_000

# zipfile raises RuntimeError for a password and for a compression that it does not know
_DAMAGE = (EOFError, RuntimeError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_Members = Iterator[tuple[str, IO[bytes]]]


def unpack(
    archive: Path, folder: Path, limit: int, rename: Callable[[str], str | None] = str
) -> None:
    """Write the archive's files, at most `limit` bytes in all, under `folder`.

    `rename` gives each its path there, or None to leave it out. A failure leaves part of the
    files behind, so `folder` should be a draft. An error of the disk is raised as it is.
    """
    written = 0
    try:
        with progress(f"unpacking {archive.name}", None, "MB") as advance:
            for count, (name, content) in enumerate(_members(archive), 1):
                beat()
                if count > MAX_FILES:
                    raise InputError(f"{archive} holds more than the limit of {MAX_FILES:,} files.")
                if (kept := rename(name)) is None:
                    continue
                with _create(folder, kept, archive) as file:
                    while block := content.read(1 << 20):
                        if (written := written + len(block)) > limit:
                            raise InputError(
                                f"{archive} unpacks to more than the limit of {limit:,} bytes."
                            )
                        file.write(block)
                        advance(len(block) / 1e6)
                        beat()
    except (OSError, *_DAMAGE) as error:
        if getattr(error, "errno", None):  # the disk's fault; gzip and bz2 give no number
            raise
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{archive} is cut off, corrupt or no archive: {cause}.") from None


def _create(folder: Path, name: str, archive: Path) -> IO[bytes]:
    path = PurePosixPath(name)
    target = folder / path
    climbs = ".." in path.parts or PureWindowsPath(name).anchor
    if climbs or not target.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{archive} would write outside its folder, to {name!r}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.open("wb")


def _members(archive: Path) -> _Members:
    if archive.suffix == ".lzma":
        with lzma.open(archive) as content:
            yield archive.stem, content
    else:
        yield from (_zip_members if archive.suffix == ".zip" else _tar_members)(archive)


def _zip_members(archive: Path) -> _Members:
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            if S_IFMT(member.external_attr >> 16) not in (0, S_IFREG, S_IFDIR):
                raise _not_plain(archive, member.filename)
            if not member.is_dir():
                with opened.open(member) as content:
                    yield member.filename, content


def _tar_members(archive: Path) -> _Members:
    with tarfile.open(archive) as opened:
        for member in opened:
            if member.isfile() and (content := opened.extractfile(member)):
                yield member.name, content
            elif not member.isdir():
                raise _not_plain(archive, member.name)
        # tarfile stops before the checksum at the end of a compressed stream
        while opened.fileobj and opened.fileobj.read(1 << 20):
            beat()


def _not_plain(archive: Path, name: str) -> InputError:
    return InputError(f"{archive} holds a link or a device, {name!r}; only files are unpacked.")
