"""Pick the photos that are most worth outlining, and write them out to be corrected."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from unite.data.formats.matching import UNLABELLED
from unite.data.frames import spread
from unite.data.labels import OBJECTS
from unite.data.sampling.samples import channels_first
from unite.data.sources import FileSource
from unite.data.sources.photos import read_rgb
from unite.inference.familiarity import BLANK
from unite.inference.predict.arrays import predict_arrays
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

T = TypeVar("T")

_LEAST_TRIED, _TRIED_FOR_A_PICK = 300, 10  # candidates that the model predicts
_MOST_KNOWN = 300  # outlined photos that a candidate is compared with, and as many picked ones
_SIDE, _LONGEST = 280, 1120  # of the view that a descriptor is of
_LEAST_DOUBT = 1e-6  # so that photos without any doubt are still told apart by their distance


class _Candidate(NamedTuple):
    source: FileSource
    descriptor: Tensor
    doubt: float
    familiarity: str


def pick_photos(doubts: Tensor, vectors: Tensor, known: Tensor, count: int) -> list[int]:
    """Return up to `count` indices of photos, the most useful first.

    Each has the largest product of its doubt and its distance from the nearest photo that is
    `known` or picked before it. `vectors` and `known` hold descriptors.
    """
    gaps = distances(vectors, known) if len(known) else torch.ones(len(vectors))
    picks: list[int] = []
    for _ in range(min(count, len(vectors))):
        picks.append(best := int((doubts.clamp(min=_LEAST_DOUBT) * gaps).argmax()))
        gaps = gaps.minimum(distances(vectors, vectors[best, None]))
        gaps[best] = -1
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
    predicted = _each_readable(partial(_candidate, trained), tried, "predicting")
    if not (candidates := [one for one in predicted if one.familiarity != BLANK]):
        raise nothing_left
    if len(candidates) < count:
        log.warning("You asked for %d photos, and %d can be picked.", count, len(candidates))
    elsewhere = [source for source in photos.unlabelled if digest_of(source.name) in waiting]
    picks = _picks(trained, candidates, [photos.outlined, photos.picked + elsewhere], count)
    predict_files(trained, checkpoint, [Path(p.source.name) for p in picks], out, writers=[writer])
    names = {origin.content: name for name, origin in Journal(out).names.items()}
    return [
        {
            "image": source.name,
            "file": str(out / writer.file_to_correct.format(name=names[content(source)])),
            "doubt": doubt,
            "familiarity": familiarity,
        }
        for source, _, doubt, familiarity in picks
    ]


def _writer(trained: Trained, checkpoint: Path) -> LabelMeWriter:
    """Return the writer of the labels that training reads from a LabelMe file."""
    if not trained.tasks.keys() & {"seg", OBJECTS}:
        raise UserError(f"{checkpoint} has no task seg or {OBJECTS}. Give a run that has one.")
    if trained.bands:
        raise UserError(
            f"{checkpoint} needs INPUT_BANDS, which a copy for LabelMe lacks. Give a run on RGB."
        )
    return LabelMeWriter(trained, OBJECTS if OBJECTS in trained.tasks else "seg")


def _each_readable(
    look: Callable[[FileSource], T], sources: Sequence[FileSource], label: str
) -> Iterator[T]:
    for source in track(sources, label, "image"):
        try:
            yield look(source)
        except UserError as error:
            log.warning("Skipped: %s", error)


@torch.no_grad()
def _descriptor(trained: Trained, source: FileSource) -> Tensor:
    """Describe a whole photo. A checkpoint's descriptors are of crops, and old ones have none."""
    image = read_rgb(source, trained.cfg.INPUT_STRETCH)
    width, height = (min(round(side * _SIDE / min(image.size)), _LONGEST) for side in image.size)
    view = channels_first(np.array(image.resize((width, height))))[None].to(trained.device)
    return descriptors(described_map(trained.predictor.net, view))[0].cpu()


def _candidate(trained: Trained, source: FileSource) -> _Candidate:
    descriptor = _descriptor(trained, source)
    arrays = predict_arrays(trained, source, None, confidence=False, doubt=True)
    return _Candidate(source, descriptor, float(arrays["doubt"]), str(arrays["familiarity"]))


def _picks(
    trained: Trained,
    candidates: Sequence[_Candidate],
    known: Sequence[Sequence[FileSource]],
    count: int,
) -> list[_Candidate]:
    """Pick among the candidates, and compare them with a sample of each group of `known` photos."""
    doubts = torch.tensor([candidate.doubt for candidate in candidates])
    vectors = torch.stack([candidate.descriptor for candidate in candidates])
    compared = [group[index] for group in known for index in spread(group, _MOST_KNOWN)]
    rows = list(_each_readable(partial(_descriptor, trained), compared, "comparing"))
    indices = pick_photos(doubts, vectors, torch.stack(rows) if rows else vectors[:0], count)
    return [candidates[index] for index in indices]
