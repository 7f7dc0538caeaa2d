"""Read the files that Pillow decodes, such as JPEG, PNG and HEIC."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from unite.data.sources.georeference import Georeference
from unite.data.sources.sidecars import sidecar_of
from unite.data.sources.source import FileSource, Header, Raw, is_deep, lossy, opaque
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS, optional, reading, too_large

_GDAL_DRIVERS: dict[str | None, str] = {"PNG": "PNG", "JPEG": "JPEG", "MPO": "JPEG"}
_WEB_TILE = re.compile(r"OAM-(\d+)-(\d+)-(\d\d?)")  # OpenAerialMap's column, row and zoom
_WEB_EDGE = math.pi * 6378137  # of the world, in Web Mercator


class PictureFile(FileSource):
    """This source is a picture's file. It is rotated upright, as a viewer shows it."""

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        """Open the file and check its size, without decoding it."""
        heic = self.file.suffix.lower() in (".heic", ".heif")
        opener = optional("pillow_heif", self).HeifImageFile if heic else Image.open
        with reading(self.file, "an image", "Save it again as PNG"), opener(self.file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large(self.file)
            yield image

    @cached_property
    def georeference(self) -> Georeference | None:  # type: ignore[override]
        """The place that the files beside the picture give it, or else its name."""
        return self._place_from_sidecar() or self._place_of_web_tile()

    def _place_of_web_tile(self) -> Georeference | None:
        if not (match := _WEB_TILE.fullmatch(self.file.stem)):
            return None
        (column, row, zoom), (height, width) = map(int, match.groups()), self.size
        side = 2 * _WEB_EDGE / 2**zoom
        left, top = column * side - _WEB_EDGE, _WEB_EDGE - row * side
        rasterio = optional("rasterio", f"{self} is named after a tile of a web map, so it")
        crs = rasterio.CRS.from_epsg(3857).to_wkt()
        return Georeference(crs, (side / width, 0, left, 0, -side / height, top))

    def _place_from_sidecar(self) -> Georeference | None:
        """Return the place that a world file or GDAL's notes give a PNG or a JPEG."""
        with reading(self.file, "a map", "Check it with gdalinfo"):
            if not (sidecar := sidecar_of(self.file)) or self.header.orientation != 1:
                return None
            with self.opened() as image:
                if not (driver := _GDAL_DRIVERS.get(image.format)):
                    return None
            rasterio = optional("rasterio", f"{self} is described by {sidecar}, so it")
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            with (
                rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True),
                rasterio.open(self.file.absolute(), driver=driver) as dataset,
            ):
                return Georeference.of(dataset, self.file)

    @property
    def header(self) -> Header:
        with self.opened() as image:
            # Pillow would decode a PNG file to look for EXIF data after its pixels.
            has_exif = image.format != "PNG" or "exif" in image.info
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
            orientation = orientation if orientation in range(1, 9) else 1
            swapped = orientation > 4 and image.format != "TIFF"  # whose size Pillow gives upright
            return Header(
                image.size if swapped else (image.height, image.width),
                orientation,
                deep=is_deep(image) or _has_deep_colours(image),
                n_bands=len(image.getbands()),
                has_palette=image.mode == "P",
                masked=image.mode == "F",
            )

    def decode(self) -> Raw:
        """Return the picture, or H×W×C integers for a PNG with 16-bit colours."""
        with self.opened() as image:
            if not _has_deep_colours(image):
                return _loaded_upright(image)
            # Pillow keeps one byte of each value. Read in the other byte order, it is the low one.
            tiles: list[Any] = getattr(image, "tile", [])
            make = getattr(tiles[0], "_make", tuple)  # Pillow 10 has plain tuples
            tiles[0] = make([*tiles[0][:3], tiles[0][3].replace("16B", "16L")])
            low_bytes = np.asarray(_loaded_upright(image))
        return np.asarray(self.stored(exact=False), np.uint16) << 8 | low_bytes

    def decode_masked(self) -> tuple[Raw, np.ndarray | None]:
        """Return the picture, and for a map which of its pixels are not transparent."""
        image = self.decode()
        return image, opaque(image) if self._is_a_transparent_map(image) else None

    def gaps(self) -> np.ndarray | None:
        with self.opened() as image:
            may_have_gaps = image.mode == "F" or self._is_a_transparent_map(image)
        return None if not may_have_gaps or (valid := self.read().valid).all() else ~valid

    def _is_a_transparent_map(self, image: Raw) -> bool:
        if not isinstance(image, Image.Image):
            return False
        has_alpha = image.mode in ("RGBA", "LA") or "transparency" in image.info
        return has_alpha and self.georeference is not None

    def stored(self, exact: bool = True) -> Image.Image:
        with self.opened() as image:
            if exact and self._is_lossy(image):
                raise lossy(self, image.format)
            if exact and len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")):
                raise UserError(f"{self} has several 16-bit channels. Save it with one channel.")
            return _loaded_upright(image)

    def _is_lossy(self, image: Image.Image) -> bool:
        if image.format == "WEBP":
            return b"VP8L" not in self.file.read_bytes()  # the lossless chunk's name
        is_lossy_format = image.format in ("JPEG", "MPO", "AVIF", "HEIF")
        return is_lossy_format or image.info.get("compression") == "jpeg"


def _loaded_upright(image: Image.Image) -> Image.Image:
    """Decode an open picture, and rotate it in place as its EXIF data says."""
    ImageOps.exif_transpose(image, in_place=True)
    image.load()
    return image


def _has_deep_colours(image: Image.Image) -> bool:
    """Return whether an image that is not yet decoded is a PNG with 16-bit colours."""
    return image.format == "PNG" and bool(re.search("RGBA?;16B", str(getattr(image, "tile", ""))))
