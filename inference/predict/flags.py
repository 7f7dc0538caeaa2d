"""Naming the images of a `predict` that are blank, or unlike the training images."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from unite.data.sources import Source
from unite.data.sources.video import VideoFrame
from unite.inference.familiarity import BLANK, FLAGS, PARTLY, UNFAMILIAR, Familiarity
from unite.inference.trained import Trained
from unite.utils.logs import log

_MOST_NAMED = 50
_WARNINGS = {
    BLANK: "Blank, so there is nothing to predict",
    UNFAMILIAR: "Unlike any training image, so the predictions may be wrong",
    PARTLY: "In part unlike any training image, so the predictions may be wrong there",
}


class Flag(NamedTuple):
    """A flag marks one image, or one frame of a video."""

    verdict: str
    name: str  # of the image or the video
    frame: int | None = None


def flags_of(source: Source, familiarity: Familiarity) -> list[Flag]:
    """Return the image's flag, if it has one."""
    if familiarity.verdict not in FLAGS:
        return []
    if isinstance(source, VideoFrame):
        return [Flag(familiarity.verdict, str(source.file), source.number)]
    return [Flag(familiarity.verdict, str(source))]


def tell_flags(flags: Iterable[Flag]) -> None:
    """Log a warning for each verdict, which names its images."""
    for verdict, with_verdict in groupby(sorted(flags), lambda flag: flag.verdict):
        names = list(_names(with_verdict))
        text = ", ".join(names[:_MOST_NAMED])
        if names[_MOST_NAMED:]:
            text += f" and {len(names) - _MOST_NAMED} more. --format csv lists all in images.csv"
        log.warning("%s: %s.", _WARNINGS[verdict], text)


def tell_if_not_checked(trained: Trained) -> None:
    """Say so if this model cannot tell unfamiliar images, so that silence does not mislead."""
    if not trained.training_features.can_compare:
        why = "The run is very short, has under four images, or is of an earlier release"
        if trained.is_exported:
            why = "An exported file cannot tell that, but its run can"
        log.info("Images are not checked for being unlike the training images. %s.", why)


def _names(flags: Iterable[Flag]) -> Iterator[str]:
    """Yield the name of each image, and of each run of a video's frames."""
    for (name, _), run in groupby(
        enumerate(flags), lambda f: (f[1].name, (f[1].frame or 0) - f[0])
    ):
        first, *later = (flag.frame for _, flag in run)
        if first is None:
            yield name
        else:
            yield f"{name} (frames {first} to {later[-1]})" if later else f"{name} (frame {first})"
