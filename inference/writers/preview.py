"""A small picture of the input beside each prediction."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from unite.data.sources import Source
from unite.inference.writers.base import PredictedImage, Writer
from unite.tasks.sheet import draw_sheet

_HEIGHT = 360


class PreviewWriter(Writer):
    """Writes preview/NAME.png."""

    streams = True

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {"sheet": preview_file(name)}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        image = image.shrunk(4 * _HEIGHT)
        sheet = draw_sheet(self.tasks, [image.rgb], [image.predictions], height=_HEIGHT)
        sheet.save(paths["sheet"], compress_type=zlib.Z_RLE)


def preview_file(name: str) -> str:
    """Return the file of an image's preview."""
    return f"preview/{name}.png"
