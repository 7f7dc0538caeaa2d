"""Keeping what was measured of each image on the disk, and joining that into the tables."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from unite.inference.measure.intervals import Entry, interval_columns
from unite.inference.measure.rows import rows_of
from unite.inference.measure.subjects import Subject
from unite.inference.results_page import Listed, Pictures, SizeBin, results_page, size_bin
from unite.measuring import tables
from unite.measuring.options import Options
from unite.measuring.surfaces import total_surface
from unite.measuring.tables import Row
from unite.tasks.objects.classes import OBJECT
from unite.utils.files import reading
from unite.utils.logs import log

IMAGES, OBJECTS, TOTALS = TABLES = "images.csv", "objects.csv", "totals.csv"
ZONES = "zones.csv"  # which is written only where there are zones
PAGE = "index.html"

_PIECE = 2**20  # characters
_WITH_NO_OBJECTS = [
    *("image", "id", "class", "area", "perimeter", "length", "width", "max_width", "x", "y"),
    *("touches_edge", "confidence", "unit", "area_unit"),
]


class Sheet(NamedTuple):
    """A sheet is what was measured of one image. Its objects, perhaps millions, have a file."""

    rows: list[Row]  # of its classes
    columns: list[str]  # of the file
    n_objects: int
    file: Any = None  # its path, which a record does not hold
    zone_columns: Sequence[str] = ()
    n_zone_rows: int = 0
    sizes: Sequence[Sequence[Any]] = ()  # each SizeBin of the objects, followed by its count
    colours: Mapping[str, Sequence[int]] | None = None  # those of its thumbnail, if it has one
    pictures: Pictures | None = None  # which a record does not hold
    errors: Any = None  # as a `Subject` has them. A record holds only their digest
    pieces: float = 1.0

    @property
    def of_zones(self) -> "Sheet":
        """Return a sheet that has the zones' rows in place of the objects'."""
        return Sheet([], list(self.zone_columns), self.n_zone_rows, zones_beside(self.file))


def zones_beside(file: Path) -> Path:
    """Return the file of an image's zones' rows, given that of its objects'."""
    return file.with_suffix(".zones")


def write_sheet(subject: Subject, options: Options, file: Path, zones_file: Path | None) -> Sheet:
    """Measure a subject, and write the rows of its objects and of any zones to their files."""
    class_rows, zone_rows = list[Row](), list[Row]()
    sizes = Counter[SizeBin]()

    def counted(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            sizes[size_bin(row)] += 1
            yield row

    rows = counted(rows_of(subject, options, class_rows, zone_rows))
    first = next(rows, None)
    columns = tables.columns_of([first or ()])
    with file.open("w", encoding="utf-8", errors="replace", newline="") as text:
        if first:
            text.write(tables.header_of(columns))
            text.writelines(tables.body_of(chain([first], rows), columns))
    if zones_file:
        with zones_file.open("w", encoding="utf-8", errors="replace", newline="") as text:
            text.writelines(tables.text_of(zone_rows))
    return Sheet(
        [row | subject.doubt_columns for row in class_rows],
        *(columns, sizes.total(), file, tables.columns_of(zone_rows), len(zone_rows)),
        sizes=[(*size, count) for size, count in sizes.items()],
        pictures=subject.pictures,
        errors=subject.errors,
        pieces=subject.pieces,
    )


def class_rows_of(sheets: Iterable[Sheet]) -> list[Row]:
    """Return the rows of images.csv. A class that a correction has added gets one in each image.

    Beside other countable classes, that of the objects which have no class is left out if unused.
    """
    rows = [row for sheet in sheets for row in sheet.rows]
    counted = {row["class"] for row in rows if row["count"] is not None}
    if counted > {OBJECT} and not any(row["area"] for row in rows if row["class"] == OBJECT):
        rows = [row for row in rows if row["class"] != OBJECT]
    added = dict.fromkeys((row.get("task"), row["class"]) for row in rows if row.get("corrected"))
    complete = []
    for _, group in groupby(rows, _place_of):
        of_image = {row["class"]: row for row in group}
        *_, last = of_image.values()
        lacking = [n for task, n in added if task == last.get("task") and n not in of_image]
        complete += [*of_image.values(), *(_of_absent_class(name, last) for name in lacking)]
    return complete


def _of_absent_class(name: str, other: Row) -> Row:
    """Return the row of a class that an image lacks, given that of another class there."""
    of_image = {k: v for k, v in other.items() if k == "time" or not isinstance(v, float)}
    share = None if other["share"] is None else 0.0
    measures = {"class": name, "area": 0.0, "share": share, "count": 0, "length": 0.0}
    return dict.fromkeys(other) | of_image | measures


def object_columns_of(sheets: Sequence[Sheet]) -> list[str]:
    """Return the columns of objects.csv."""
    return tables.columns_of(sheet.columns for sheet in sheets) or _WITH_NO_OBJECTS


def texts_of(sheets: Sequence[Sheet], folder: Path, options: Options) -> list[Iterator[str]]:
    """Return the text of each of `table_files` in pieces, and warn if Excel cannot hold one."""
    rows = class_rows_of(sheets)
    counts = {IMAGES: len(rows), OBJECTS: sum(sheet.n_objects for sheet in sheets)}
    for file, n_rows in (counts | {ZONES: sum(sheet.n_zone_rows for sheet in sheets)}).items():
        if n_rows > tables.EXCEL_ROWS:
            log.warning(
                "%s has %s rows, and Excel shows only the first %s. Open it in pandas or R.",
                *(folder / file, f"{n_rows:,}", f"{tables.EXCEL_ROWS:,}"),
            )
    texts = [
        tables.text_of(rows),
        _objects_text(sheets),
        tables.text_of(totals := totals_of(sheets)),
    ]
    if options.zones:
        texts.append(_objects_text([sheet.of_zones for sheet in sheets]))
    listed = (Listed(sheet.rows, sheet.pictures, sheet.sizes) for sheet in sheets)
    return [*texts, iter([results_page(listed, totals, folder, table_files(options)[:-1])])]


def table_files(options: Options) -> tuple[str, ...]:
    """Return the names of the tables that a command writes, and last that of their page."""
    return (*TABLES, ZONES, PAGE) if options.zones else (*TABLES, PAGE)


def _objects_text(sheets: Sequence[Sheet]) -> Iterator[str]:
    yield tables.header_of(columns := object_columns_of(sheets))
    for sheet in (sheet for sheet in sheets if sheet.n_objects):
        with (
            reading(sheet.file, "an image's rows", "Predict that image again"),
            sheet.file.open(encoding="utf-8-sig", newline="") as text,
        ):
            if sheet.columns == columns:
                text.readline()
                yield from iter(partial(text.read, _PIECE), "")
            else:
                rows = csv.DictReader(text)
                yield from tables.lines_of([row.get(key, "") for key in columns] for row in rows)


def totals_of(sheets: Sequence[Sheet]) -> list[Row]:
    """Return a row for each class and unit, with the sums of its rows in images.csv.

    If a model's errors are known, the rows have their intervals too.
    """
    groups: dict[tuple[Any, ...], list[Entry]] = {}
    for sheet in sheets:
        areas = valid_areas(sheet.rows)
        for row in sheet.rows:
            entry = Entry(row, areas.get(row.get("task"), 0), sheet.errors, sheet.pieces)
            groups.setdefault((row.get("task"), row["class"], row["unit"]), []).append(entry)
    totals, has_errors = [], any(sheet.errors for sheet in sheets)
    for (task, name, unit), entries in groups.items():
        members = [entry.row for entry in entries]
        total: Row = {"task": task, "class": name} if task else {"class": name}
        total["images"] = len({_place_of(row) for row in members})
        total["area"] = sum(row["area"] for row in members)
        valid_area = sum(entry.valid_area for entry in entries)
        total["share"] = total["area"] / valid_area if valid_area else None
        for key in ("count", "length"):
            known = [row[key] for row in members if row[key] is not None]
            total[key] = sum(known) if known else None
        total |= {"unit": unit, "area_unit": members[0]["area_unit"]}
        total |= total_surface(members)
        totals.append(total | interval_columns(entries) if has_errors else total)
    return totals


def valid_areas(rows: Iterable[Row]) -> dict[str | None, float]:
    """Return the area that one image's shares are of, by the rows' task."""
    return {row.get("task"): row["area"] / row["share"] for row in rows if row["share"]}


def _place_of(row: Row) -> tuple[Any, ...]:
    """Return what the rows have in common whose shares are of one area."""
    return tuple(row.get(key) for key in ("image", "page", "frame", "task"))
