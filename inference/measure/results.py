"""Measuring many subjects, and handing their rows to the user as files or as lists."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from unite.inference.measure.sheets import (
    ZONES,
    Sheet,
    class_rows_of,
    object_columns_of,
    table_files,
    texts_of,
    totals_of,
    write_sheet,
    zones_beside,
)
from unite.inference.measure.subjects import Subject
from unite.inference.predict.journal import MEASURED, Journal, Origin, digest_of
from unite.measuring.options import Options
from unite.measuring.tables import Row, cell, columns_of, read_rows, value_of
from unite.utils.atomic import PARTIAL, writing_errors
from unite.utils.errors import UserError
from unite.utils.logs import log

Tables = tuple[list[Row], list[Row], list[Row], list[Row]]  # images, objects, totals and zones


class Destination:
    """This is a folder for the tables, in which nothing of the user's would be replaced.

    Args:
        out: The folder.
        measured: The folder or the file that is measured, or None for arrays.
        overwrite: Whether tables may be replaced that are the user's, or are of something else.
        options: The command's options.

    Raises:
        UserError: If a table may not be replaced.
    """

    def __init__(self, out: Path, measured: Path | None, overwrite: bool, options: Options) -> None:
        if out.is_file():
            raise UserError(f"{out} is a file. Give --out a folder.")
        self.folder, self._overwrite, self._options = out, overwrite, options
        self._is_measured = measured is not None and measured.resolve() == out.resolve()
        place = "." if self._is_measured else measured and measured.resolve()
        self._origin = Origin(content=digest_of(place), model=MEASURED)
        self._check(Journal(out))

    def _check(self, journal: Journal) -> None:
        for file in table_files(self._options):
            if self._overwrite or not (self.folder / file).exists():
                continue
            origin = journal.origin(file)
            if origin != self._origin and not (self._is_measured and origin == Origin()):
                why = "is of other images" if origin else "is yours, or was changed since"
                raise UserError(
                    f"{self.folder / file} exists, and {why}. Give --out another folder, or add "
                    "--overwrite, which discards it."
                )

    def write(self, sheets: list[Sheet]) -> None:
        """Write the tables."""
        self._check(journal := Journal(self.folder))  # since measuring may have taken long
        texts = texts_of(sheets, self.folder, self._options)
        for file, text in zip(table_files(self._options), texts, strict=True):
            journal.write_text(file, text, self._origin)
        remove_outdated_zones(journal, self._options)


def remove_outdated_zones(journal: Journal, options: Options) -> None:
    """Delete a zones.csv that unite wrote, once the other tables are written without zones."""
    if not options.zones and journal.wrote(ZONES):
        (path := journal.folder / ZONES).unlink()
        log.warning("%s was of the earlier tables, and is removed. To renew it, add --zones.", path)


def tabulate(
    subjects: Iterable[Subject | Sheet],
    options: Options,
    destination: Destination | None = None,
    with_objects: bool = True,
) -> Tables:
    """Measure, write any files, and return the rows of the tables as those hold them."""
    with tempfile.TemporaryDirectory(prefix=PARTIAL) as folder, writing_errors(Path(folder)):
        sheets = _sheets(subjects, options, Path(folder))
        if destination:
            destination.write(sheets)
        object_rows = _rows_in_files(sheets) if with_objects else []
        zone_rows = _rows_in_files([s.of_zones for s in sheets]) if options.zones else []
    rows = class_rows_of(sheets)
    return list(_as_written(rows)), object_rows, list(_as_written(totals_of(sheets))), zone_rows


def _sheets(subjects: Iterable[Subject | Sheet], options: Options, folder: Path) -> list[Sheet]:
    """Measure the subjects into files in `folder`, and check that they show any zones."""
    sheets, zones, has_earlier_zones = [], options.zones, False
    for number, one in enumerate(subjects):
        if isinstance(one, Sheet):
            sheets.append(one)
            has_earlier_zones |= one.n_zone_rows > 0
            continue
        file = folder / str(number)
        sheets.append(write_sheet(one, options, file, zones_beside(file) if zones else None))
        if zones:
            zones.note(one.source)
    if zones and not has_earlier_zones:  # or else `predict` has checked them
        zones.check()
    return sheets


def _rows_in_files(sheets: list[Sheet]) -> list[Row]:
    columns = object_columns_of(sheets)
    rows = (row for sheet in sheets for row in read_rows(sheet.file))
    return [{column: row.get(column) for column in columns} for row in rows]


def _as_written(rows: list[Row]) -> Iterator[Row]:
    columns = columns_of(rows)
    return ({key: value_of(key, cell(key, row.get(key))) for key in columns} for row in rows)
