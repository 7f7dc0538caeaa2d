"""Read the CSV file of single labelled points. docs/points.md describes it."""

import csv
import io
import logging
import math
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from unite.data.files import read_text, reading
from unite.data.formats.base import IGNORED, Point, tidy_name
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

FILE = "points.csv"
COLUMNS = ("image", "x", "y", "class")

_SYNONYMS = {"class name": "class", "class_name": "class", "label": "class", "filename": "image"}


class Row(NamedTuple):
    image: str  # as the file gives it
    point: Point
    line: int


class Table(NamedTuple):
    rows: tuple[Row, ...] = ()
    text: str = ",".join(COLUMNS)  # the whole file, so that rows can be added and nothing lost
    delimiter: str = ","
    header: tuple[str, ...] = COLUMNS


@cached_for_the_call
def read_points(path: Path) -> Table:
    """Read the points file; a missing one is empty. A row with no class is a skipped point."""
    if not (path.is_file() and (text := read_text(path)).strip()):
        return Table()
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    with reading(path, "CSV", "Save it again as CSV"):
        table = [(lines.line_num, cells) for cells in lines if any(map(str.strip, cells))]
    titles = [cell.strip().lower() for _, cells in table[:1] for cell in cells]
    header = tuple(
        title if _SYNONYMS.get(title) in titles else _SYNONYMS.get(title, title) for title in titles
    )
    if not set(COLUMNS) <= set(header):  # it may be another program's, such as a point cloud
        logging.getLogger("unite").warning(
            "%s is not used. To hold labels, its first line must be %s.", path, ",".join(COLUMNS)
        )
        return Table((), text, delimiter, header)
    rows, places = [], [header.index(column) for column in COLUMNS]
    for line, cells in table[1:]:
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(f"{path}, line {line} has too many cells. Quote a name with a comma.")
        image, x, y, name = (cells[i].strip() if i < len(cells) else "" for i in places)
        name = "" if name == IGNORED else tidy_name(name)
        rows.append(Row(image, Point(_pixels(x, path, line), _pixels(y, path, line), name), line))
    return Table(tuple(rows), text, delimiter, header)


def _pixels(text: str, path: Path, line: int) -> float:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"{path}, line {line}: {text!r} is no number. Give x and y in pixels.")
    return value


def with_classes_of(rows: Iterable[Row], known: Sequence[str]) -> tuple[str, ...]:
    """Return `known`, then the new classes as they first occur, so more rows renumber nothing."""
    taken, new = {name.casefold() for name in known}, dict[str, str]()
    for name in (row.point.name for row in rows):
        if name and name.casefold() not in taken:
            new.setdefault(name.casefold(), name)
    return (*known, *new.values())


def by_image(
    rows: Sequence[Row], images: Iterable[str], path: Path
) -> tuple[dict[str, list[Point]], list[Row]]:
    """Return the points of each image, and the rows that match no image.

    A row may give the end of an image's path, or a longer path that ends in it.
    """
    if not rows:
        return {}, []
    wanted = {_parts(row.image)[-1] for row in rows}
    by_name: dict[str, dict[_Parts, str]] = {}
    for image in images:
        if (parts := _parts(image))[-1] in wanted:
            by_name.setdefault(parts[-1], {})[parts] = image
    points, lost = dict[str, list[Point]](), []
    for row in rows:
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
            points.setdefault(fitting[0], []).append(row.point)
        else:
            lost.append(row)
    return points, lost


_Parts = tuple[str, ...]


def _parts(name: str) -> _Parts:
    return tuple(unicodedata.normalize("NFC", name).replace("\\", "/").split("/"))
