"""Convert an image of any range to the 8-bit RGB that the network sees."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unite.data.sources.arrays import three_channels
from unite.data.sources.source import Raw, Source, is_alpha, is_deep, without_nan
from unite.utils.errors import UserError

NEUTRAL = (124, 116, 104)  # the colour of invalid pixels: ImageNet's mean, which is 0 to a trunk

_SPREADS = 4  # standard deviations, beyond which a pixel does not widen a stretched range
_GLIMPSE = 256  # pixels a side, which are enough to judge an image by


def read_rgb(source: Source, stretch: bool = False) -> Image.Image:
    """Read an image as 8-bit RGB. With `stretch`, it fills the range of a byte."""
    raw, valid = source.decode_masked()
    return as_rgb(raw, source, stretch, valid)


def examine_rgb(
    source: Source, stretch: bool, reads_bands: bool = False, dark_too: bool = True
) -> tuple[Image.Image, list[str]]:
    """Return `read_rgb`'s image, and its likely mistakes with remedies that fit any file.

    With `reads_bands`, further bands are expected. `dark_too` also doubts an almost black image.
    """
    return examined(*source.decode_masked(), source, stretch, reads_bands, dark_too)


def examined(
    raw: Raw,
    valid: np.ndarray | None,
    source: Source,
    stretch: bool,
    reads_bands: bool,
    dark_too: bool,
) -> tuple[Image.Image, list[str]]:
    """Do what `examine_rgb` does, for a source that is already decoded."""
    if reads_bands and isinstance(raw, np.ndarray) and raw.ndim == 3:
        raw = raw[..., :3]
    image = as_rgb(raw, source, stretch, valid)
    return image, doubts_about(raw, valid, stretch, reads_bands, dark_too)


def doubts_about(
    raw: Raw, valid: np.ndarray | None, stretch: bool, reads_bands: bool, dark_too: bool = False
) -> list[str]:
    """Return the likely mistakes in an image's valid pixels. See `examine_rgb`."""
    doubts = list[str]()
    if valid is not None and not valid.any():
        return doubts
    if not reads_bands and _has_a_fourth_band(raw):
        doubts.append(
            "the image has a fourth band that is not alpha. Only three are used, unless the model "
            "is trained with INPUT_BANDS"
        )
    if not stretch and is_narrow(raw, valid):
        doubts.append("the image uses little of its range of values. Set INPUT_STRETCH to true")
    elif not stretch and dark_too and _is_almost_black(raw):
        doubts.append("the image is almost black. If it holds 12 bits in 16, set INPUT_STRETCH")
    return doubts


def usual_bands(bands: np.ndarray) -> np.ndarray:
    """Return three or four bands as bytes, 16-bit integers or floats. Two get an empty third."""
    bands = bands[..., :4]  # the fourth is kept only to warn of it
    if bands.shape[2] == 2:
        bands = np.pad(bands, ((0, 0), (0, 0), (0, 1)))
    if bands.dtype.kind == "f" or bands.dtype in ("B", "H"):
        return bands
    if _usual_range(bands)[1] <= 65535:
        return bands.clip(0, min(65535, np.iinfo(bands.dtype).max)).astype(np.uint16)
    return bands.clip(min=0).astype(np.float32)


class Levels(NamedTuple):
    """Levels map an image's values to bytes. All the windows of a raster share them."""

    white: int = 255
    stretch: tuple[float, float, float] | None = None  # an offset, then black and white from it

    @classmethod
    def of(cls, values: np.ndarray, source: Source, stretch: bool) -> "Levels":
        """Choose the levels for these valid values. `source` is for error messages."""
        if not values.size:
            return cls()
        if values.dtype.kind == "f" and not np.isfinite(values).any():
            raise UserError(f"{source} holds only infinity. Save it again, as 8-bit RGB.")
        if stretch:
            flat = torch.from_numpy(_without_spikes(values)).reshape(1, -1)
            offset = flat.mean(1, keepdim=True)
            clipped = _without_outliers(flat - offset)
            return cls(stretch=(float(offset), float(clipped.min()), float(clipped.max())))
        if values.dtype == np.uint8:
            return cls()
        white = white_level(values)
        shares = _sample(values) / white
        if (
            (shares < -0.25).mean() > 0.01
            or (shares > 1.1).mean() > 1 / 3
            or (white > 1 and (shares > 2).mean() > 0.05)
        ):
            low, high = _usual_range(values)
            raise UserError(
                f"{source} holds values from {low:g} to {high:g}, which fit neither 0..1 nor "
                f"0..{max(white, 255)}. Save it as 8-bit RGB, or train with INPUT_STRETCH."
            )
        return cls(white)

    def rgb(self, values: np.ndarray, valid: np.ndarray) -> Image.Image:
        """Convert H×W or H×W×3 values to 8-bit RGB, with invalid pixels in the neutral colour."""
        if self.stretch or values.dtype != np.uint8:
            with np.errstate(over="ignore"):  # of a no-data value
                levels = np.nan_to_num(values.astype(np.float32), copy=False)
            if self.stretch:
                offset, low, high = map(np.float32, self.stretch)
                levels = 255 * ((levels - offset).clip(low, high) - low) / max(high - low, 1e-9)
            else:
                levels = levels.clip(0, self.white) * np.float32(255 / self.white)
            values = levels.round().astype(np.uint8)
        return neutralised(Image.fromarray(values).convert("RGB"), valid)


def neutralised(image: Image.Image, valid: np.ndarray) -> Image.Image:
    """Paint the invalid pixels of an RGB image in the neutral colour, in place."""
    if not valid.all():
        image.paste(NEUTRAL, mask=Image.fromarray(~valid))
    return image


def as_rgb(
    raw: Raw, source: Source, stretch: bool = False, valid: np.ndarray | None = None
) -> Image.Image:
    """Convert an image to 8-bit RGB.

    Floats may span 0..1 or 0..255, or any range with `stretch`. Highlights and hot pixels are
    clipped. Pixels that are NaN or not `valid` do not count, and become neutral. `source` is for
    error messages.
    """
    if isinstance(raw, Image.Image) and not (is_deep(raw) or stretch or valid is not None):
        return _converted(raw, source)
    values, valid = without_nan(colour_values(raw, source), valid)
    return Levels.of(valid_values(values, valid), source, stretch).rgb(values, valid)


def colour_values(raw: Raw, source: Source) -> np.ndarray:
    """Return an image's H×W greys or H×W×3 colours, in their own range."""
    if isinstance(raw, Image.Image):  # Pillow would clip deep values
        return np.asarray(raw if is_deep(raw) else _converted(raw, source))
    if raw.ndim == 3 and raw.size and raw.dtype == "H" and raw.shape[2] in (3, 4):
        return raw[..., :3]
    grey = raw.ndim == 2 and raw.size and (raw.dtype.kind == "f" or raw.dtype in ("B", "H"))
    return raw if grey else three_channels(raw, source)


def valid_values(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Return the values of the valid pixels, as an image of one column unless all are valid."""
    return values if valid is None or valid.all() else values[valid][:, None]


def _converted(picture: Image.Image, source: Source) -> Image.Image:
    try:
        image = picture.convert("RGBA") if "transparency" in picture.info else picture
        return image if image.mode == "RGB" else image.convert("RGB")
    except (ValueError, OSError) as error:
        raise UserError(f"{source} cannot be read as RGB ({error}). Save it as PNG.") from None


def stretched(images: Tensor) -> Tensor:
    """Rescale each image of a batch to 0..255, clipping outliers. This can be exported.

    Bands beyond RGB stay as they are.
    """
    if images.ndim == 4 and images.shape[1] > 3:
        return torch.cat([stretched(images[:, :3].contiguous()), images[:, 3:]], 1)
    values = images.flatten(1)
    # Without their mean, the values keep small differences in float32.
    values = _without_outliers(values - values.mean(1, keepdim=True))
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    return (255 * (values - low) / (high - low).clamp(min=1e-9)).view_as(images)


def _without_outliers(values: Tensor) -> Tensor:
    """Clip each row of values to the range that a stretch keeps."""
    for _ in range(3):  # a hot pixel widens the first spread
        mean = values.mean(1, keepdim=True)
        reach = _SPREADS * (values - mean).square().mean(1, keepdim=True).sqrt()
        values = values.maximum(mean - reach).minimum(mean + reach)
    # If a few pixels still dwarf the picture, the spread of the others sets the range.
    usual = ((values - mean).abs() < 0.99 * reach).to(values.dtype)
    share = usual.mean(1, keepdim=True).clamp(min=0.5)
    centre = (values * usual).mean(1, keepdim=True) / share
    spread = (((values - centre) * usual).square().mean(1, keepdim=True) / share).sqrt()
    dwarfed = (share > 0.999) & (reach > 3 * _SPREADS * spread) & (spread > 1e-5 * reach)
    clipped = values.maximum(centre - _SPREADS * spread).minimum(centre + _SPREADS * spread)
    return torch.where(dwarfed, clipped, values)


def is_narrow(raw: Raw, valid: np.ndarray | None = None) -> bool:
    """Return whether an image has over 8 bits, and uses under a quarter of their range."""
    if isinstance(raw, Image.Image) and not is_deep(raw):
        return False
    values = valid_values(np.asarray(raw), valid)
    if (
        not values.size
        or values.dtype == np.uint8
        or (values.ndim == 3 and values.dtype.kind == "f")
    ):
        return False
    values = values[..., :3] if values.ndim == 3 else values
    sample = _sample(values)
    inner = sample[(sample > sample.min()) & (sample < sample.max())]
    # A hot or dead column is at an end of the range, and so are a drawing's large areas.
    low, high = _usual_range(inner if inner.size > 0.95 * sample.size else sample)
    return high - low < white_level(values) / 4


def needs_stretch(source: Source) -> bool:
    """Return whether an image `is_narrow`, or is a raster whose values fit no usual range."""
    if not source.header.deep:
        return False
    if source.reads_windows:
        values, valid = source.sample()
        raw = source.picture(values)
    else:
        raw, marked = source.decode_masked()
        if not source.georeference:
            return is_narrow(raw, marked)
        valid = without_nan(np.asarray(raw), marked).valid
    try:
        Levels.of(valid_values(colour_values(raw, source), valid), source, stretch=False)
    except UserError:  # as for heights, or for reflectance from 0 to 10000
        return True
    return is_narrow(raw, valid)


def _is_almost_black(raw: Raw) -> bool:
    return (
        isinstance(raw, Image.Image) and raw.mode in ("L", "RGB") and np.max(raw.getextrema()) < 17
    )


def _has_a_fourth_band(raw: Raw) -> bool:
    """Detect a fourth band such as infrared. Alpha is none."""
    if isinstance(raw, np.ndarray):
        if raw.shape[2:] != (4,):
            return False
        band = raw[..., 3]
    elif raw.mode == "RGBA":
        band = np.asarray(raw.resize((_GLIMPSE,) * 2, Image.Resampling.NEAREST).getchannel("A"))
    else:
        return False
    return not is_alpha(band)


def white_level(values: np.ndarray) -> int:
    """Return the value of white in an image that has more than 8 bits.

    Floats span 0..1 if far more pixels show in that range than it would clip, and else 0..255.
    """
    if values.dtype.kind != "f":
        return 65535
    sample = _sample(values)
    # Exactly 1 is also a level of a dark image in 0..255, so it speaks for neither range.
    shown = np.count_nonzero((sample > 1 / 32) & (sample < 2) & (sample != 1))
    clipped = np.count_nonzero(sample >= 2)
    # A few bright objects on a dark and noisy ground are the picture, and no highlight.
    bright = np.count_nonzero((sample > 32) & (sample < 280))
    return 1 if shown >= 2 * clipped + 100 * bright else 255


def spike_limits(values: np.ndarray, most: float) -> tuple[float, float]:
    """Return the limits that lie `most` times the values' usual range beyond that range."""
    low, high = _usual_range(values)
    # A flat image has only its outliers to show, and bytes have no spikes.
    reach = np.inf if values.dtype == np.uint8 or low == high else most * (high - low)
    return low - reach, high + reach


def _without_spikes(values: np.ndarray) -> np.ndarray:
    """Return finite float32 values, with none so large that float32 would lose the others."""
    low, high = _usual_range(values)
    finite = np.nan_to_num(values.astype(np.float32), False, neginf=low, posinf=high)
    return finite.clip(*spike_limits(values, 1e5), out=finite)


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest value, apart from a thousandth at each end."""
    sample = np.sort(_sample(values))
    n_outliers = min(math.ceil(sample.size / 1000), (sample.size - 1) // 3)
    return float(sample[n_outliers]), float(sample[-1 - n_outliers])


def _sample(values: np.ndarray) -> np.ndarray:
    """Return the finite values of evenly spaced pixels, or one zero if there are none."""
    if values.ndim > 1:
        step = max(math.isqrt(values.shape[0] * values.shape[1]) // _GLIMPSE, 1)
        values = values[::step, ::step]
    finite = values[np.isfinite(values)].astype(np.float64)
    return finite if finite.size else np.zeros(1)
