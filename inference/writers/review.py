"""What helps a person to review one prediction: its doubt, and a small picture of it."""

from collections.abc import Mapping
from pathlib import Path

from PIL import ImageDraw

from unite.inference.doubt import doubt_of
from unite.inference.familiarity import FLAGS
from unite.inference.writers.base import PredictedImage
from unite.measuring.tables import Row
from unite.tasks import Task
from unite.tasks.colours import Colour
from unite.tasks.overlays import overlay

COLUMNS = ("doubt", "familiarity", "novelty", "unfamiliar_share")

_HEIGHT = 288
_RED = (230, 20, 20)


def doubt_columns(image: PredictedImage, tasks: Mapping[str, Task]) -> Row:
    """Return the COLUMNS that all of an image's rows in images.csv have."""
    pieces = (block.predictions for block in image.blocks())
    doubt = doubt_of(pieces, tasks, image.objects, image.familiarity)
    verdict, novelty, share, *_ = image.familiarity
    values = round(doubt, 4), verdict, novelty and round(novelty, 2), share and round(share, 4)
    return dict(zip(COLUMNS, values, strict=True))


def save_thumbnail(image: PredictedImage, task: Task, path: Path) -> Mapping[str, Colour]:
    """Save a small overlay, and return its legend. Unfamiliar parts of an image get a frame."""
    small = image.shrunk(4 * _HEIGHT)
    picture = overlay(task, small.rgb, small.predictions[task.name], _HEIGHT)
    if image.familiarity.verdict in FLAGS and image.familiarity.unfamiliar_share != 1:
        draw, scale = ImageDraw.Draw(picture), picture.width / image.size[1]
        for top, left, height, width in image.familiarity.unfamiliar_windows:
            corners = left, top, left + width, top + height
            draw.rectangle([scale * place for place in corners], outline=_RED, width=2)
    picture.save(path, quality=75)
    return task.legend(small.predictions[task.name])
