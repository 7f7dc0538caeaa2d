"""Choose rounds of labelling questions, from a data set's images and the labels so far."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import torch
from PIL import Image
from torch import Tensor

from unite.building import build
from unite.data.frames import Subset, spread
from unite.data.layouts.folder import UNLABELLED
from unite.data.points.masks import FEW_ANSWERS, is_sparse
from unite.data.points.table import distinct
from unite.labelling import choosing, pool
from unite.labelling.answers import Answers, Place
from unite.labelling.features import Features, TrainedModel
from unite.labelling.guesses import Examples, Guesser, ModelNames
from unite.labelling.members import Members, open_for_labelling, stated_classes
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import track

_N_CANDIDATES = 40_000  # of all frames together
_N_LIKELY = 10
_N_TRIED = 8  # images that tell whether a model was trained on this data set
_ONE_DRAWN_IN = 5  # of the page's questions, so that accuracy can be measured
_MOST_FOR_A_HURRIED_FRAME = 6  # questions, in a round that had no time for all the frames


class Pixels(NamedTuple):
    """What a `Guesser` needs to know of N pixels."""

    features: Tensor
    model_probabilities: Tensor | None = None


@dataclass
class _Candidates:
    places: list[Place] = field(default_factory=list)
    drawn: list[int] = field(default_factory=list)  # the rows of those that were drawn at random
    features: list[Tensor] = field(default_factory=list)  # of each frame
    model_probabilities: list[Tensor] = field(default_factory=list)
    is_hurried: bool = False  # whether the time ran out before the last frame


class Suggester:
    """Looks at a data set's images, and chooses the points that are worth asking about.

    Attributes:
        answers: The data set's points file.
        members: Every image, by its name.
        listed_classes: The classes that the masks, the class list or the settings name.
        takes_new_classes: Whether a run would accept a point of another class than those.
        classes_in_masks: Those of which the masks hold enough, in lower case.
        model_names: What the trained model's classes are called today, if there is one.
        drawn: The places that this has drawn at random.
        unreadable: The images that were left out, since they cannot be read.
        pixels: What is known of each place that was answered or asked about.
    """

    def __init__(
        self, experiment: Path, start: Path, settings: dict[str, Any], checkpoint: Path | None
    ) -> None:
        reuse_freed_memory()
        cfg, self._folder, stated = open_for_labelling(experiment, start, settings)
        cache_settings = {k: v for k, v in stated.items() if k.startswith("CACHE.")}
        self.takes_new_classes = not stated_classes(stated) and (
            self._folder.classes == self._folder.classes_of_masks()
        )
        self._task, self._skip_bad = build.tasks(cfg)["seg"], cfg.SKIP_BAD_FRAMES
        self.listed_classes = self._folder.classes
        self._members = Members(self._folder, cfg)
        self.members, self._added = self._members.by_name, set[str]()
        self.answers = Answers(self._folder.points_file, self.members.keys(), cache(self._size_of))
        self.answers.read()  # so that a broken file is refused before any network loads
        self.pixels: dict[Place, Pixels] = {}
        self.unreadable: set[str] = set()
        self._examined_at: dict[str, float] = {}  # by image
        self.drawn: set[Place] = set()
        self._from_masks: dict[str, Examples] = {}  # by image
        self.classes_in_masks: set[str] = set()
        self._model = TrainedModel(checkpoint, cache_settings) if checkpoint else None
        is_own = self._model is not None and self._has_taught(self._model)
        self.model_names = ModelNames(self._model.class_names if self._model else [], is_own)
        self._features = Features(cfg, cache_settings)
        self._networks = threading.Lock()  # since the page's threads use them too

    def _has_taught(self, model: TrainedModel) -> bool:
        """Return whether the model has seen any of a few labelled images."""
        labelled = [member for member in self.members.values() if member.is_labelled]
        tried = [self.members[name] for name in islice(self.answers.image_counts(), _N_TRIED)]
        for member in (*tried, *(labelled[index] for index in spread(labelled, _N_TRIED))):
            with suppress(UserError):  # which is reported when the image is looked at
                if model.has_seen(Subset(member.frames, [member.number])):
                    return True
        return False

    @property
    def n_labelled(self) -> int:
        """Return the number of images that have other labels than points."""
        return self._members.n_labelled

    @property
    def data_set(self) -> Path:
        return self._folder.path

    def class_names(self) -> list[str]:
        """Return every class that can be chosen."""
        answered = self.answers.class_counts()
        return distinct([*self.listed_classes, *self._model_classes(), *answered])

    def class_counts(self) -> Counter[str]:
        """Return the number of answers by class in lower case, and under "" that of the skips."""
        counts = Counter[str]()
        for name, count in self.answers.class_counts().items():
            counts[name.casefold()] += count
        return counts

    def _model_classes(self) -> list[str]:
        return self.model_names.today([*self.listed_classes, *self.answers.class_counts()])

    def take_up_new_images(self) -> int:
        """Take up the images that were added or mended meanwhile, and return their number."""
        changed = self._members.refresh()
        added = {
            name for name in changed if name in self.unreadable or name not in self._examined_at
        }
        self.unreadable -= added
        self._added |= added
        return len(added)

    def questions(self, count: int) -> list[dict[str, Any]]:
        """Return one round, as `unite.suggest` does."""
        if len(places := self.first_round(count, math.inf, for_page=False)) < count:
            log.warning("These images leave only %d points to ask about.", len(places))
        guesser = self.guesser(self.answers.read())
        likely = [guesser.ranking(*self.pixels[place])[:_N_LIKELY] for place in places]
        return [at._asdict() | {"classes": names} for at, names in zip(places, likely, strict=True)]

    def first_round(self, count: int, seconds: float, for_page: bool = True) -> list[Place]:
        """Return `next_round`, or raise a UserError if there is nothing to ask or to correct."""
        places = self.next_round(count, (), seconds, self._skip_bad, for_page)
        if not (places or self.answers.read()):
            raise UserError(
                f"The images of {self._folder.path} are labelled already. Put others in "
                f"{self._folder.reader.root / UNLABELLED}."
            )
        return places

    def next_round(
        self,
        count: int,
        pending: Sequence[Place],
        seconds: float,
        skip_bad: bool = True,
        for_page: bool = True,
    ) -> list[Place]:
        """Return the `pending` places and up to `count` new ones, in the order in which to ask.

        After `seconds` it looks at no further image. Given time for all, the same labels give the
        same questions. With `skip_bad`, an unreadable image does not stop a user who is at work.

        A round `for_page` may be left at any question. So the images take turns, and those that
        have had no question go before all else. Some of its places are drawn at random.
        """
        answers = self.answers.read()
        seed = crc32(os.fsencode(f"{len(answers)} {next(iter(self.members))}"))
        rng = torch.Generator().manual_seed(seed)
        taken = [*answers, *pending]
        candidates = self._candidates(taken, count, seconds, skip_bad, for_page, rng)
        if not (places := candidates.places):
            return [*pending]
        if candidates.is_hurried:
            count = min(count, _MOST_FOR_A_HURRIED_FRAME * len({at.image for at in places}))
        asked = Counter(place.image for place in taken)
        chosen = self._choose(candidates, count, asked if for_page else None, rng)
        if not for_page:
            return chosen
        shuffled = [chosen[n] for n in torch.randperm(len(chosen), generator=rng).tolist()]
        queue = [*pending, *pool.in_turns(shuffled, asked)]
        shown = {place.image for place in answers}
        firsts = {place.image: place for place in reversed(queue) if place.image not in shown}
        return sorted(queue, key=lambda place: firsts.get(place.image) != place)

    def _choose(
        self,
        candidates: _Candidates,
        count: int,
        asked: Collection[str] | None,
        rng: torch.Generator,
    ) -> list[Place]:
        """Return `count` of the candidates. Each image that is not among `asked` gets one first."""
        places, features = candidates.places, torch.cat(candidates.features)
        of_model = torch.cat(candidates.model_probabilities) if self._model else None
        drawn, groups = list[int](), None
        rows = torch.tensor(sorted({*range(len(places))}.difference(candidates.drawn)))
        if asked is not None:
            order = torch.randperm(len(candidates.drawn), generator=rng)[: count // _ONE_DRAWN_IN]
            drawn = [candidates.drawn[number] for number in order.tolist()]
            waiting = {at.image for at in places}.difference(
                asked, (places[n].image for n in drawn)
            )
            numbers = {image: number for number, image in enumerate(waiting)}
            groups = torch.tensor([numbers.get(at.image, -1) for at in places])[rows]
        guesses = self.guesser(self.answers.read())(features, of_model)
        guesses = None if guesses is None else guesses[rows]
        unit = choosing.directions(features[rows])
        chosen = [
            *drawn,
            *rows[choosing.choose(unit, guesses, count - len(drawn), rng, groups)].tolist(),
        ]
        for row in chosen:  # a list as the index makes a copy, so the other rows are not kept
            pixel = Pixels(features[[row]], None if of_model is None else of_model[[row]])
            self.pixels[places[row]] = pixel
        self.drawn.update(places[row] for row in drawn)
        return [*dict.fromkeys(places[row] for row in chosen)]

    def guesser(self, answers: Mapping[Place, str]) -> Guesser:
        """Fit a classifier to the masks and the `answers`, of the images that have been seen."""
        teaching = (place for place in answers if self.members[place.image].teaches)
        places = [place for place in teaching if answers[place] and place in self.pixels]
        return Guesser(self.examples(places, answers), self._model_classes())

    def examples(self, places: Sequence[Place], answers: Mapping[Place, str]) -> Examples:
        """Return the answered `places`, which must be in `pixels`, and then the masks' pixels."""
        features = [self.pixels[place].features for place in places]
        examples = Examples(features, [answers[at] for at in places], [at.image for at in places])
        for of_mask in list(self._from_masks.values()):
            examples.features.extend(of_mask.features)
            examples.names.extend(of_mask.names)
            examples.images.extend(of_mask.images)
        return examples

    def features(self, image: Image.Image) -> Tensor:
        """Return the h×w×C features of the whole image."""
        with self._networks:
            return self._features(image)

    def model_probabilities(self, image: Image.Image, places: Tensor) -> Tensor | None:
        """Return the trained model's probabilities at N×2 `places`, if there is such a model."""
        with self._networks:
            return self._model(image, places) if self._model else None

    def _candidates(
        self,
        taken: list[Place],
        count: int,
        seconds: float,
        skip_bad: bool,
        draws: bool,
        rng: torch.Generator,
    ) -> _Candidates:
        """Collect the candidate points of the pool's frames, and learn what is at `taken`."""
        by_image: dict[str, list[Place]] = {}
        for place in taken:
            by_image.setdefault(place.image, []).append(place)
        members = pool.chosen(self.members.values(), {*by_image, *self._added}, len(taken) + count)
        members = [member for member in members if member.name not in self.unreadable]
        # The images with answers that are new to it come first, whatever time they take.
        needed = {place.image for place in taken if place not in self.pixels}
        members.sort(key=lambda m: (m.name not in needed, self._examined_at.get(m.name, 0)))
        per_frame = math.ceil(max(_N_CANDIDATES, 8 * count) / max(len(members), 1))
        n_drawn = count // _ONE_DRAWN_IN // max(len(members), 1) + 2 if draws else 0  # in each
        candidates, deadline = _Candidates(), math.inf
        n_sure = len(members) if math.isinf(seconds) else len(needed)
        for member in chain(track(members[:n_sure], "looking", "image"), members[n_sure:]):
            if member.name not in needed:
                if candidates.places and time.monotonic() > deadline:
                    candidates.is_hurried = True
                    break
                deadline = min(deadline, time.monotonic() + seconds)
            try:
                self._examine(
                    member, by_image.get(member.name, []), per_frame, n_drawn, candidates, rng
                )
                self._examined_at[member.name] = time.monotonic()
            except UserError as error:
                if not skip_bad or len(self.unreadable) + 1 == len(self.members):
                    raise
                self.leave_out(member.name, error)
        counts = Counter(name.casefold() for one in self._from_masks.values() for name in one.names)
        self.classes_in_masks = {name for name, n in counts.items() if n >= FEW_ANSWERS}
        return candidates

    def _size_of(self, image: str) -> tuple[int, int] | None:
        member = self.members[image]
        try:
            return member.frames.source(member.number).size
        except UserError:  # which is reported when the image is looked at
            return None

    def leave_out(self, image: str, error: UserError) -> None:
        """Ask no more about an image that cannot be read."""
        if image not in self.unreadable:
            log.warning("Skipped a frame as bad. %s", error)
        self.unreadable.add(image)

    def _examine(
        self,
        member: pool.Member,
        taken: list[Place],
        count: int,
        n_drawn: int,
        candidates: _Candidates,
        rng: torch.Generator,
    ) -> None:
        kind = self._task.label_kind
        frame = member.frames.read(member.number, {"seg": kind})
        features, size = self.features(frame.image), torch.tensor(frame.image.size[::-1])
        occupied = (torch.tensor([(at.y, at.x) for at in taken]).reshape(-1, 2) + 0.5) / size
        for place, at_place in zip(taken, pool.features_at(features, occupied), strict=True):
            self.pixels.setdefault(place, Pixels(at_place[None]))
        gaps = member.frames.source(member.number).gaps()
        if gaps is not None and gaps.all():
            return
        if (mask := frame.labels.get("seg")) is not None:
            labelled = pool.labelled_places(mask, kind.invalid, rng)
            occupied = torch.cat([occupied, shares := (labelled + 0.5) / size])
            if member.teaches:
                names = [self._task.class_names[mask[y, x]] for y, x in labelled.tolist()]
                rows = [row[None] for row in pool.features_at(features, shares)]
                self._from_masks[member.name] = Examples(rows, names, [member.name] * len(names))
            if not is_sparse(mask if gaps is None else mask[~gaps], kind.invalid):
                return
        if not len(places := pool.candidates(features, occupied, gaps, count, rng)):
            return
        n_typical, places = (
            len(places),
            torch.cat([places, pool.random_places(size, gaps, n_drawn, rng)]),
        )
        pixels = [Place(member.name, x, y) for y, x in (places * size).long().tolist()]
        is_free = [n < n_typical or at not in taken for n, at in enumerate(pixels)]
        start, places = len(candidates.places), places[torch.tensor(is_free)]
        candidates.places += compress(pixels, is_free)
        candidates.drawn += range(start + n_typical, len(candidates.places))
        candidates.features.append(pool.features_at(features, places))
        if (of_model := self.model_probabilities(frame.image, places)) is not None:
            candidates.model_probabilities.append(of_model)
