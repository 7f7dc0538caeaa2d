"""The answers in points.csv. That file is their store, and is read anew when it has changed."""

import threading
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, count, islice
from pathlib import Path

from unite.data.formats.class_names import IGNORED, tidy_name
from unite.data.points import table as points
from unite.labelling.history import Change, History, Place
from unite.labelling.saved_file import SavedFile
from unite.utils.errors import RunError, UserError
from unite.utils.logs import log

__all__ = ["Answers", "Change", "Place", "class_name", "fits_a_cell"]

_LONGEST_NAME = 100
_FEW_ROWS = 1000  # that are rewritten as quickly as one is added

Notes = Mapping[Place, Mapping[str, str]]  # further cells of each place's row, by column


class Answers:
    """Reads and edits the points file. Rows that an edit does not concern stay as they are.

    An answer takes constant time, as it only adds a row. In a long file, so does a changed answer,
    since the later row counts. Memory holds the form with one row, and `tidy` writes that.

    Args:
        path: The points file.
        images: The names of the data set's images. It may grow.
        size_of: Gives an image's height and width, or None if that is not known.
    """

    def __init__(
        self,
        path: Path,
        images: Collection[str],
        size_of: Callable[[str], Sequence[int] | None] = lambda image: None,
    ) -> None:
        self.path, self._images, self._size_of = path, images, size_of
        self._file, self._history = SavedFile(path), History(path)
        self._lock = threading.RLock()
        self._version = 0
        self._n_images: int | None = None  # when the file was read. None has it read again

    def __len__(self) -> int:
        with self._current():
            return len(self._names)

    def get(self, place: Place) -> str | None:
        with self._current():
            return self._names.get(place)

    def unanswered(self, places: Iterable[Place]) -> list[Place]:
        with self._current():
            return [place for place in places if place not in self._names]

    def read(self) -> dict[Place, str]:
        """Return a copy of each answered place's class, in the order of the file."""
        with self._current():
            return self._names.copy()

    @property
    def version(self) -> int:
        """Return a number that grows by one for each answer that is changed or read anew."""
        with self._current():
            return self._version

    def recent(self, most: int) -> dict[Place, str]:
        """Return the last answers, the newest first."""
        with self._current():
            return dict(islice(reversed(self._names.items()), most))

    def class_counts(self) -> Counter[str]:
        """Return the number of answers for each spelling of a class, and for "", the skips."""
        with self._current():
            return +self._by_class

    def image_counts(self) -> Counter[str]:
        """Return the number of answers in each image that has any, apart from skips."""
        with self._current():
            return self._by_image.copy()

    def n_images(self) -> int:
        """Return the length of `image_counts`, in constant time."""
        with self._current():
            return len(self._by_image)

    def notes(self, column: str) -> dict[Place, str]:
        """Return the cell of a further column, for each answer that has one."""
        with self._current():
            rows = {place: self._records[self._keys[place][-1]] for place in self._names}
            table = self._table
        cells = ((place, points.notes_of(table, row).get(column)) for place, row in rows.items())
        return {place: points.unguarded(cell, "class") for place, cell in cells if cell}

    def refused(self, most: int) -> tuple[int, list[str]]:
        """Return the number of rows that `check` would refuse, and the reasons of the first."""
        with self._current():
            first = islice(self._refused.values(), most)
            return len(self._refused), [f"Line {line}: {reason}" for line, reason in first]

    def lost(self, most: int) -> tuple[int, list[Change]]:
        """Return the number of the page's answers that the file has lost, and the last of them."""
        with self._current():
            return len(self._lost), list(islice(reversed(self._lost.values()), most))

    def settle_lost(self, n_shown: int, restore: bool) -> list[Change]:
        """Put the lost answers back, or offer them no more. Return the changes that this made."""
        with self._current():
            if len(lost := list(self._lost.values())) != n_shown:
                raise UserError(f"{self.path.name} has changed again. Choose once more.")
            if restore:
                return self.apply(lost)
            for place, in_file, given in lost:
                self._history.add(Change(place, given, in_file), self._history.notes(place))
            self._history.save()
            self._lost.clear()
            return []

    def apply(self, changes: Sequence[Change], notes: Notes | None = None) -> list[Change]:
        """Make each change whose place still has the class that it expects, and return those.

        A new row gets the place's `notes` in further columns, which are added if need be.
        """
        with self._current():
            made = {c.place: c for c in changes if self._in_file(c.place) == c.before}.values()
            if needed := [change for change in made if change.before != change.after]:
                with self._writing():
                    self._make(needed, notes or {})
            return list(made)

    def rename(self, old: str, new: str) -> list[Change]:
        """Give every row of the class `old` the class `new`. Return the changes that this made."""
        with self._current():
            named, folded = (self._names | self._strays).items(), old.casefold()
            changes = [Change(at, name, new) for at, name in named if name.casefold() == folded]
            # A row that a later one replaces labels nothing, but its name would stay a class.
            for key in (key for keys in self._keys.values() for key in keys[:-1] if changes):
                if points.class_of(self._table, self._records[key]).casefold() == folded:
                    self._records[key] = points.with_class(self._table, self._records[key], new)
                    self._takes_rows = False
            return self.apply(changes)

    def tidy(self) -> None:
        """Rewrite the file with one row for each changed answer. It means the same either way."""
        try:
            with self._current():
                if self._has_spare_rows:
                    with self._writing():
                        self._rewrite()
        except (UserError, RunError):
            log.debug("Could not tidy %s.", self.path, exc_info=True)

    @contextmanager
    def _current(self) -> Iterator[None]:
        with self._lock:
            if self._n_images != len(self._images) or self._file.has_changed():
                self._n_images, images = None, set(self._images)
                self._load(images)
                self._n_images = len(images)
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Memory changes before the file does, so a failure must have the file read again."""
        try:
            yield
        except BaseException:
            self._n_images = None
            raise

    def _load(self, images: Collection[str]) -> None:
        table = points.parse_points(points.decoded(self._file.read(), self.path), self.path)
        if not table.has_columns:
            raise UserError(f"{self.path} is where the answers go. Rename that file.")
        unknown = [row for row in table.rows if row.image not in images]
        image_of = points.images_of(unknown, images, self.path)
        self._table = table._replace(rows=(), records=())
        self._records = dict(enumerate(points.guarded_records(table)))
        key_of = {record.line: key for key, record in self._records.items()}
        self._new_keys = count(len(self._records))
        self._keys: dict[Place, list[int]] = {}  # of each place's records
        self._names: dict[Place, str] = {}
        self._strays: dict[Place, str] = {}  # the classes of places that no image has
        self._refused: dict[int, tuple[int, str]] = {}  # each such record's line, and the reason
        self._by_class, self._by_image = Counter[str](), Counter[str]()
        for row in table.rows:
            place = Place(image_of.get(row.image, row.image), int(row.point.x), int(row.point.y))
            (keys := self._keys.setdefault(place, [])).append(key_of[row.line])
            if reason := self._fault(row, place.image, images):
                self._strays[place] = row.point.name
                if row.point.name:  # `check` ignores a skipped point, wherever it is
                    self._refused[keys[-1]] = row.line, reason
                continue
            if keys[1:] and place in self._history:  # the page was killed before it could tidy
                self._edit(place, row.point.name)
            self._count(place, row.point.name)
        self._has_spare_rows = len(self._records) < len(table.records)
        self._takes_rows = self._file.holds(self._text())
        lost = self._history.lost_from(self._strays | self._names)
        self._lost = {change.place: change for change in lost if change.place.image in images}
        self._version += 1

    def _in_file(self, place: Place) -> str | None:
        return self._names.get(place, self._strays.get(place))

    def _fault(self, row: points.Row, image: str, images: Collection[str]) -> str:
        if image not in images:
            return f"{row.image} is no training or validation image."
        if size := self._size_of(image):
            (x, y, _), (height, width) = row.point, size
            if not (0 <= x <= width and 0 <= y <= height):
                return f"x={x:g}, y={y:g} is outside {image}, which is {width} by {height} pixels."
        return ""

    def _make(self, changes: Sequence[Change], notes: Notes) -> None:
        (place, _, after), *others = changes
        keys, last_key = self._keys.get(place, []), next(reversed(self._records))
        old = self._records[keys[0]] if keys else None
        is_one_row = not (others or keys[1:] or (old and old.text.count("\n") > 1))
        noted = [self._change(change, notes.get(change.place, {})) for change in changes]
        if not (is_one_row and self._takes_rows):
            self._rewrite()
        elif not old or (after is not None and len(self._records) > _FEW_ROWS):
            self._file.append(self._records[self._keys[place][0]].text)
            self._has_spare_rows |= bool(old)
        elif after is None and keys == [last_key] and not self._has_spare_rows:
            self._file.remove_last(old.text)
        else:
            self._rewrite()
        for change, cells in zip(changes, noted, strict=True):
            self._history.add(change, cells)
            self._lost.pop(change.place, None)
        self._history.save()

    def _change(self, change: Change, notes: Mapping[str, str]) -> Mapping[str, str]:
        """Make a change in memory, and return the further cells of its row."""
        place, _, name = change
        if keys := self._keys.get(place):
            cells = points.notes_of(self._table, self._records[keys[-1]])
            self._edit(place, name)
        else:
            cells = {column: points.guarded(text, "class") for column, text in notes.items()}
            cells = {**cells, **self._history.notes(place)}
            if name is not None:
                self._add_columns([column for column in cells if column not in self._table.header])
                self._keys[place] = [key := next(self._new_keys)]
                self._records[key] = points.new_row(self._table, *place, name, cells)
        if place not in self._strays:
            self._count(place, name)
        elif name is None:
            del self._strays[place]
        else:
            self._strays[place] = name
        return cells

    def _edit(self, place: Place, name: str | None) -> None:
        """Give the place's rows a class, and keep one of those that are then alike."""
        kept: dict[tuple[str, ...], int] = {}
        for key in self._keys.pop(place):
            if name is not None:
                self._records[key] = points.with_class(self._table, self._records[key], name)
            if name is None or kept.setdefault(tuple(self._records[key].cells), key) != key:
                del self._records[key]
                self._refused.pop(key, None)
        if kept:
            self._keys[place] = list(kept.values())

    def _count(self, place: Place, name: str | None) -> None:
        before = self._names.get(place)
        if name is None:
            self._names.pop(place, None)
        else:
            self._names[place] = name
            self._by_class[name] += 1
        if before is not None:
            self._by_class[before] -= 1
        self._by_image[place.image] += bool(name) - bool(before)
        if not self._by_image[place.image]:
            del self._by_image[place.image]
        self._version += 1

    def _add_columns(self, columns: Sequence[str]) -> None:
        if columns:
            self._table, records = points.with_columns(self._table, self._records.values(), columns)
            self._records, self._takes_rows = dict(zip(self._records, records, strict=True)), False

    def _text(self) -> str:
        return "".join([record.text for record in self._records.values()])

    def _rewrite(self) -> None:
        self._file.replace(self._text())
        self._takes_rows, self._has_spare_rows = True, False
        self._by_class = Counter(self._names.values())  # in the file's order, as in a run
        if self._refused:  # whose lines may have moved
            lengths = (record.text.count("\n") for record in self._records.values())
            lines = dict(zip(self._records, accumulate(lengths, initial=1), strict=False))
            self._refused = {key: (lines[key], why) for key, (_, why) in self._refused.items()}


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
