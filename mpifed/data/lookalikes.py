"""Telling apart data sets that share a format, so that one is never taken for another.

Each function names the data that some files hold if it is known not to be the one wanted. A
damaged file passes, since its reader will say what is wrong with it.
"""

import gzip
import sqlite3
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np

_FIRST_LABELS: dict[tuple[int, ...], str] = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion-mnist",
}
_TFF_FEATURES = {
    "pixels": "emnist",
    "snippets": "shakespeare",
    "tokens": "stackoverflow",
    "coarse_label": "fed-cifar100",
}


def of_mnist(wanted: str, files: list[Path]) -> str | None:
    try:
        found = _FIRST_LABELS.get(_first_labels(files))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
        return None
    return None if found == wanted else found


def of_cifar(wanted: str, files: list[Path]) -> str | None:
    found = "cifar10" if any("batch" in file.name for file in files) else "cifar100"
    return None if found == wanted else found


def of_tff(wanted: str, files: list[Path]) -> str | None:
    if wanted == "emnist" and any("digitsonly" in file.name for file in files):
        return "only the digits of EMNIST (emnist:digits=true)"
    try:
        features = _tff_features(files[0])
    except (OSError, KeyError, StopIteration, sqlite3.Error):
        return None
    found = next((name for key, name in _TFF_FEATURES.items() if key.encode() in features), None)
    return None if found == wanted.removesuffix("-digits") else found


def of_gldv2(wanted: str, files: list[Path]) -> str | None:
    lists = [file.name for file in files if file.suffix == ".csv"]
    found = {"gld23k" if name.startswith("mini_") else "gld160k" for name in lists}
    if wanted in found:
        return None
    return "gld23k (gldv2:small=true)" if "gld23k" in found else "the lists of gld160k"


def _first_labels(files: list[Path]) -> tuple[int, ...]:
    for file in files:
        if file.suffix == ".npz":
            with np.load(file) as arrays:
                return tuple(arrays["y_train"].ravel()[:10].tolist())
        if "train-labels" in file.name:
            with file.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                return tuple(stream.read(18)[8:])
    return ()


def _tff_features(file: Path) -> bytes:
    """Some bytes that contain the names of the first example's features."""
    import h5py

    if h5py.is_hdf5(file):
        with h5py.File(file, "r", locking=False) as opened:
            return " ".join(next(iter(opened["examples"].values()))).encode()
    with closing(sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True)) as database:
        rows = database.execute("SELECT serialized_example_proto FROM examples LIMIT 1")
        example = next(rows)[0]
    # In the proto a name follows the tag 10 and its length, unlike the same word in a text
    names = (key.encode() for key in _TFF_FEATURES)
    return b" ".join(name for name in names if bytes([10, len(name)]) + name + b"\x12" in example)
