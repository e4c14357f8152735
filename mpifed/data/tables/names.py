"""Finding a column by what a user calls it."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from mpifed.core.errors import InputError, suggest
from mpifed.data.tables.params import hint


def key(name: str) -> str:
    """What all spellings of a name share.

    >>> key(" Patient ID") == key("patient_id")
    True
    """
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def natural(text: str) -> list[str | int]:
    """A sort key that puts x2 before x10."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def listing(names: Sequence[str], most: int = 30) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def find(wanted: str, names: Sequence[str], what: str) -> str:
    """The column of that name, else at that position. `what` begins the error."""
    by_key = {key(name): name for name in names}
    if re.fullmatch(r"-\d+", wanted.strip()) is None and key(wanted) in by_key:
        return by_key[key(wanted)]
    problem = f"{what}: there is no column {wanted!r}."
    if re.fullmatch(r"-?\d+", wanted.strip()):
        if -len(names) <= int(wanted) < len(names):
            return names[int(wanted)]
        raise InputError(f"{problem} Positions run from 0 to {len(names) - 1}; -1 is the last.")
    if all(name.isdigit() for name in names):
        raise InputError(
            f"{problem} No header was found: give a position from 0 to {len(names) - 1}, "
            f"or {hint('header=1')} if line 1 holds the names."
        )
    close = suggest(wanted.strip(), names)
    advice = close if close.startswith("Did") else f"The columns are: {listing(names)}."
    raise InputError(f"{problem} {advice}")


def find_if_there(wanted: str | None, names: Sequence[str]) -> str | None:
    with suppress(InputError):
        return None if wanted is None else find(wanted, names, "")
    return None


def check_distinct(names: Sequence[str], source: str) -> None:
    seen: dict[str, int] = {}
    for position, name in enumerate(names):
        if (first := seen.setdefault(key(name), position)) != position:
            raise InputError(
                f"{source}: columns {first} and {position} (counted from 0) are both called "
                f"{name!r}. Rename one, or {hint('header=N')} if the names are on another line."
            )
