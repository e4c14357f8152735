"""Reading text in the encodings that editors and spreadsheets save it in, and as TOML or JSON."""

import codecs
import json
import re
import tomllib
from typing import Any

from mpifed.core.errors import InputError
from mpifed.core.limits import check_depth, check_nesting

# A string or a comment. One that is never closed matches too, or the search would be quadratic.
TOML_TEXT = (
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*+"?|'''
    r"'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*"
)
_TOML_TOKEN = re.compile(rf"{TOML_TEXT}|(?P<huge>\b\d\w{{1000}})|[\[\]{{}}.,=\n]", re.DOTALL)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode(raw: bytes) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252 bytes, with Unix line ends.

    >>> decode("né\\r\\n".encode("utf-16")) == decode("né\\r".encode("cp1252")) == "né\\n"
    True
    """
    try:
        text = raw.decode(_wide_encoding(raw) or "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def parse_toml(content: str) -> dict[str, Any]:
    """The depth is checked first: tomllib's memory grows with the square of a dotted key's."""
    depth = dots = 0
    for match in _TOML_TOKEN.finditer(content):
        if match["huge"]:
            raise InputError("a number may have 1,000 digits at most.")
        token = match[0]
        depth += (token in "[{") - (token in "]}")
        dots = 0 if token in ",=\n" else dots + (token == ".")
        check_depth(depth + dots)
    table = tomllib.loads(content)
    check_nesting(list(table.values()))
    return table


def parse_json(content: str | bytes) -> Any:
    """Nesting that is too deep is a ValueError, like any other damage."""
    try:
        check_nesting(value := json.loads(content))
    except (RecursionError, InputError):
        raise ValueError("it is nested too deep") from None
    return value


def _wide_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    head = raw[:400]
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > 0.7 * len(high_bytes):
            return encoding
    return None
