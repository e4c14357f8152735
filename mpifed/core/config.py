"""Settings from a TOML file, and the paths that settings hold."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mpifed.core import text
from mpifed.core.errors import InputError, naming
from mpifed.core.settings import FIELDS, Fields, parse_values
from mpifed.core.specs import Spec, Specs

MAX_CONFIG_BYTES = 1 << 20
_PATH_SETTINGS = ("data_dir", "init_weights", "resume")
_ODD_SPACE = re.compile(rf"({text.TOML_TEXT})|[^\S\n]|[\u200b\ufeff]", re.DOTALL)
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def read_config(file: str | os.PathLike[str], fields: Fields = FIELDS) -> dict[str, Any]:
    """The settings in a TOML file. Its paths are tried beside the file, then as they stand."""
    path = Path(file).expanduser()
    table = read_toml(path)
    with naming(path):
        if "sweep" in table:
            raise InputError("it has a [sweep] table, so it is a file for `mpifed sweep`.")
        return settings_in(table, path, fields)


def read_toml(path: Path, mend: Callable[[str], str] = str) -> dict[str, Any]:
    try:
        with path.open("rb") as stream, naming(path):
            if len(raw := stream.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
                raise InputError("a config file may hold 1 MiB at most.")
            content = text.decode(raw)
            # Text from a web page brings non-breaking spaces, which TOML takes only in strings.
            return text.parse_toml(mend(_ODD_SPACE.sub(lambda match: match[1] or " ", content)))
    except OSError as error:
        raise InputError(f"cannot read the config file {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def settings_in(table: Mapping[str, Any], path: Path, fields: Fields = FIELDS) -> dict[str, Any]:
    """The settings in a table of the file at `path`."""

    def beside(name: str) -> str:
        return str(path.parent / name) if os.path.exists(path.parent / name) else name

    return map_paths(parse_values({k: _unquoted(v) for k, v in table.items()}, fields), beside)


def _unquoted(value: Any) -> Any:
    """A spec's table with "0.9" as 0.9. The user's own code may want text, so it gets text."""
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if not isinstance(value, dict) or ".py:" in str(value.get("name")):
        return value
    return {
        key: tomllib.loads(f"v = {item}")["v"]
        if key != "name" and isinstance(item, str) and _LITERAL.fullmatch(item.strip())
        else item
        for key, item in value.items()
    }


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def map_paths(values: Mapping[str, Any], move: Callable[[str], str]) -> dict[str, Any]:
    """The settings with `move` applied to each path of an input."""

    def moved(value: Any) -> Any:
        if isinstance(value, Specs):
            return Specs(map(moved, value))
        if isinstance(value, Spec) and value.file:
            return dataclasses.replace(value, file=move(value.file))
        if isinstance(value, Spec) and value.is_pretrained and "name" in value.params:
            place = move(str(value.params["name"]))  # only a folder moves, not a name on the hub
            return Spec("hf", value.params | {"name": place}) if os.path.isdir(place) else value
        if isinstance(value, Spec) and looks_like_path(value):
            return dataclasses.replace(value, name=move(value.name))
        return value

    return {
        key: move(value) if key in _PATH_SETTINGS and value is not None else moved(value)
        for key, value in values.items()
    }


def looks_like_path(spec: Spec) -> bool:
    """Built-in names hold no dot and no slash."""
    return not spec.file and not spec.is_object and bool(set(spec.name) & {".", os.sep})
