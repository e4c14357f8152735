"""From the settings to a store in the cache, which is prepared once."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpifed.core import user_code
from mpifed.core.errors import InputError
from mpifed.core.settings import Settings, flag
from mpifed.core.specs import Spec
from mpifed.core.streams import stream
from mpifed.core.trees import row_count, take
from mpifed.data import cache, formats, sidecar, store
from mpifed.data.readers import arrays
from mpifed.data.source import TEST_SHARE, Chunk, Fit, Options, Source
from mpifed.data.tables import recoding

_TABLE_SETTINGS = ("label_column", "client_column", "group_column", "split_column", "drop_columns")


@dataclass(frozen=True)
class Stored:
    name: str
    folder: Path
    has_own_test: bool  # false for a table, whose encoder says where it was fitted
    notes: tuple[str, ...] = ()


def store_dataset(
    settings: Settings, *, held_out: np.ndarray | None = None, fit: Fit | None = None
) -> Stored:
    """A table is encoded without a look at the training rows `held_out`, or by a given `fit`."""
    spec = settings.dataset
    options = dataclasses.replace(_options(settings), held_out=held_out, fit=fit)
    if spec.file or spec.is_object:
        _refuse_columns(settings)
        options = _without_table_options(options)
        read = _python_reader(spec, options)
        entry = _entry(arrays.digest(read()), read, options, str(spec))
        return Stored(Path(spec.file).stem if spec.file else "arrays", *entry)

    found = formats.locate(spec, settings.data_dir)
    if found.reader not in formats.TABLE_READERS:
        _refuse_columns(settings)
    files = found.reader.files(found.path)
    described = sidecar.find(files)
    if found.reader not in formats.TABLE_READERS and not described:
        options = _without_table_options(options)
    options = dataclasses.replace(options, params=found.params, is_export=described is not None)

    def read_files() -> Source:
        read = partial(found.reader.read, found.path, options)
        if not described:
            return read()
        return recoding.refitted(lambda: sidecar.apply(described, read()), options)

    key = cache.stamp([*files, *([described] if described else [])])
    entry = _entry(key, read_files, options, str(found.path))
    name = found.path.name.partition(".")[0] if formats.is_path(spec) else spec.name
    return Stored(name or "data", *entry, tuple(found.notes))


def _options(settings: Settings) -> Options:
    options = Options(
        **{key: getattr(settings, key) for key in _TABLE_SETTINGS},
        group_ids=settings.group_ids,
        encoder_rows="test" if settings.encoder_rows == "test" else "train",
        target_scaling=settings.target_scaling or "standardize",
        uint8_pixels=settings.uint8_pixels,
        task=settings.task,
        seed=settings.split_seed,
    )
    wants_public = settings.privacy and not settings.encoder_rows
    return dataclasses.replace(options, encoder_rows="test if given") if wants_public else options


def _without_table_options(options: Options) -> Options:
    """So that other data is stored once, whatever they are."""
    return Options(uint8_pixels=options.uint8_pixels, task=options.task, seed=options.seed)


def _entry(
    content: Any, read: Callable[[], Source], options: Options, label: str
) -> tuple[Path, bool]:
    """The folder, and whether it serves all seeds, as that of data with a fixed test split does."""
    key = dataclasses.asdict(options)
    if options.held_out is not None:
        key["held_out"] = hashlib.sha256(options.held_out.tobytes()).hexdigest()
    seeded, unseeded = [content, key], [content, key | {"seed": None}]
    if folder := cache.find("data", unseeded):
        return folder, True
    if folder := cache.find("data", seeded):
        return folder, False
    source = read()
    uses_seed = not source.has_test or source.description.kind == "table"
    if not source.has_test:
        source = _with_test_split(source, options.seed)
    if options.task and source.description.task != options.task:
        source = _with_task(source, options, label)
    write = partial(store.write, source=source, label=label, uint8_pixels=options.uint8_pixels)
    return cache.entry("data", seeded if uses_seed else unseeded, write), not uses_seed


def _python_reader(spec: Spec, options: Options) -> Callable[[], Source]:
    with user_code.blame(f"the data set {spec}"):
        value = user_code.load(spec.file, spec.name) if spec.file else spec.target
        value = value(**spec.params) if callable(value) else value

    def read() -> Source:
        try:
            return arrays.source(arrays.from_python(value), options)
        except InputError as error:
            raise InputError(f"the data set {spec}: {error}") from None

    return read


def _refuse_columns(settings: Settings) -> None:
    for key in _TABLE_SETTINGS:
        if getattr(settings, key):
            raise InputError(f"{flag(key)} is for table files, and {settings.dataset} is none.")


def _with_task(source: Source, options: Options, label: str) -> Source:
    if source.description.encoder:
        raise InputError(f"{label} was encoded for {source.description.task}, not {options.task}.")
    described = dataclasses.replace(source.description, task=options.task)
    return dataclasses.replace(source, description=described)


def _with_test_split(source: Source, seed: int) -> Source:
    rng = stream(seed, "test split")

    def chunks() -> Iterator[Chunk]:
        seen = 0
        for chunk in source.chunks:
            rows = row_count(chunk.y)
            if chunk.groups is None:
                due = int((seen + rows) * TEST_SHARE) - int(seen * TEST_SHARE)
                is_test = rng.permutation(rows) < due
            else:  # a group may come in several chunks, so its own number decides
                numbers, places = np.unique(chunk.groups, return_inverse=True)
                draws = [stream(seed, "test group", n % 2**32).random() for n in numbers.tolist()]
                is_test = np.array(draws)[places] < TEST_SHARE
            seen += rows
            yield _rows_of(chunk, ~is_test)
            yield dataclasses.replace(_rows_of(chunk, is_test), split="test")

    note = f"it has no test split, so {TEST_SHARE:.0%} was held out, with seed {seed}"
    described = dataclasses.replace(source.description, notes=[*source.description.notes, note])
    return dataclasses.replace(source, chunks=chunks(), description=described, has_test=True)


def _rows_of(chunk: Chunk, chosen: np.ndarray) -> Chunk:
    owners = chunk.owners
    if owners is not None and not isinstance(owners, str):
        owners = np.asarray(owners)[chosen]
    groups = None if chunk.groups is None else chunk.groups[chosen]
    return Chunk(chunk.split, take(chunk.x, chosen), take(chunk.y, chosen), owners, groups)
