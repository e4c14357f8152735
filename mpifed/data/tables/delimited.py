"""Cutting delimited text into columns.

The `csv` module does it, not a faster parser, because it alone knows the line of each row and
takes both ragged titles and a space before a quote.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from mpifed.core.errors import InputError
from mpifed.data.tables import layout, names
from mpifed.data.tables.cells import TEXT, among, tidy, tidy_text
from mpifed.data.tables.params import Params, hint
from mpifed.data.tables.table import Table

Record = tuple[int, list[str]]  # a row's first line, and its cells

_BATCH_CELLS = 20_000
_FOOTER_ROWS = 10
_NO_SEPARATOR = "\x1f"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average):?", re.IGNORECASE)


def parse(text: str, file: Path, params: Params, free: str | None = None) -> tuple[Table, str]:
    """The table in a text, and its separator. The column of `free` text is not tidied."""
    declared = _SEP_LINE.match(text)
    text = text[declared.end() :] if declared else text
    if free and names.key(text.partition("\n")[0].strip('"')) == names.key(free):
        params, separator = replace(params, header=1), _NO_SEPARATOR  # the texts are all there is
    elif params.separator:
        separator = layout.named_separator(params.separator)
    else:
        separator = declared[1] if declared else layout.find_separator(text)

    records = _records(text, separator, file, params.quotes)
    if isinstance(params.header, int):
        header_line = params.header
        records = itertools.dropwhile(lambda record: record[0] < header_line, records)
    sample = list(itertools.islice(records, layout.SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{file} has no rows.")
    start, has_header = 0, params.header != "none"
    if params.header is None:
        start, has_header = layout.find_header([row for _, row in sample], str(file))
    first_line, first_row = sample[start]
    notes = [f"skipped what stands above line {first_line} of {file.name}"] if start else []

    titles = [tidy_text(cell) if has_header else "" for cell in first_row]
    body: Iterator[Record] = itertools.chain(sample[start + has_header :], records)
    if has_header:  # files that were joined end to end repeat it
        body = (record for record in body if record[1] != first_row)
    least = max((i + 1 for i, title in enumerate(titles) if title), default=len(titles))
    cells, lines = _cells(_without_footer(body, file, notes), len(titles), least, file)

    def column(position: int) -> pa.Array:
        return cells.take(np.arange(position, len(cells), len(titles)))

    tidied = [tidy(column(position)) for position in range(len(titles))]
    positions = _name(tidied, titles, file)
    free = names.find_if_there(free, list(positions))
    columns = {name: column(i) if name == free else tidied[i] for name, i in positions.items()}
    table = Table(columns, [str(file)], np.zeros_like(lines), lines, has_header, notes)
    return table, separator


def _records(text: str, separator: str, file: Path, quotes: bool) -> Iterator[Record]:
    """The rows that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if separator == " ":
        text = re.sub(r" +$", "", text, flags=re.MULTILINE)
    elif '" ' in text:
        text = re.sub(f'" +(?={re.escape(separator)}|$)', '"', text, flags=re.MULTILINE)
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="\n")
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for row in reader:
            if row and (row[0].strip() or "".join(row).strip()):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: a cell's quotes are broken ({error}). "
            "Close the quote, and double each quote inside a cell. If quotes are plain text in "
            f"this file, {hint('quotes=false')}."
        ) from None


def _without_footer(records: Iterator[Record], file: Path, notes: list[str]) -> Iterator[Record]:
    """Holds rows back, to leave out remarks and totals at the end."""
    held: list[Record] = []
    while batch := list(itertools.islice(records, layout.SAMPLE_ROWS)):
        yield from held[: -layout.SAMPLE_ROWS]
        held = held[-layout.SAMPLE_ROWS :] + batch
    end = len(held)
    while end > max(1, len(held) - _FOOTER_ROWS) and _is_footer(held[end - 1][1], held[: end - 1]):
        end -= 1
    if end < len(held):
        notes.append(f"skipped the footer of {file.name}, from line {held[end][0]}")
    yield from held[:end]


def _is_footer(row: list[str], above: list[Record]) -> bool:
    filled = [(i, cell.strip()) for i, cell in enumerate(row) if cell.strip()]
    position, first = filled[0]
    if any(other[position : position + 1] == [row[position]] for _, other in above):
        return False
    width = len(above[0][1])
    is_remark = len(filled) == 1 and position == 0 and (width > 2 or len(row) < width)
    return bool(_SUMMARY.fullmatch(first)) or (is_remark and not layout.is_number(first))


def _cells(
    records: Iterable[Record], width: int, least: int, file: Path
) -> tuple[pa.Array, np.ndarray]:
    """All cells, row by row, and each row's line."""
    batches, lines = [], []
    cells: list[str] = []
    for line, row in records:
        if len(row) != width:
            if len(row) < least or "".join(row[width:]).strip():
                raise InputError(
                    f"{file}, line {line}: {len(row)} cells, but the table has {width} columns. "
                    "Complete the row, or quote the cells that hold the separator. If the layout "
                    f"was misread, {hint('separator=NAME,header=LINE')}."
                )
            row = (row + [""] * width)[:width]
        lines.append(line)
        cells += row
        if len(cells) >= _BATCH_CELLS:
            batches.append(pa.array(cells, TEXT))
            cells = []
    if not lines:
        raise InputError(f"{file} has a header but no rows.")
    return pa.concat_arrays([*batches, pa.array(cells, TEXT)]), np.array(lines)


def _name(columns: list[pa.Array], titles: list[str], file: Path) -> dict[str, int]:
    """The columns' positions by name, without the empty margins. Without names, they count."""
    used = [i for i, cells in enumerate(columns) if titles[i] or not among(cells, [""]).all()]
    if not any(titles):
        return {str(i): i for i in range(used[-1] + 1)}
    titles = [titles[i] or f"Unnamed: {position}" for position, i in enumerate(used)]
    names.check_distinct(titles, str(file))
    return dict(zip(titles, used, strict=True))
