"""Remember what the page wrote to points.csv, to notice when an older copy takes its place."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unite.utils.logs import log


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


class _Past(NamedTuple):
    name: str | None
    earlier: tuple[str | None, ...]
    notes: Mapping[str, str]  # the other cells of its row


_NO_PAST = _Past(None, (), {})


class History:
    """Keeps each change as a line of a hidden file beside the points file. No run reads that."""

    def __init__(self, points_file: Path) -> None:
        self._path = points_file.with_name(f".{points_file.name}.history")
        self._pasts: dict[Place, _Past] = {}
        self._unsaved: list[str] = []
        self._has_failed = False
        with suppress(OSError), self._path.open("rb") as file:
            for line in file:
                with suppress(TypeError, ValueError):  # a kill may have cut the line short
                    place, before, after, notes = json.loads(line)
                    self._remember(Change(Place(*place), before, after), notes)

    def __contains__(self, place: Place) -> bool:
        return place in self._pasts

    def notes(self, place: Place) -> Mapping[str, str]:
        """Return the other cells of the last row that the place had, by column."""
        return self._pasts.get(place, _NO_PAST).notes

    def add(self, change: Change, notes: Mapping[str, str]) -> None:
        self._remember(change, notes)
        self._unsaved.append("\n" + json.dumps([*change, notes]))

    def save(self) -> None:
        """Write what was added. A failure is only a warning, as the answers are saved."""
        try:
            with self._path.open("a", encoding="ascii") as file:
                file.writelines(self._unsaved)
            self._unsaved.clear()
        except OSError as error:
            if not self._has_failed:
                log.warning("Cannot keep a copy of the answers in %s: %s.", self._path, error)
            self._has_failed = True

    def lost_from(self, answers: Mapping[Place, str]) -> list[Change]:
        """Return the changes that would give `answers` back what the page wrote last.

        A class that its place never had is no older copy's. It is the user's edit, and is adopted.
        """
        lost = []
        for place, past in list(self._pasts.items()):
            if (name := answers.get(place)) == past.name:
                continue
            if name is None or name in past.earlier:
                lost.append(Change(place, name, past.name))
            else:
                self.add(Change(place, past.name, name), past.notes)
        return lost

    def _remember(self, change: Change, notes: Mapping[str, str]) -> None:
        past = self._pasts.get(change.place, _NO_PAST)
        earlier = tuple({*past.earlier, past.name, change.before})
        self._pasts[change.place] = _Past(change.after, earlier, notes)
