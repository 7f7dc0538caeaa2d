"""Choose rounds of labelling questions, from a data set's images and the labels so far."""

import math
import os
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import torch
from PIL import Image
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import own_folder
from unite.building.experiment import Overrides, load_experiment
from unite.data.frames import ForTasks
from unite.data.layouts.folder import UNLABELLED, Folder
from unite.data.points.masks import is_sparse
from unite.data.preflight import refuse_problems
from unite.labelling import choosing, pool
from unite.labelling.answers import Answers, Place, fits_a_cell
from unite.labelling.features import Features, TrainedModel
from unite.labelling.guesses import Guesser
from unite.settings.layers import flatten
from unite.settings.schema import PER_TASK, has
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import track

_N_CANDIDATES = 40_000  # of all frames together
_N_LIKELY = 10
_MOST_FOR_A_HURRIED_FRAME = 6  # questions, in a round that had no time for all the frames


class Pixels(NamedTuple):
    """What a `Guesser` needs to know of N pixels."""

    features: Tensor
    model_probabilities: Tensor | None = None


@dataclass
class _Candidates:
    places: list[Place] = field(default_factory=list)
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
        model_classes: The trained model's classes, if there is one.
        unreadable: The images that were left out, since they cannot be read.
        pixels: What is known of each place that was answered or asked about.
    """

    def __init__(
        self, experiment: Path, start: Path, settings: dict[str, Any], checkpoint: Path | None
    ) -> None:
        reuse_freed_memory()
        cfg, self._folder, stated = _open_for_labelling(experiment, start, settings)
        cache_settings = {k: v for k, v in stated.items() if k.startswith("CACHE.")}
        self.takes_new_classes = not _stated_classes(stated) and (
            self._folder.classes == self._folder.reader.class_names
        )
        self._task, self._skip_bad = build.tasks(cfg)["seg"], cfg.SKIP_BAD_FRAMES
        self.listed_classes = self._folder.classes
        self.members = _members(self._folder, cfg)
        self.answers = Answers(self._folder.points_file, self.members.keys(), cache(self._size_of))
        self.answers.read()  # so that a broken file is refused before any network loads
        self.pixels: dict[Place, Pixels] = {}
        self.unreadable: set[str] = set()
        self._examined_at: dict[str, float] = {}  # by image
        self._from_masks: dict[str, list[tuple[Tensor, str]]] = {}  # by image
        self._model = TrainedModel(checkpoint, cache_settings) if checkpoint else None
        self.model_classes = self._model.class_names if self._model else []
        self._features = Features(cfg, cache_settings)
        self._networks = threading.Lock()  # since the page's threads use them too

    def questions(self, count: int) -> list[dict[str, Any]]:
        """Return one round, as `unite.suggest` does."""
        if len(places := self.first_round(count)) < count:
            log.warning("These images leave only %d points to ask about.", len(places))
        guesser = self.guesser(self.answers.read())
        likely = [guesser.ranking(*self.pixels[place])[:_N_LIKELY] for place in places]
        return [at._asdict() | {"classes": names} for at, names in zip(places, likely, strict=True)]

    def first_round(self, count: int, seconds: float = math.inf) -> list[Place]:
        """Return `next_round`, or raise a UserError if there is nothing to ask or to correct."""
        places = self.next_round(count, (), seconds, self._skip_bad)
        if not (places or self.answers.read()):
            raise UserError(
                f"The images of {self._folder.path} are labelled already. Put others in "
                f"{self._folder.reader.root / UNLABELLED}."
            )
        return places

    def next_round(
        self, count: int, pending: Collection[Place], seconds: float, skip_bad: bool = True
    ) -> list[Place]:
        """Choose up to `count` places, apart from the answered and the `pending` ones.

        After `seconds` it looks at no further image. Given time for all, the same labels give the
        same questions. With `skip_bad`, an unreadable image does not stop a user who is at work.
        """
        answers = self.answers.read()
        seed = crc32(os.fsencode(f"{len(answers)} {next(iter(self.members))}"))
        rng = torch.Generator().manual_seed(seed)
        candidates = self._candidates([*answers, *pending], count, seconds, skip_bad, rng)
        if not (places := candidates.places):
            return []
        if candidates.is_hurried:
            count = min(count, _MOST_FOR_A_HURRIED_FRAME * len({at.image for at in places}))
        features = torch.cat(candidates.features)
        of_model = torch.cat(candidates.model_probabilities) if self._model else None
        probabilities = self.guesser(self.answers.read())(features, of_model)
        chosen = choosing.choose(choosing.directions(features), probabilities, count, rng).tolist()
        for row in chosen:  # a list as the index makes a copy, so the other rows are not kept
            pixel = Pixels(features[[row]], None if of_model is None else of_model[[row]])
            self.pixels[places[row]] = pixel
        return [places[row] for row in chosen]

    def guesser(self, answers: Mapping[Place, str]) -> Guesser:
        """Fit a classifier to the masks and the `answers`, of the images that have been seen."""
        examples = [example for of_one in list(self._from_masks.values()) for example in of_one]
        for place, name in answers.items():
            if name and place in self.pixels and self.members[place.image].teaches:
                examples.append((self.pixels[place].features[0], name))
        return Guesser(examples, self.model_classes)

    def features(self, image: Image.Image) -> Tensor:
        """Return the h×w×C features of the whole image."""
        with self._networks:
            return self._features(image)

    def model_probabilities(self, image: Image.Image, places: Tensor) -> Tensor | None:
        """Return the trained model's probabilities at N×2 `places`, if there is such a model."""
        with self._networks:
            return self._model(image, places) if self._model else None

    def _candidates(
        self, taken: list[Place], count: int, seconds: float, skip_bad: bool, rng: torch.Generator
    ) -> _Candidates:
        """Collect the candidate points of the pool's frames, and learn what is at `taken`."""
        by_image: dict[str, list[Place]] = {}
        for place in taken:
            by_image.setdefault(place.image, []).append(place)
        members = pool.chosen(self.members.values(), by_image, len(taken) + count)
        members = [member for member in members if member.name not in self.unreadable]
        # The images with answers that are new to it come first, whatever time they take.
        needed = {place.image for place in taken if place not in self.pixels}
        members.sort(key=lambda m: (m.name not in needed, self._examined_at.get(m.name, 0)))
        per_frame = math.ceil(max(_N_CANDIDATES, 8 * count) / max(len(members), 1))
        candidates, deadline = _Candidates(), math.inf
        n_sure = len(members) if math.isinf(seconds) else len(needed)
        for member in chain(track(members[:n_sure], "looking", "image"), members[n_sure:]):
            if member.name not in needed:
                if candidates.places and time.monotonic() > deadline:
                    candidates.is_hurried = True
                    break
                deadline = min(deadline, time.monotonic() + seconds)
            try:
                self._examine(member, by_image.get(member.name, []), per_frame, candidates, rng)
                self._examined_at[member.name] = time.monotonic()
            except UserError as error:
                if not skip_bad or len(self.unreadable) + 1 == len(self.members):
                    raise
                self.leave_out(member.name, error)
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
                examples = zip(pool.features_at(features, shares), names, strict=True)
                self._from_masks[member.name] = list(examples)
            if not is_sparse(mask if gaps is None else mask[~gaps], kind.invalid):
                return
        if not len(places := pool.candidates(features, occupied, gaps, count, rng)):
            return
        candidates.places += [Place(member.name, x, y) for y, x in (places * size).long().tolist()]
        candidates.features.append(pool.features_at(features, places))
        if (of_model := self.model_probabilities(frame.image, places)) is not None:
            candidates.model_probabilities.append(of_model)


def _members(folder: Folder, cfg: CfgNode) -> dict[str, pool.Member]:
    """Return the training and validation images, by name."""
    members = {}
    for role in ("train", "val") if folder.reader.splits_for("val") else ("train",):
        frames = ForTasks(folder.open(role, ["seg"]), {"seg": "seg"}, cfg.INPUT_STRETCH)
        refuse_problems(frames, cfg.SKIP_BAD_FRAMES)
        for number in range(len(frames)):
            if not fits_a_cell(name := frames.name(number)):
                raise UserError(f"{folder.points_file} cannot hold the name {name!r}. Rename it.")
            members[name] = pool.Member(name, frames, number, role == "train")
    return members


def _stated_classes(stated: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(stated.get("TASKS.seg.CLASS_NAMES") or stated.get("CLASS_NAMES", ()))


def _open_for_labelling(
    experiment: Path, start: Path, settings: dict[str, Any]
) -> tuple[CfgNode, Folder, dict[str, Any]]:
    """Load the settings and the data folder, even if they lack the two classes that a run needs.

    Also return the settings that the experiment or the user states.
    """
    seg = {k: v[:1] if has(k, PER_TASK) else v for k, v in settings.items()}
    seg |= {"MTL.TASKS": ["seg"], "MTL.N_OUTPUT_PER_TASK": [], "MODEL.INIT_WEIGHTS": [1, 0]}
    any_two = {"TASKS.seg.CLASS_NAMES": ["first", "second"]}
    loaded = load_experiment(experiment, start, Overrides(seg | any_two))
    if loaded.cfg.DATASET_NAME != "folder":
        raise UserError(
            f"Points label your own images, and DATASET_NAME is {loaded.cfg.DATASET_NAME}. Give "
            "your data set's folder in place of the experiment."
        )
    stated = {k: v for layer in loaded.layers[:-1] for k, v in layer.parsed().items()} | settings
    folder = own_folder(flatten(loaded.cfg))
    names = _stated_classes(stated) or folder.reader.class_names
    counted = {"MTL.N_OUTPUT_PER_TASK": stated.get("MTL.N_OUTPUT_PER_TASK", [])[:1]}
    if len(names) > 1 or folder.has_mask_files():
        loaded = load_experiment(experiment, start, Overrides(seg if names else seg | counted))
        names = names or tuple(build.tasks(loaded.cfg)["seg"].class_names)
    folder = replace(folder, classes=names, spreads_points=False, to_label=True)
    return loaded.cfg, folder, stated
