"""What a user may say about a table in its spec, as in `file.csv:decimal=comma`."""

from dataclasses import dataclass
from typing import Literal

from mpifed.core.values import Count

Mark = Literal["point", "comma"]


@dataclass(frozen=True, kw_only=True)
class Params:
    separator: str | None = None  # a character, or its name
    decimal: Mark | None = None
    header: Literal["none"] | Count | None = None  # the line that holds the names
    quotes: bool = True  # whether they enclose cells
    encoding: str | None = None
    missing: tuple[str, ...] = ()  # more spellings of a missing value
    categorical: tuple[str, ...] = ()  # columns that hold categories, whatever they look like
    verbatim: tuple[str, ...] = ()  # columns in which letter case counts and "NA" is a value


def hint(param: str) -> str:
    """The words that tell a user how to give a parameter."""
    return f"add :{param} after the path"
