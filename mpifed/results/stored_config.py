"""Reading a config file, which may be the one that an older run stored."""

import os
from pathlib import Path
from typing import Any

from mpifed.core.config import read_config
from mpifed.core.settings import FIELDS, Fields, parse_values, plain
from mpifed.results import folder as names
from mpifed.results import older_defaults


def read_settings(file: str | os.PathLike[str], fields: Fields = FIELDS) -> dict[str, Any]:
    """A run's own config.toml repeats the run, so it has the defaults of the run's day."""
    path, given = Path(file).expanduser(), read_config(file, fields)
    manifest = path.with_name(names.MANIFEST)
    if path.name != names.CONFIG or not manifest.is_file():
        return given
    if "defaults" in names.read_json(manifest, names.FORMAT, ()):
        return given
    older = older_defaults.spelled_out({key: plain(value) for key, value in given.items()})
    return given | parse_values({k: v for k, v in older.items() if k in fields}, fields)
