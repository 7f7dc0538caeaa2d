"""What the labelling page shows and does, apart from HTTP."""

import io
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from unite.data.points.table import distinct
from unite.labelling.answers import Change, Place, class_name
from unite.labelling.suggest import Suggester
from unite.tasks.colours import Colour, class_colours
from unite.utils.errors import UserError
from unite.utils.logs import log

_ROUND = 100  # questions
_FEW_LEFT = 60  # questions, at which the next round is chosen
_FIRST_LOOK = 10  # seconds, for images that have no answer yet
_LEAST_LOOK, _PER_QUESTION = 5, 0.75  # seconds. A later look ends before the open questions do
_FIT_WAIT = 0.3  # seconds for which a question waits for a guess that knows the latest answer
_N_RECENT = 8
_PHOTO_SIDE, _CLOSE_SIDE = 1400, 320  # at most, in pixels
_CLOSE_SHARE = 0.25  # of the shorter side
_GUESS_FACTOR = 6  # pixels of the guess's picture, along each side of a patch


class Session:
    """Holds the questions that have been chosen. Which of them are open, only the file says."""

    def __init__(self, suggester: Suggester) -> None:
        self._suggester, self._answers = suggester, suggester.answers
        self._asked = suggester.first_round(_ROUND, _FIRST_LOOK)
        self._is_exhausted, self._trouble = False, ""
        self._taught = self._answers.read()
        self._guesser = suggester.guesser(self._taught)
        self._fitting = ThreadPoolExecutor(1)
        self._answered = threading.Event()
        self._image = lru_cache(4)(self._read_image)

    def keep_suggesting(self) -> None:
        """Choose the next round whenever few questions are left. Only an exception ends this."""
        try:
            while True:
                self._answered.wait(2)
                self._answered.clear()
                try:
                    self._top_up()
                    self._trouble = ""
                except UserError as error:  # the user may mend the file, and go on
                    if str(error) != self._trouble:
                        log.warning("%s", error)
                    self._trouble = str(error)
        finally:
            self._fitting.shutdown(cancel_futures=True)

    def _top_up(self) -> None:
        pending = self._open(self._answers.read())
        if len(pending) <= _FEW_LEFT and not self._is_exhausted:
            seconds = max(_LEAST_LOOK, _PER_QUESTION * len(pending))
            places = self._suggester.next_round(_ROUND, pending, seconds)
            self._asked, self._is_exhausted = [*dict.fromkeys([*self._asked, *places])], not places

    def _open(self, answers: Mapping[Place, str]) -> list[Place]:
        unreadable = self._suggester.unreadable
        return [at for at in self._asked if at not in answers and at.image not in unreadable]

    def _is_readable(self, place: Place) -> bool:
        try:
            self._image(place.image)
        except UserError as error:
            self._suggester.leave_out(place.image, error)
        return place.image not in self._suggester.unreadable

    def state(self, wanted: Place | None = None) -> dict[str, Any]:
        """Return all that the page shows. It asks about `wanted`, or else the next open place."""
        answers = self._answers.read()
        wait([self._fitting.submit(self._learn)], _FIT_WAIT)
        colours, listed = self._colours(answers), self._fixed_names()
        counts = Counter(name.casefold() for name in answers.values())
        recent = (place for place in reversed(answers) if place.image in self._suggester.members)
        place = wanted or next(filter(self._is_readable, self._open(answers)), None)
        return {
            "file": str(self._answers.path),
            "n_answers": len(answers),
            "question": place and self._question(place, answers, list(colours)),
            "is_exhausted": self._is_exhausted,
            "trouble": self._trouble,
            "recent": [{"place": at, "name": answers[at]} for at in islice(recent, _N_RECENT)],
            "classes": [
                {"name": name, "colour": colour, "count": counts[name.casefold()]}
                | {"is_listed": name in listed}
                for name, colour in colours.items()
            ],
        }

    def _learn(self) -> None:
        if (answers := self._answers.read()) != self._taught:
            self._guesser, self._taught = self._suggester.guesser(answers), answers

    def _fixed_names(self) -> list[str]:
        return [*self._suggester.listed_classes, *self._suggester.model_classes]

    def _names(self, answers: Mapping[Place, str]) -> list[str]:
        """Return every class that can be chosen."""
        return distinct([*self._fixed_names(), *answers.values()])

    def _colours(self, answers: Mapping[Place, str]) -> dict[str, Colour]:
        return dict(zip(names := self._names(answers), class_colours(names), strict=True))

    def _question(
        self, place: Place, answers: Mapping[Place, str], names: Sequence[str]
    ) -> dict[str, Any]:
        spellings = {name.casefold(): name for name in names}
        pixel = self._suggester.pixels.get(place)
        ranking = (name.casefold() for name in self._guesser.ranking(*pixel)) if pixel else ()
        likely = [spellings[name] for name in ranking if name in spellings]
        return {
            "place": place,
            "size": self._image(place.image).size,
            "answer": answers.get(place),
            "guess": next(iter(likely), None),
            "choices": distinct([*likely, *names]),
        }

    def change(self, changes: Sequence[Change]) -> list[Change]:
        """Write the changes to the file, and return them with their names as it holds them."""
        changes = [Change(at, before, after and class_name(after)) for at, before, after in changes]
        self._answers.apply(changes)
        self._answered.set()
        return changes

    def rename(self, old: str, typed: str) -> list[Change]:
        """Rename a class in all its points. If another class has that name, the two merge."""
        if old in self._suggester.listed_classes:
            raise UserError(
                f"The data set's class list has {old!r}. Rename it there, start unite label again, "
                "and then merge the old name into the new one."
            )
        if old in self._suggester.model_classes:
            raise UserError(
                f"The model has {old!r}. To rename it, start unite label without --run."
            )
        if not (new := class_name(typed)):
            raise UserError("A class needs a name. Type one.")
        names = self._names(self._answers.read())
        spellings = {name.casefold(): name for name in names if name != old}
        return self._answers.rename(old, spellings.get(new.casefold(), new))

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
            colours = self._colours(self._answers.read())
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
