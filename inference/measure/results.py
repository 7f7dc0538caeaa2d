"""Measuring many subjects, and handing their rows to the user as files or as lists."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from unite.inference.measure.sheets import (
    TABLES,
    Sheet,
    class_rows_of,
    object_columns_of,
    texts_of,
    totals_of,
    write_sheet,
)
from unite.inference.measure.subjects import Subject
from unite.inference.predict.journal import MEASURED, Journal, Origin, digest_of
from unite.measuring.options import Options
from unite.measuring.tables import Row, cell, columns_of, read_rows, value_of
from unite.utils.atomic import PARTIAL, writing_errors
from unite.utils.errors import UserError

Tables = tuple[list[Row], list[Row], list[Row]]  # the rows of each of the TABLES


class Destination:
    """This is a folder for the tables, in which nothing of the user's would be replaced.

    Args:
        out: The folder.
        measured: The folder or the file that is measured, or None for arrays.
        overwrite: Whether tables may be replaced that are the user's, or are of something else.

    Raises:
        UserError: If a table may not be replaced.
    """

    def __init__(self, out: Path, measured: Path | None, overwrite: bool) -> None:
        if out.is_file():
            raise UserError(f"{out} is a file. Give --out a folder.")
        self.folder, self._overwrite = out, overwrite
        self._is_measured = measured is not None and measured.resolve() == out.resolve()
        place = "." if self._is_measured else measured and measured.resolve()
        self._origin = Origin(content=digest_of(place), model=MEASURED)
        self._check(Journal(out))

    def _check(self, journal: Journal) -> None:
        for file in TABLES:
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
        for file, text in zip(TABLES, texts_of(sheets, self.folder), strict=True):
            journal.write_text(file, text, self._origin)


def tabulate(
    subjects: Iterable[Subject | Sheet],
    options: Options,
    destination: Destination | None = None,
    with_objects: bool = True,
) -> Tables:
    """Measure, write any files, and return the rows of the `TABLES` as those hold them."""
    with tempfile.TemporaryDirectory(prefix=PARTIAL) as folder, writing_errors(Path(folder)):
        sheets = [
            one if isinstance(one, Sheet) else write_sheet(one, options, Path(folder, str(number)))
            for number, one in enumerate(subjects)
        ]
        if destination:
            destination.write(sheets)
        columns = object_columns_of(sheets)
        objects = (row for sheet in sheets for row in read_rows(sheet.file)) if with_objects else ()
        object_rows = [{column: row.get(column) for column in columns} for row in objects]
    rows = class_rows_of(sheets)
    return list(_as_written(rows)), object_rows, list(_as_written(totals_of(rows)))


def _as_written(rows: list[Row]) -> Iterator[Row]:
    columns = columns_of(rows)
    return ({key: value_of(key, cell(key, row.get(key))) for key in columns} for row in rows)
