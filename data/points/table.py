"""Read and edit the CSV file of single labelled points. docs/points.md describes it."""

import codecs
import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unite.data.formats.base import Point
from unite.data.formats.class_names import IGNORED, tidy_name
from unite.utils.errors import UserError
from unite.utils.files import reading
from unite.utils.isolation import cached_for_the_call
from unite.utils.logs import log

FILE = "points.csv"
COLUMNS = ("image", "x", "y", "class")

_SYNONYMS = {"class name": "class", "class_name": "class", "label": "class", "filename": "image"}

# A spreadsheet runs a cell that starts as a formula does, and rewrites one such as 007, 1-2 or
# May 5. So such cells get an apostrophe before them.
_FORMULA = r"'*[=+\-@]"
_VALUE = (
    r"'*([=+\-@#]|[.,($€£]*[0-9]|(true|false)$"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/. ]*[0-9])"
)
_NOT_TEXT = {"image": re.compile(_FORMULA), "class": re.compile(_VALUE, re.IGNORECASE)}
_THOUSANDS = re.compile(r"[1-9][0-9]?[.,][0-9]{3}")  # no image is 100,000 pixels wide


class Row(NamedTuple):
    image: str  # as the file gives it
    point: Point
    line: int


class Record(NamedTuple):
    line: int  # its first, since a quoted note may have several
    cells: list[str]
    text: str


class Table(NamedTuple):
    rows: tuple[Row, ...] = ()
    # The whole file, so that it can be edited and nothing lost.
    records: tuple[Record, ...] = (Record(1, list(COLUMNS), ",".join(COLUMNS) + "\n"),)
    delimiter: str = ","
    header: tuple[str, ...] = COLUMNS

    @property
    def has_columns(self) -> bool:
        """Return whether this is a file of labels, and not another program's, as a point cloud."""
        return set(COLUMNS) <= set(self.header)


@cached_for_the_call
def read_points(path: Path) -> Table:
    """Read the points file; a missing one is empty. A row with no class is a skipped point."""
    with reading(path, "UTF-8 text", "Save it as UTF-8"):
        content = path.read_bytes() if path.is_file() else b""
    table = parse_points(decoded(content, path), path)
    if not table.has_columns:
        log.warning(
            "%s is not used. To hold labels, its first line must be %s.", path, ",".join(COLUMNS)
        )
    return table


def decoded(content: bytes, path: Path) -> str:
    """Return a points file's text, without a last row that `unite label` had not finished."""
    if content.startswith(codecs.BOM_UTF8) and content.endswith(b"\0"):
        content = content[: content.rfind(b"\n") + 1]
    with reading(path, "UTF-8 text", "Save it as UTF-8"):
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def parse_points(text: str, path: Path) -> Table:
    """Parse the text of a points file. `path` is for the errors' messages."""
    if not text.strip():
        return Table()
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    records = _records(text, delimiter, path)
    table = [record for record in records if any(map(str.strip, record.cells))]
    titles = [cell.strip().lower() for record in table[:1] for cell in record.cells]
    header = tuple(
        title if _SYNONYMS.get(title) in titles else _SYNONYMS.get(title, title) for title in titles
    )
    if not (empty := Table((), tuple(records), delimiter, header)).has_columns:
        return empty
    stated: list[Any] = []
    places = [header.index(column) for column in COLUMNS]
    for line, cells, _ in table[1:]:
        values = [cells[i] if i < len(cells) else "" for i in places]
        if any("\n" in value for value in values):
            raise _open_quote(path, line)
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(f"{path}, line {line} has too many cells. Quote a name with a comma.")
        stated.append((line, *map(str.strip, values)))
    plain = [number for row in stated for number in row[2:4] if not _THOUSANDS.fullmatch(number)]
    marks = {mark for mark in ".," if any(mark in number for number in plain)}
    marks |= {"."} if delimiter == "," or (delimiter == "\t" and not marks) else set()
    rows = []
    for line, image, x, y, name in stated:
        point = Point(_pixels(x, marks, path, line), _pixels(y, marks, path, line), _class_in(name))
        rows.append(Row(unguarded(image, "image"), point, line))
    _refuse_fractions(rows, path)
    return empty._replace(rows=tuple(rows))


def new_row(
    table: Table, image: str, x: int, y: int, name: str, notes: Mapping[str, str]
) -> Record:
    """Return the record that adds a point to the table's file. `notes` are its further cells."""
    stated = {"image": guarded(image, "image"), "x": x, "y": y, "class": guarded(name, "class")}
    cells = [str({**notes, **stated}.get(column, "")) for column in table.header]
    return Record(0, cells, _line(cells, table.delimiter))


def notes_of(table: Table, record: Record) -> dict[str, str]:
    """Return a row's cells in the further columns, if they are not empty."""
    cells = zip(table.header, record.cells, strict=False)
    return {column: cell for column, cell in cells if cell and column not in ("", *COLUMNS)}


def class_of(table: Table, record: Record) -> str:
    return _class_in(_padded(record.cells, table)[table.header.index("class")].strip())


def _class_in(cell: str) -> str:
    return "" if cell == IGNORED else tidy_name(unguarded(cell, "class"))


def with_class(table: Table, record: Record, name: str) -> Record:
    """Return a row's record with another class."""
    cells = _padded(record.cells, table)
    cells[table.header.index("class")] = guarded(name, "class")
    return _with_cells(table, record, cells)


def with_columns(
    table: Table, records: Iterable[Record], columns: Sequence[str]
) -> tuple[Table, list[Record]]:
    """Return the table and all its records, with further columns."""
    wider, edited, titles = table._replace(header=(*table.header, *columns)), [], columns
    for record in records:
        if any(map(str.strip, record.cells)):
            cells = [*record.cells[: len(table.header)], *titles]
            record, titles = _with_cells(table, record, _padded(cells, wider)), ()
        edited.append(record)
    return wider, edited


def guarded_records(table: Table) -> Iterator[Record]:
    """Yield the records, with an apostrophe before each name that a spreadsheet would alter."""
    rows = {row.line for row in table.rows}
    texts = [(i, _NOT_TEXT[column]) for i, column in enumerate(table.header) if column in _NOT_TEXT]
    for record in table.records:
        cells = [*record.cells]
        for i, not_text in texts if record.line in rows else ():
            if i < len(cells) and not_text.match(cell := cells[i].strip()):
                cells[i] = cell if cell.startswith("'") else f"'{cell}"
        yield _with_cells(table, record, cells)


def _padded(cells: list[str], table: Table) -> list[str]:
    return cells + [""] * (len(table.header) - len(cells))


def _with_cells(table: Table, record: Record, cells: list[str]) -> Record:
    if cells == record.cells:
        return record
    return Record(record.line, cells, _line(cells, table.delimiter))


def _line(cells: Iterable[str], delimiter: str) -> str:
    """Join cells. Each one with any delimiter is quoted, as a spreadsheet may split at another."""
    quoted = ('"' + c.replace('"', '""') + '"' if re.search('[",;\t\n]', c) else c for c in cells)
    return delimiter.join(quoted) + "\n"


def _records(text: str, delimiter: str, path: Path) -> list[Record]:
    """Split CSV text into records, and refuse a quote that takes in the lines after it."""
    lines = io.StringIO(text.removesuffix("\n") + "\n").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, start = [], 0
    try:
        for cells in reader:
            part = lines[start : reader.line_num]
            if any("\n" in cell for cell in cells):  # strict only here, to allow `"a" ,` elsewhere
                list(csv.reader(part, reader.dialect, strict=True))
            records.append(Record(start + 1, cells, "".join(part)))
            start = reader.line_num
    except csv.Error:
        raise _open_quote(path, start + 1) from None
    return records


def _open_quote(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line} has a quote that is not closed. Close it, or remove it.")


def guarded(name: str, column: str) -> str:
    """Return the name, with an apostrophe before it if a spreadsheet would alter it."""
    return f"'{name}" if _NOT_TEXT[column].match(name) else name


def unguarded(cell: str, column: str) -> str:
    return cell.removeprefix("'") if _NOT_TEXT[column].match(cell) else cell


def _pixels(text: str, decimal_marks: set[str], path: Path, line: int) -> float:
    """Parse a coordinate. `decimal_marks` are those that the rest of the file shows to be such."""
    if _THOUSANDS.fullmatch(text) and (mark := text[-4]) not in decimal_marks:
        raise UserError(
            f"{path}, line {line}: {text!r} may be {text.replace(mark, '')} or about "
            f"{text[:-4]}. Write it with no mark between thousands, or with fewer decimals."
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"{path}, line {line}: {text!r} is no number. Give x and y in pixels.")
    return value


def _refuse_fractions(rows: Sequence[Row], path: Path) -> None:
    """Raise a UserError if all the points of an image are fractions of its first pixel."""
    in_pixels = {row.image for row in rows if not all(0 <= value <= 1 for value in row.point[:2])}
    for image, (x, y, _), line in rows:
        if image not in in_pixels and (x % 1 or y % 1):
            raise UserError(
                f"{path}, line {line}: x={x:g} and y={y:g} look like fractions of the image, as "
                f"all points of {image} are from 0 to 1. Give pixels: multiply x by the image's "
                "width, and y by its height."
            )


def standing(rows: Iterable[Row]) -> list[Row]:
    """Return those of one image's rows that no later row for the same pixel replaces."""
    return list({(int(row.point.x), int(row.point.y)): row for row in rows}.values())


def distinct(names: Iterable[str]) -> list[str]:
    """Return each class once, in its first spelling. An empty name is no class."""
    spellings: dict[str, str] = {}
    for name in filter(None, names):
        spellings.setdefault(name.casefold(), name)
    return list(spellings.values())


def with_classes_of(rows: Iterable[Row], known: Sequence[str]) -> tuple[str, ...]:
    """Return `known`, then the new classes as they first occur, so more rows renumber nothing."""
    taken, named = {name.casefold() for name in known}, distinct(row.point.name for row in rows)
    return (*known, *(name for name in named if name.casefold() not in taken))


def by_image(
    rows: Sequence[Row], images: Iterable[str], path: Path
) -> tuple[dict[str, list[Row]], list[Row]]:
    """Return the rows of each image, and the rows that match no image."""
    image_of, points = images_of(rows, images, path), dict[str, list[Row]]()
    for row in rows:
        if row.image in image_of:
            points.setdefault(image_of[row.image], []).append(row)
    return points, [row for row in rows if row.image not in image_of]


def images_of(rows: Sequence[Row], images: Iterable[str], path: Path) -> dict[str, str]:
    """Return the image that each name in `rows` stands for, if there is one.

    A row may give the end of an image's path, or a longer path that ends in it.
    """
    if not rows:
        return {}
    wanted = {_parts(row.image)[-1] for row in rows}
    by_name: dict[str, dict[_Parts, str]] = {}
    for image in images:
        if (parts := _parts(image))[-1] in wanted:
            by_name.setdefault(parts[-1], {})[parts] = image
    image_of: dict[str, str] = {}
    for row in (row for row in rows if row.image not in image_of):
        stated = _parts(row.image)
        alike = by_name.get(stated[-1], {})
        fitting = [alike[stated[i:]] for i in range(len(stated)) if stated[i:] in alike][:1]
        fitting = fitting or [
            image for parts, image in alike.items() if parts[-len(stated) :] == stated
        ]
        if len(fitting) > 1:
            raise UserError(
                f"{path}, line {row.line}: {row.image} may be {fitting[0]} or {fitting[1]}. Give "
                "its whole path in the data set."
            )
        if fitting:
            image_of[row.image] = fitting[0]
    return image_of


_Parts = tuple[str, ...]


def _parts(name: str) -> _Parts:
    return tuple(unicodedata.normalize("NFC", name).replace("\\", "/").split("/"))
