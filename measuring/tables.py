"""Rows as CSV text that Excel and pandas read as it is, and such text as rows again."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from unite.data.points.table import guarded

Row = dict[str, Any]

BOM = "\ufeff"  # without which Excel takes UTF-8 for the system's own encoding
EXCEL_ROWS = 2**20 - 1  # below the header

_FIRST = ("image", "page", "frame", "time", "task", "zone", "zone_number", "id", "class")
_TEXT = {"image", "task", "zone", "class", "unit", "depth", "corrected", "familiarity", "note"}
_PLACES = {"x", "y", "longitude", "latitude", "time"}  # large numbers, whose last digits matter
_ROWS_AT_A_TIME = 4096
_FORMULA = re.compile(r"['\s]*[=+\-@]|'")
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")  # which every program shows as it is written
_NO_TEXT_TO_PANDAS = re.compile(r"(?i)nan|n/?a|<na>|null|none|inf|infinity")


def cell(column: str, value: Any) -> str:
    """Return a value's text in a column. What is not known is empty."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return ""
        if column in _PLACES:
            return f"{value:.10g}"
        return f"{value:.6g}" if abs(value) < 999_999 else f"{value:.0f}"
    if isinstance(value, str):
        return _as_text(value, is_file=column in ("image", "corrected"))
    if value is None:
        return ""
    return cell(column, value.item()) if hasattr(value, "item") else str(value)


@lru_cache(maxsize=4096)
def _as_text(name: str, is_file: bool) -> str:
    """Put an apostrophe before a name that would be read as a formula, a number, a date or nothing.

    A file's suffix keeps it from being any but the first.
    """
    is_changed = bool(_FORMULA.match(name))
    if not (is_file or is_changed or _WHOLE_NUMBER.fullmatch(name)):
        bare = name.strip()
        is_changed = guarded(bare, "class") != bare or bool(_NO_TEXT_TO_PANDAS.fullmatch(bare))
    return f"'{name}" if is_changed else name


def value_of(column: str, text: str) -> Any:
    """Return the value that a cell stands for."""
    if not text:
        return None
    if column in _TEXT or text.startswith("'"):
        return text.removeprefix("'")
    if text in ("True", "False"):
        return text == "True"
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def columns_of(keys: Iterable[Iterable[str]]) -> list[str]:
    """Return the columns of rows that have these keys. Those that name a row come first."""
    columns: list[str] = []
    for of_row in dict.fromkeys(map(tuple, keys)):
        place = len(columns)
        for key in reversed(of_row):  # so that a new column goes before the one that it preceded
            if key in columns:
                place = columns.index(key)
            else:
                columns.insert(place, key)
    return [key for key in _FIRST if key in columns] + [k for k in columns if k not in _FIRST]


def lines_of(cells: Iterable[Iterable[str]]) -> Iterator[str]:
    """Yield the lines of rows of cells, some thousands at a time."""
    rows = iter(cells)
    while some := list(islice(rows, _ROWS_AT_A_TIME)):
        csv.writer(text := io.StringIO()).writerows(some)
        yield text.getvalue()


def body_of(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[str]:
    """Yield the text of rows in pieces, with no header."""
    return lines_of([cell(column, row.get(column)) for column in columns] for row in rows)


def header_of(columns: Sequence[str]) -> str:
    """Return a file's first line."""
    return BOM + next(lines_of([columns]))


def text_of(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the text of a whole file in pieces."""
    yield header_of(columns := columns_of(rows))
    yield from body_of(rows, columns)


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a file that unite wrote, with the names as they were."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            yield {column: value_of(column, text) for column, text in row.items()}
