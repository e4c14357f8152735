"""The folder of a report. It loses only the figures of an earlier report on the same folders."""

import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpifed.core.drafts import replacing
from mpifed.report import destination
from mpifed.report.fonts import Fonts
from mpifed.report.style import Picture, frame_of
from mpifed.results.files import write_text
from mpifed.results.finding import PLOT_LIST

_UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class Output:
    def __init__(
        self,
        folder: Path,
        paths: Sequence[Path],
        formats: Sequence[str],
        warn: Callable[[str], None],
    ) -> None:
        """`paths` are the folders that the report shows."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._formats, self._warn = folder, formats, warn
        self._earlier: dict[str, str] = {}
        self._written: dict[str, str] = {}
        self._stems: list[str] = []
        self._fonts = Fonts(warn)
        with suppress(OSError, ValueError, TypeError, RecursionError):
            self._earlier = dict(json.loads((folder / PLOT_LIST).read_bytes()))
        if not destination.is_about(folder, paths):
            self._keep_earlier_report()
            destination.record_subject(folder, paths)

    def save(self, picture: Picture) -> tuple[str, bytes]:
        """Gives the name of the picture's files, and its PNG."""
        stem = re.sub(r"[^\w-]+", "_", picture.name)[:100]  # a metric's name is the user's
        while stem in self._stems:
            stem += "_"
        self._stems.append(stem)
        self._fonts.apply(picture.figure)
        contents, frame = {}, frame_of(picture.figure)
        for kind in dict.fromkeys(["png", *self._formats]):
            buffer, metadata = io.BytesIO(), _UNDATED.get(kind)
            picture.figure.savefig(buffer, format=kind, metadata=metadata, bbox_inches=frame)
            contents[kind] = buffer.getvalue()
        for kind in self._formats:
            self.write(f"{stem}.{kind}", contents[kind])
        return stem, contents["png"]

    def write(self, name: str, content: bytes) -> Path:
        path = self._folder / name
        if path.is_file() and not self._is_ours(path) and path.read_bytes() != content:
            self._set_aside(path)
        with replacing(path) as draft:
            draft.write_bytes(content)
        self._written[name] = hashlib.sha256(content).hexdigest()
        self._list(self._earlier | self._written)  # now, in case this call is interrupted
        return path

    def remove_stale(self) -> None:
        stale = self._earlier.keys() - self._written.keys()
        for path in [own for own in self._folder.iterdir() if own.name in stale and own.is_file()]:
            if self._is_ours(path):
                path.unlink()
        self._list(self._written)

    def _keep_earlier_report(self) -> None:
        listed = (own for own in self._folder.iterdir() if own.name in self._earlier)
        if files := [own for own in listed if own.is_file() and self._is_ours(own)]:
            spares = (self._folder / f".earlier-{number}" for number in itertools.count(1))
            (spare := next(own for own in spares if not own.exists())).mkdir()
            for file in files:
                file.rename(spare / file.name)
            self._warn(f"the report that was here may show other runs, so it is kept in {spare}.")

    def _is_ours(self, path: Path) -> bool:
        """A figure that was edited since has become the user's."""
        return hashlib.sha256(path.read_bytes()).hexdigest() == self._earlier.get(path.name)

    def _set_aside(self, path: Path) -> None:
        spares = (path.with_stem(f"{path.stem}.yours-{number}") for number in itertools.count(1))
        spare = path.rename(next(own for own in spares if not own.exists()))
        self._warn(f"your own {path} is kept as {spare.name}.")

    def _list(self, hashes: dict[str, str]) -> None:
        write_text(self._folder / PLOT_LIST, json.dumps(hashes, indent=1) + "\n")
