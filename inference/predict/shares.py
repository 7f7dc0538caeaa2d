"""Dividing the inputs of `predict` among slots."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from unite.data.sources import FileSource
from unite.inference.predict.inputs import is_video
from unite.utils.atomic import PARTIAL, writing_errors
from unite.utils.errors import UserError
from unite.utils.slots import Slot

_MOST_OF_A_SHARE = 1 / 4  # that one input may be, since it could keep its slot busy after the rest


class Share(NamedTuple):
    """A share is one slot's work. Both lists keep the order of the inputs."""

    common: list[FileSource]  # the inputs whose windows all slots predict, if they are rasters
    inputs: list[FileSource]  # the inputs that this slot finishes and writes


def share_of(sources: Sequence[FileSource], slot: Slot) -> Share:
    """Deal out the inputs from the largest to the smallest, so that the shares are about equal."""
    if slot.size == 1:
        return Share([], list(sources))
    pixels = {source: _n_pixels(source) for source in sources}
    most = _MOST_OF_A_SHARE * sum(pixels.values()) / slot.size
    dealt = set(sorted(sources, key=lambda source: -pixels[source])[slot.rank :: slot.size])
    return Share(
        [source for source in sources if pixels[source] > most],
        [source for source in sources if source in dealt],
    )


def _n_pixels(source: FileSource) -> int:
    """Return an image's number of pixels, or 0 for a video."""
    with suppress(UserError):  # which is reported when the image is read
        return 0 if is_video(source) else math.prod(source.size)
    return 0


def check_is_shared(out: Path, slot: Slot) -> None:
    """Raise a UserError unless all slots have the same folder at `out`."""
    with ExitStack() as stack, writing_errors(out):
        name = ""
        if not slot.rank:
            out.mkdir(parents=True, exist_ok=True)
            name = Path(stack.enter_context(tempfile.TemporaryDirectory("", PARTIAL, out))).name
        is_seen = slot.allgather((out / slot.broadcast(name)).exists())
    if not all(is_seen):
        raise UserError(
            f"Slot {is_seen.index(False)} has another folder at {out} than slot 0. Give --out a "
            "folder that is mounted on all machines."
        )
