"""The answers in points.csv. That file is their only store, so each call reads it anew."""

import shutil
import threading
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from unite.data.formats.class_names import IGNORED, tidy_name
from unite.data.points import table as points
from unite.utils.atomic import replacing, sync
from unite.utils.errors import UserError
from unite.utils.files import read_text

_LONGEST_NAME = 100
_BYTE_ORDER_MARK = "\ufeff"  # without which Excel does not read a file as UTF-8


class Place(NamedTuple):
    """One pixel of one image."""

    image: str
    x: int
    y: int


class Change(NamedTuple):
    """A change of one place's class. None means that it has no row, and "" that it is skipped."""

    place: Place
    before: str | None
    after: str | None


class Answers:
    """Reads and edits the points file. Rows that an edit does not concern stay as they are."""

    def __init__(self, path: Path, images: Collection[str]) -> None:
        self.path, self._images = path, images
        self._image_of = {image: image for image in images}  # by the name that a row gives
        self._lock = threading.RLock()
        self._text, self._table = "", points.Table()
        self._rows: dict[Place, list[points.Row]] = {}

    def read(self) -> dict[Place, str]:
        """Return each answered place's class, in the order of the file."""
        with self._lock:
            self._parse(self._on_disk())
            return {place: rows[-1].point.name for place, rows in self._rows.items()}

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes, or none if the file no longer says what one of them expects."""
        with self._lock:
            answers, edits, added = self.read(), dict[int, str | None](), []
            for place, before, after in changes:
                if answers.get(place) != before:
                    raise UserError(
                        f"That point was changed in another tab or in {self.path.name}, so nothing "
                        "was written."
                    )
                if before is not None:
                    edits |= {row.line: after for row in self._rows[place]}
                elif after is not None:
                    added.append(points.new_row(self._table, *place, after))
            self._write(edits, added)

    def rename(self, old: str, new: str) -> list[Change]:
        """Give every row of the class `old` the class `new`. Return the changes that this made."""
        with self._lock:
            answers, folded = self.read(), old.casefold()
            rows = (row for row in self._table.rows if row.point.name.casefold() == folded)
            self._write({row.line: new for row in rows}, [])
            return [
                Change(at, name, new) for at, name in answers.items() if name.casefold() == folded
            ]

    def _on_disk(self) -> str:
        return read_text(self.path) if self.path.exists() else ""

    def _parse(self, text: str) -> None:
        if text == self._text:
            return
        table = points.parse_points(text, self.path)
        if not table.has_columns:
            raise UserError(f"{self.path} is where the answers go. Rename that file.")
        if unknown := [row for row in table.rows if row.image not in self._image_of]:
            matched = points.images_of(unknown, self._images, self.path)
            self._image_of |= {row.image: matched.get(row.image, row.image) for row in unknown}
        self._text, self._table, self._rows = text, table, {}
        for row in table.rows:
            place = Place(self._image_of[row.image], int(row.point.x), int(row.point.y))
            self._rows[place] = [*self._rows.pop(place, ()), row]

    def _write(self, edits: Mapping[int, str | None], added: Iterable[str]) -> None:
        text = points.with_classes(self._table, edits) + "".join(added)
        with replacing(self.path.resolve()) as partial:
            partial.write_text(_BYTE_ORDER_MARK + text, encoding="utf-8")
            if self.path.exists():
                shutil.copymode(self.path, partial)
            sync(partial)  # which is slow, and so comes before the last look at the file
            if self._on_disk() != self._text:
                raise UserError(f"Another program has just written {self.path}. Answer again.")


def class_name(typed: str) -> str:
    """Return a name as the file will hold it, or raise a UserError if it cannot be a class's."""
    name = tidy_name(typed)
    if name == IGNORED or len(name) > _LONGEST_NAME or not fits_a_cell(name):
        raise UserError(
            f"A class's name is one line of at most {_LONGEST_NAME} characters, and not {IGNORED}. "
            "Type another."
        )
    return name


def fits_a_cell(text: str) -> bool:
    """Return whether `text` is read back from the points file as it was written."""
    categories = set(map(unicodedata.category, text))
    return text == text.strip() and not categories & {"Cc", "Cs", "Zl", "Zp"}
