"""The keys of a sweep file and their values: `lr = [...]`, or `algorithm.mu = [...]`."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from mpifed.core.config import settings_in
from mpifed.core.errors import InputError, suggest
from mpifed.core.settings import FIELDS, parse_values, plain
from mpifed.core.specs import Spec, format_value

SPECS = [key for key, field in FIELDS.items() if Spec in (field.type, *get_args(field.type))]
# They change neither the weights nor the scores, so a cell is the same under any of their values.
INCIDENTAL = (
    "results name resume data_dir checkpoint_every tensorboard profile threads gpus server_trains "
    "state_memory timeout"
).split()
_MAX_KEYS, _MAX_VALUES = 100, 20_000
_ONE_FOR_A_PROCESS = ("op_threads", "deterministic", "backend")
_SWEEP_TABLE = re.compile(r"^[ \t]*\[+[ \t]*sweep\b", re.MULTILINE)
_DOTTED = re.compile(rf"^([ \t]*)((?:{'|'.join(SPECS)})\.[\w-]+)(?=[ \t]*=)", re.MULTILINE)


class Choice(NamedTuple):
    value: Any  # None unsets a setting
    shown: str | int | float  # in tables and legends


Axes = dict[str, list[Choice]]


def quote_dotted_keys(toml: str) -> str:
    """TOML refuses `algorithm.mu` after `algorithm = "fedprox"`, unless the key is in quotes."""
    start = match.start() if (match := _SWEEP_TABLE.search(toml)) else len(toml)
    return toml[:start] + _DOTTED.sub(r'\1"\2"', toml[start:])


def read_axes(table: Mapping[str, Any], path: Path) -> Axes:
    """A list gives the values to try, and anything else is one value."""
    axes: Axes = {}
    pairs = _flattened(table)
    if len(pairs) > _MAX_KEYS or sum(len(v) for _, v in pairs if type(v) is list) > _MAX_VALUES:
        raise InputError(f"a table may have {_MAX_KEYS} keys and {_MAX_VALUES:,} values at most.")
    for key, values in pairs:
        setting = setting_of(key)
        if setting in (*INCIDENTAL, *_ONE_FOR_A_PROCESS):
            raise InputError(f"{setting} is the same for all cells, so it goes above [sweep].")
        if key in axes:
            raise InputError(f"{key} is given twice.")
        if values == []:
            raise InputError(f"the list for {key} is empty. An empty list as a value is [[]].")
        axes[key] = [_choice(key, v, path) for v in (values if type(values) is list else [values])]
        shown = [choice.shown for choice in axes[key]]
        if len(set(shown)) < len(shown):
            twice = next(value for value in shown if shown.count(value) > 1)
            raise InputError(f"the list for {key} holds {twice} twice.")
    return axes


def setting_of(key: str) -> str:
    """The setting that a key, dotted or not, belongs to."""
    setting, dot, _ = key.partition(".")
    if setting not in FIELDS:
        hint = suggest(setting, [*FIELDS, "case", "best_by", "best_per"])
        raise InputError(f"there is no setting {setting!r}. {hint}")
    if dot and setting not in SPECS:
        raise InputError(f"{setting} has no parameters, so there is no {key}.")
    return setting


def with_parameter(given: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    setting, _, parameter = key.partition(".")
    if not isinstance(spec := given.get(setting, FIELDS[setting].default), Spec):
        raise InputError(
            f"{key} is a parameter of the {setting}, and there is none. Put the two in a "
            "[[sweep.case]]."
        )
    return {**given, setting: dataclasses.replace(spec, params=spec.params | {parameter: value})}


def _flattened(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """`algorithm = {name = "fedprox", mu = [...]}` is two keys, and `algorithm.name` the first."""
    pairs: list[tuple[str, Any]] = []
    for key, value in table.items():
        is_nested = isinstance(value, dict)
        pairs += [(f"{key}.{k}", v) for k, v in value.items()] if is_nested else [(key, value)]
    return [(key.replace("-", "_").removesuffix(".name"), value) for key, value in pairs]


def _choice(key: str, value: Any, path: Path) -> Choice:
    if "." in key:
        return Choice(value, _shown(value))
    # TOML has no word for "no value", and --preprocess has a "none" of its own.
    if value == "none" and FIELDS[key].default in (None, ()) and key != "preprocess":
        return Choice(None, "none")
    as_written = plain(parse_values({key: value})[key])
    return Choice(settings_in({key: value}, path)[key], _shown(as_written))


def _shown(value: Any) -> str | int | float:
    return value if type(value) in (str, int, float) else format_value(value)
