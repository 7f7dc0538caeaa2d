"""Pick the photos that are most worth outlining, and write them out to be corrected."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unite.data.formats.matching import UNLABELLED
from unite.data.frames import spread
from unite.data.labels import OBJECTS
from unite.data.sampling.samples import channels_first
from unite.data.sources import FileSource
from unite.data.sources.photos import read_rgb
from unite.inference.familiarity import is_blank_view
from unite.inference.predict.files import predict_files
from unite.inference.predict.journal import Journal, content_digest, digest_of, file_digest
from unite.inference.trained import Trained
from unite.inference.writers.labelme import LabelMeWriter
from unite.labelling.unlabelled import CORRECTIONS, sort_photos
from unite.modules.descriptors import described_map, descriptors, distances
from unite.utils.atomic import writing_errors
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import track

_LEAST_TRIED, _TRIED_FOR_A_PICK = 300, 10  # candidates
_MOST_KNOWN = 300  # outlined photos that a candidate is compared with, and as many picked ones
_SIDE, _LONGEST = 280, 1120  # of the view that a descriptor is of


def pick_photos(vectors: Tensor, known: Tensor, count: int) -> list[int]:
    """Return up to `count` indices of `vectors`, which like `known` are photos' descriptors.

    Each is the farthest from its nearest photo that is known or was picked before it. Weighting
    that distance by the model's doubt picked no better, and needs a prediction for every photo.
    """
    gaps = distances(vectors, known) if len(known) else torch.full([len(vectors)], torch.inf)
    picks: list[int] = []
    for _ in range(min(count, len(vectors))):
        picks.append(farthest := int(gaps.argmax()))
        gaps = gaps.minimum(distances(vectors, vectors[farthest, None]))
        gaps[farthest] = -1
    return picks


def suggest_photos(
    trained: Trained, checkpoint: Path, count: int, out: Path | None
) -> list[dict[str, Any]]:
    """Do what `unite.suggest` does with `images`."""
    reuse_freed_memory()
    writer, photos = _writer(trained, checkpoint), sort_photos(trained.cfg, trained.record)
    out = out or photos.root / CORRECTIONS
    nothing_left = UserError(
        f"{photos.root} has no photo left to pick. Each is outlined, held out, picked before, "
        f"blank, unreadable, or a copy of another. Put new ones in {photos.root / UNLABELLED}."
    )
    content = partial(content_digest, bytes_digest=cache(file_digest))
    # The journal also knows the photos whose copies were converted, or deleted as useless.
    journal = Journal(out)
    picked = {origin.content for origin in journal.names.values()}
    waiting = {
        origin.place
        for name, origin in journal.names.items()
        if journal.wrote(writer.file_to_correct.format(name=name))
    }
    shuffled = sorted(photos.unlabelled, key=lambda s: digest_of(len(picked), Path(s.name).name))
    new = (s for s in shuffled if digest_of(s.name) not in waiting and content(s) not in picked)
    if not (tried := list(islice(new, most := max(_LEAST_TRIED, _TRIED_FOR_A_PICK * count)))):
        raise nothing_left
    with writing_errors(out):  # before the long work
        out.mkdir(parents=True, exist_ok=True)
    if len(tried) == most < len(shuffled):
        log.info("Picking among %d of the %d photos without outlines.", most, len(shuffled))
    if not (candidates := dict(_described(trained, tried, "looking at new photos"))):
        raise nothing_left
    if len(candidates) < count:
        log.warning("You asked for %d photos, and %d can be picked.", count, len(candidates))
    elsewhere = [source for source in photos.unlabelled if digest_of(source.name) in waiting]
    groups = photos.outlined, photos.picked + elsewhere
    compared = [group[index] for group in groups for index in spread(group, _MOST_KNOWN)]
    rows = [vector for _, vector in _described(trained, compared, "looking at known photos")]
    sources, vectors = list(candidates), torch.stack([*candidates.values()])
    known = torch.stack(rows) if rows else vectors[:0]
    picks = [sources[index] for index in pick_photos(vectors, known, count)]
    predict_files(trained, checkpoint, [Path(pick.name) for pick in picks], out, writers=[writer])
    files = {
        origin.content: out / writer.file_to_correct.format(name=name)
        for name, origin in Journal(out).names.items()
    }
    return [{"image": pick.name, "file": str(files[content(pick)])} for pick in picks]


def _writer(trained: Trained, checkpoint: Path) -> LabelMeWriter:
    """Return the writer of the labels that training reads from a LabelMe file."""
    if not trained.tasks.keys() & {"seg", OBJECTS}:
        raise UserError(f"{checkpoint} has no task seg or {OBJECTS}. Give a run that has one.")
    if trained.bands:
        raise UserError(
            f"{checkpoint} needs INPUT_BANDS, which a copy for LabelMe lacks. Give a run on RGB."
        )
    return LabelMeWriter(trained, OBJECTS if OBJECTS in trained.tasks else "seg")


@torch.no_grad()
def _described(
    trained: Trained, sources: Sequence[FileSource], label: str
) -> Iterator[tuple[FileSource, Tensor]]:
    """Yield each photo that is readable and not blank, with a descriptor of the whole of it.

    A checkpoint's own descriptors would not do: they are of crops, and old checkpoints have none.
    """
    for source in track(sources, label, "image"):
        try:
            image = read_rgb(source, trained.cfg.INPUT_STRETCH)
        except UserError as error:
            log.warning("Skipped: %s", error)
            continue
        width, height = (min(side * _SIDE // min(image.size), _LONGEST) for side in image.size)
        view = channels_first(np.array(image.resize((width, height))))[None].to(trained.device)
        if not is_blank_view(view):
            yield source, descriptors(described_map(trained.predictor.net, view))[0].cpu()
