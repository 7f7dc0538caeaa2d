"""Make one round of labelling questions, from an experiment's images and the labels so far."""

import logging
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import own_folder
from unite.building.experiment import Overrides, load_experiment
from unite.data import points
from unite.data.formats.base import Point
from unite.data.frames import ForTasks
from unite.data.layouts.folder import UNLABELLED, Folder
from unite.data.point_masks import is_sparse
from unite.data.preflight import refuse_problems
from unite.labelling import choosing, pool
from unite.labelling.features import Features, Prediction
from unite.settings.layers import flatten
from unite.settings.schema import PER_TASK, has
from unite.utils.errors import UserError
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import track

log = logging.getLogger("unite")

_N_CANDIDATES = 40_000  # of all frames together
_N_LIKELY, _N_ALIKE = 10, 12


class Question(NamedTuple):
    """A question asks for the class of one pixel."""

    member: pool.Member
    x: int
    y: int
    likely: dict[str, float]  # by class, the likeliest first
    alike: list[tuple[int, float]]  # other questions, and their features' cosine


class Round(NamedTuple):
    questions: list[Question]
    classes: list[str]
    folder: Folder


@dataclass
class _Seen:
    owners: list[tuple[pool.Member, int, int]] = field(default_factory=list)  # with x and y
    features: list[Tensor] = field(default_factory=list)
    opinions: list[Tensor] = field(default_factory=list)
    known: list[Tensor] = field(default_factory=list)
    classes: list[Tensor] = field(default_factory=list)


def next_round(
    experiment: Path, start: Path, settings: dict[str, Any], count: int, checkpoint: Path | None
) -> Round:
    """Choose up to `count` points to label next. The same labels give the same questions."""
    reuse_freed_memory()
    cfg, folder, cache_settings = _opened(experiment, start, settings)
    roles = ("train", "val") if folder.export.splits_for("val") else ("train",)
    splits = [ForTasks(folder.open(r, ["seg"]), {"seg": "seg"}, cfg.INPUT_STRETCH) for r in roles]
    for frames in splits:
        refuse_problems(frames, cfg.SKIP_BAD_FRAMES)
    rows = folder.point_rows
    members = pool.members(splits[0], splits[1] if splits[1:] else None, len(rows) + count)
    images = (frames.name(i) for frames in splits for i in range(len(frames)))
    asked, _ = points.by_image(rows, images, folder.points_file)
    prediction = Prediction(checkpoint, folder.classes, cache_settings) if checkpoint else None
    names = prediction.names if prediction else list(folder.classes)

    seed = crc32(os.fsencode(f"{len(rows)} {splits[0].name(0)}"))
    rng = torch.Generator().manual_seed(seed)
    features_of = Features(cfg, cache_settings)
    seen = _look(cfg, members, asked, features_of, prediction, max(_N_CANDIDATES, 8 * count), rng)
    if not seen.owners:
        raise UserError(
            f"The images of {folder.path} are labelled already. Put others in "
            f"{folder.export.root / UNLABELLED}."
        )
    features = torch.cat(seen.features)
    guesses = [torch.cat(seen.opinions)] if prediction else []
    if seen.classes and len((classes := torch.cat(seen.classes)).unique()) > 1:
        guesses.append(choosing.probe(torch.cat(seen.known), classes, len(names), features))
    likelihoods = torch.stack(guesses).mean(0) if guesses else None
    unit = choosing.directions(features)
    chosen = choosing.choose(unit, likelihoods, count, rng)
    if len(chosen) < count:
        log.warning("These images leave only %d points to ask about.", len(chosen))

    questions, among = [], unit[chosen]
    for place, index in enumerate(chosen.tolist()):
        likely = {} if likelihoods is None else _largest(likelihoods[index], _N_LIKELY)
        alike = _largest(among @ among[place], _N_ALIKE + 1)
        by_name = {names[number]: share for number, share in likely.items()}
        neighbours = [
            (neighbour, cosine) for neighbour, cosine in alike.items() if neighbour != place
        ]
        member, x, y = seen.owners[index]
        questions.append(Question(member, x, y, by_name, neighbours))
    return Round(questions, names, folder)


def _opened(
    experiment: Path, start: Path, settings: dict[str, Any]
) -> tuple[CfgNode, Folder, dict[str, Any]]:
    """Load the settings and the data folder, even if they lack the two classes that a run needs.

    Also return those settings of the cache that the experiment or the user states.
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
    names = tuple(stated.get("TASKS.seg.CLASS_NAMES") or stated.get("CLASS_NAMES", ()))
    folder = replace(own_folder(flatten(loaded.cfg)), classes=names)
    if not set(points.COLUMNS) <= set(points.read_points(folder.points_file).header):
        raise UserError(f"{folder.points_file} is where the answers go. Rename that file.")
    names = names or folder.class_names("seg")
    counted = {"MTL.N_OUTPUT_PER_TASK": stated.get("MTL.N_OUTPUT_PER_TASK", [])[:1]}
    if len(names) > 1 or folder.has_mask_files():
        loaded = load_experiment(experiment, start, Overrides(seg if names else seg | counted))
        names = tuple(build.tasks(loaded.cfg)["seg"].class_names)
    folder = replace(folder, classes=names, spreads_points=False, to_label=True)
    return loaded.cfg, folder, {k: v for k, v in stated.items() if k.startswith("CACHE.")}


def _look(
    cfg: CfgNode,
    members: list[pool.Member],
    asked: dict[str, list[Point]],
    features_of: Features,
    prediction: Prediction | None,
    n_candidates: int,
    rng: torch.Generator,
) -> _Seen:
    """Collect the candidate points and the labelled points of all `members`, with features."""
    seen = _Seen()
    kind = build.tasks(cfg)["seg"].label_kind
    per_frame = math.ceil(n_candidates / len(members))
    errors: list[UserError] = []
    for member in track(members, "looking", "image"):
        try:
            frame = member.frames.read(member.number, {"seg": kind})
        except UserError as error:
            if not cfg.SKIP_BAD_FRAMES or len(errors) + 1 == len(members):
                raise
            errors.append(error)
            continue
        features, size = features_of(frame.image), torch.tensor(frame.image.size[::-1])
        taken = pool.places_of(asked.get(member.frames.name(member.number), ()), *size.tolist())
        if (mask := frame.labels.get("seg")) is not None:
            known = pool.labelled_places(mask, kind.invalid, rng)
            taken += ((known + 0.5) / size).tolist()
            if member.teaches:
                seen.known.append(pool.features_at(features, (known + 0.5) / size))
                seen.classes.append(torch.from_numpy(mask)[known.unbind(1)].long())
            if not is_sparse(mask, kind.invalid):
                continue
        places = pool.candidates(features, taken, per_frame, rng)
        seen.owners += [(member, x, y) for y, x in (places * size).long().tolist()]
        seen.features.append(pool.features_at(features, places))
        if prediction:
            seen.opinions.append(prediction(frame.image, places))
    if errors:
        log.warning("Skipped %d frames as bad. The first: %s", len(errors), errors[0])
    return seen


def _largest(values: Tensor, count: int) -> dict[int, float]:
    top = values.topk(min(count, len(values)))
    return {i: round(v, 3) for i, v in zip(top.indices.tolist(), top.values.tolist(), strict=True)}
