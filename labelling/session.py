"""What the labelling page shows and does, apart from HTTP."""

import io
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from unite.data.points.table import distinct
from unite.labelling.answers import Change, Place, class_name
from unite.labelling.progress import Progress
from unite.labelling.suggest import Suggester
from unite.tasks.colours import Colour, class_colours
from unite.utils.errors import UserError
from unite.utils.logs import log

_ROUND = 100  # questions
_FEW_LEFT = 60  # questions, at which the next round is chosen
_FIRST_LOOK = 10  # seconds, for images that have no answer yet
_LEAST_LOOK, _PER_QUESTION = 5, 0.75  # seconds. A later look ends before the open questions do
_FIT_WAIT = 0.3  # seconds for which a question waits for a guess that knows the latest answer
_QUICK_FIT = 1000  # answers. With N times as many, the guess learns from N new ones at a time
_MOST_KEPT = 500  # earlier questions, which are asked again if their answers go
_N_RECENT, _N_NAMED = 8, 3
_PHOTO_SIDE, _CLOSE_SIDE = 1400, 320  # at most, in pixels
_CLOSE_SHARE = 0.25  # of the shorter side
_GUESS_FACTOR = 6  # pixels of the guess's picture, along each side of a patch


class Session:
    """Holds the questions that have been chosen. Which of them are open, only the file says."""

    def __init__(self, suggester: Suggester) -> None:
        self._suggester, self._answers = suggester, suggester.answers
        self._asked = suggester.first_round(_ROUND, _FIRST_LOOK)
        self._is_exhausted, self._trouble = False, ""
        self._taught_at, self._taught_classes = self._answers.version, self._suggester.class_names()
        self._guesser = suggester.guesser(self._answers.read())
        self.progress = Progress(suggester)
        self.progress.measure()
        self._fitting = ThreadPoolExecutor(1)
        self._answered = threading.Event()
        self._image = lru_cache(4)(self._read_image)

    def keep_suggesting(self) -> None:
        """Choose the next round whenever few questions are left. Only an exception ends this."""
        try:
            while True:
                if not self._answered.wait(2):
                    self._answers.tidy()
                self._answered.clear()
                try:
                    self._top_up()
                    self.progress.measure()
                    self._ask_about_new_images()
                    self._trouble = ""
                except UserError as error:  # the user may mend the file, and go on
                    if str(error) != self._trouble:
                        log.warning("%s", error)
                    self._trouble = str(error)
        finally:
            self._fitting.shutdown(cancel_futures=True)
            self._answers.tidy()
            with suppress(UserError):  # `check` names a broken file
                if n_lost := self._answers.lost(0)[0]:
                    message = "%s has lost %d of your answers. `unite label` offers them back."
                    log.warning(message, self._answers.path, n_lost)

    def _top_up(self) -> None:
        pending = self._open()
        if len(pending) <= _FEW_LEFT and not self._is_exhausted:
            self._add_round(_ROUND, max(_LEAST_LOOK, _PER_QUESTION * len(pending)))

    def _ask_about_new_images(self) -> None:
        if n_added := self._suggester.take_up_new_images():
            self._is_exhausted = False
            self._add_round(min(2 * n_added, _ROUND), _LEAST_LOOK)

    def _add_round(self, count: int, seconds: float) -> None:
        queue = self._suggester.next_round(count, pending := self._open(), seconds)
        answered = [place for place in self._asked if place not in queue]
        self._asked, self._is_exhausted = (
            [*answered[-_MOST_KEPT:], *queue],
            len(queue) == len(pending),
        )

    def _open(self) -> list[Place]:
        unreadable = self._suggester.unreadable
        return [at for at in self._answers.unanswered(self._asked) if at.image not in unreadable]

    def _is_readable(self, place: Place) -> bool:
        try:
            self._image(place.image)
        except UserError as error:
            self._suggester.leave_out(place.image, error)
        return place.image not in self._suggester.unreadable

    def state(self, wanted: Place | None = None) -> dict[str, Any]:
        """Return all that the page shows. It asks about `wanted`, or else the next open place.

        This follows each answer, so nothing in it may take longer with more answers.
        """
        answers, fit = self._answers, self._fitting.submit(self._learn)
        wait([fit], _FIT_WAIT if len(answers) < _QUICK_FIT else 0)
        colours, counts = self._colours(), self._suggester.class_counts()
        place = wanted or next(filter(self._is_readable, self._open()), None)
        return {
            "file": str(answers.path),
            **self.progress.state(),
            "question": place and self._question(place, list(colours)),
            "is_exhausted": self._is_exhausted,
            "trouble": self._trouble,
            "lost": answers.lost(1),
            "refused": self._refused(counts),
            "recent": [{"place": at, "name": n} for at, n in answers.recent(_N_RECENT).items()],
            "classes": [
                {"name": name, "colour": colour, "count": counts[name.casefold()]}
                | {"is_listed": name in self._suggester.listed_classes}
                for name, colour in colours.items()
            ],
        }

    def _refused(self, counts: Counter[str]) -> tuple[int, list[str]]:
        """Return the number of rows that `check` would refuse, and some of the reasons."""
        n_rows, reasons = self._answers.refused(_N_NAMED)
        listed = {name.casefold() for name in self._suggester.listed_classes}
        for name in () if self._suggester.takes_new_classes else self._suggester.class_names():
            if name.casefold() not in listed and (count := counts[name.casefold()]):
                n_rows += count
                reasons.append(f"CLASS_NAMES lacks “{name}”. Add it there, or merge the class.")
        return n_rows, reasons[:_N_NAMED]

    def _learn(self) -> None:
        version, names = self._answers.version, self._suggester.class_names()
        is_due = version - self._taught_at > len(self._answers) // _QUICK_FIT
        if is_due or names != self._taught_classes:
            self._guesser = self._suggester.guesser(self._answers.read())
            self._taught_at, self._taught_classes = version, names

    def _colours(self) -> dict[str, Colour]:
        names = self._suggester.class_names()
        return dict(zip(names, class_colours(names), strict=True))

    def _question(self, place: Place, names: Sequence[str]) -> dict[str, Any]:
        spellings = {name.casefold(): name for name in names}
        pixel = self._suggester.pixels.get(place)
        ranking = (name.casefold() for name in self._guesser.ranking(*pixel)) if pixel else ()
        likely = [spellings[name] for name in ranking if name in spellings]
        answer = self._answers.get(place)  # which comes first, so that Enter alone keeps it
        return {
            "place": place,
            "size": self._image(place.image).size,
            "answer": answer,
            "guess": next(iter(likely), None),
            "choices": distinct([spellings.get((answer or "").casefold(), ""), *likely, *names]),
        }

    def change(self, changes: Sequence[Change]) -> list[Change]:
        """Write the changes that still fit the file, and return those as it holds them."""
        changes = [Change(at, before, after and class_name(after)) for at, before, after in changes]
        made = self._answers.apply(changes, self.progress.notes(at for at, _, _ in changes))
        self._answered.set()
        return made

    def settle_lost(self, n_shown: int, restore: bool) -> list[Change]:
        return self._answers.settle_lost(n_shown, restore)

    def rename(self, old: str, typed: str) -> list[Change]:
        """Rename a class in all its points. If another class has that name, the two merge."""
        if old in self._suggester.listed_classes:
            raise UserError(
                f"The data set's class list has {old!r}. Rename it there, start unite label again, "
                "and then merge the old name into the new one."
            )
        if not (new := class_name(typed)):
            raise UserError("A class needs a name. Type one.")
        spellings = {name.casefold(): name for name in self._suggester.class_names() if name != old}
        changes = self._answers.rename(old, new := spellings.get(new.casefold(), new))
        self._suggester.model_names.rename(old, new)
        return changes

    def photo(self, image: str) -> bytes:
        """Return the whole image as a JPEG."""
        return _jpeg(self._image(image).copy(), _PHOTO_SIDE)

    def close_up(self, place: Place) -> bytes:
        """Return a JPEG of the square that has `place` in its centre."""
        image, (_, x, y) = self._image(place.image), place
        reach = max(round(_CLOSE_SHARE * min(image.size) / 2), 1)
        return _jpeg(image.crop((x - reach, y - reach, x + reach + 1, y + reach + 1)), _CLOSE_SIDE)

    def guess(self, image: str) -> bytes:
        """Return a PNG of the likeliest class's colour everywhere. With no guess, it is clear."""
        features, guesser = self._suggester.features(photo := self._image(image)), self._guesser
        height, width, _ = features.shape
        middles = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in (height, width)))
        of_model = self._suggester.model_probabilities(photo, middles)
        pixels = np.zeros((1, 1, 4), np.uint8)
        if (probabilities := guesser(features.flatten(0, 1), of_model)) is not None:
            maps = probabilities.T.reshape(1, -1, height, width)
            likeliest = F.interpolate(maps, scale_factor=_GUESS_FACTOR, mode="bilinear")[0].max(0)
            colours = self._colours()
            opaque = {name.casefold(): (*rgb, 255) for name, rgb in colours.items()}
            palette = [opaque.get(name.casefold(), (0, 0, 0, 0)) for name in guesser.names]
            pixels = np.array(palette, np.uint8)[likeliest.indices.numpy()]
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        return content.getvalue()

    def _read_image(self, name: str) -> Image.Image:
        if not (member := self._suggester.members.get(name)):
            raise UserError(f"{name} is no image of this data set. Reload the page.")
        return member.frames.image(member.number)


def _jpeg(picture: Image.Image, side: int) -> bytes:
    picture.thumbnail((side, side))
    picture.save(content := io.BytesIO(), "JPEG", quality=88)
    return content.getvalue()
