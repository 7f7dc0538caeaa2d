"""Deciding whether an image is one photo or a raster, and at what scale a raster is read."""

import logging
import math

from unite.data.sizes import ground_size
from unite.data.sources import Size, Source
from unite.inference.evidence import (
    has_a_sensors_shape,
    is_from_a_camera,
    mosaic_odds,
    needs_whole_scenes,
)
from unite.inference.trained import Trained
from unite.modules.predictor import Predictor, zoomed_size
from unite.utils.errors import UserError
from unite.utils.logs import log

Scale = tuple[float, float]  # the network's pixels to one of the source's: downwards, and across

# A plain image is examined from the first of these times the training images' largest shorter side,
# and refused from the second on, if that shows nothing.
_EXAMINED, _REFUSED = 2, 3
_REFUSED_IF_UNKNOWN = 4  # times INPUT_SHORT_SIDE, where the training images' size is not known
_SMALL_SIDE = 512  # below which only the features can show that a plain image is a mosaic
_LARGE, _LARGEST_PHOTO = 4_000_000, 250_000_000  # pixels
_CLEAR_ODDS = 1.2
_SAME = 0.02  # the share by which two scales may differ and count as one
# How many times the training images' pixel size on the ground a raster's may be.
_FINEST, _COARSE, _COARSEST = 1 / 50, 2, 8
_AS_PHOTO = "--set INPUT_SCALE=photo"


def raster_scale(trained: Trained, source: Source) -> Scale | None:
    """Return the scale at which `source` is read in windows, or None if it is one photo.

    A georeferenced image always has a scale. Every decision that is not obvious is logged.

    Raises:
        UserError: If it cannot be told what the image is, or the model cannot read it so.
    """
    stated = trained.cfg.INPUT_SCALE
    if stated == "photo":
        scale = _both(_photo_scale(trained, source))
    elif stated != "auto":
        scale = _both(stated)
    elif source.georeference:
        scale = _scale_on_the_map(trained, source)
    else:
        scale = _both(_plain_scale(trained, source))
    as_usual = _both(_usual_scale(trained, source))
    if all(abs(ours / usual - 1) < _SAME for ours, usual in zip(scale, as_usual, strict=True)):
        if not (source.georeference or source.reads_windows):
            return None
        scale = as_usual
    scale = (scale[0] * trained.input_gain, scale[1] * trained.input_gain)
    size = zoomed_size(source.size, scale)
    if trained.is_exported and trained.cfg.INPUT_STRETCH and trained.window(size) != size:
        raise UserError(
            f"{source} is read in windows, and an exported file would stretch each one's contrast "
            "on its own (INPUT_STRETCH). Predict it with the run or its .pth file."
        )
    return scale


def predictor_for(trained: Trained, size: Size, scale: Scale | None) -> Predictor:
    """Return the predictor for a whole image of `size`, at the scale that `raster_scale` gave."""
    return trained.raster_predictor(size, scale) if scale else trained.predictor


def is_mosaic(trained: Trained, source: Source, scale: Scale | None) -> bool:
    """Return whether the scale that `raster_scale` gave is another than a photo would get."""
    if scale is None:
        return False
    return abs(scale[0] / trained.input_gain / _photo_scale(trained, source) - 1) >= _SAME


def _both(scale: float) -> Scale:
    return scale, scale


def _usual_scale(trained: Trained, source: Source) -> float:
    """Return the scale that INPUT_SHORT_SIDE gives to an image, as it does in training."""
    return trained.cfg.INPUT_SHORT_SIDE / min(source.size) or 1.0


def _photo_scale(trained: Trained, source: Source) -> float:
    """Return the scale at which an image is as large for the network as the training images."""
    if trained.cfg.INPUT_SHORT_SIDE or not (sizes := trained.image_sizes):
        return _usual_scale(trained, source)
    return min(sizes.typical_side / min(source.size), 1.0)


def _scale_on_the_map(trained: Trained, source: Source) -> Scale:
    """Return a georeferenced image's scale: by its size on the ground, if the model has one too."""
    sizes, short_side = trained.image_sizes, trained.cfg.INPUT_SHORT_SIDE
    if not sizes and short_side:
        if min(source.size) >= _EXAMINED * short_side:
            raise _undecided(trained, source)
        how = "is resized as a photo is, since the model does not know its training images' size"
        _tell_once(trained, source, logging.WARNING, f"{how}. INPUT_SCALE changes that.")
        return _both(_usual_scale(trained, source))
    scale, metres = sizes.scale(short_side) if sizes else 1.0, ground_size(source)
    if not (sizes and sizes.pixel_size and metres):
        lacking = "the training images have" if metres else "it has"
        how = (
            f"is read pixel for pixel as the training images were, since {lacking} no size on the "
            f"ground. That is INPUT_SCALE={scale:.3g}. If things are twice as many pixels wide in "
            f"it as in those, add --set INPUT_SCALE={scale / 2:.3g}. If it is one photo, add "
            f"{_AS_PHOTO}."
        )
        if abs(scale / _usual_scale(trained, source) - 1) >= _SAME:
            _tell_once(trained, source, logging.WARNING, how)
        return _both(scale)
    pixel_size = math.sqrt(math.prod(metres))
    ratio = pixel_size / sizes.pixel_size
    own, learned = (f"{float(f'{size:.2g}'):g} m" for size in (pixel_size, sizes.pixel_size))
    facts = f"has pixels of {own}, and the training images of {learned}"
    if not _FINEST <= ratio <= _COARSEST:
        raise UserError(
            f"{source} {facts}, so the model would not recognise it. Check its CRS and pixel size "
            "with gdalinfo, or train on images like it. To read it pixel for pixel all the same, "
            f"add --set INPUT_SCALE={scale:.3g}."
        )
    if ratio > _COARSE:
        how = f"{facts}. It is enlarged to match, but lacks detail that the model has learned from."
        _tell_once(trained, source, logging.WARNING, how)
    elif abs(ratio - 1) >= _SAME:
        _tell_once(trained, source, logging.INFO, f"{facts}. It is resampled to match.")
    return scale * metres[0] / sizes.pixel_size, scale * metres[1] / sizes.pixel_size


def _plain_scale(trained: Trained, source: Source) -> float:
    """Return the scale of an image that has no place on a map."""
    short_side, side = trained.cfg.INPUT_SHORT_SIDE, min(source.size)
    usual, n_pixels = _usual_scale(trained, source), math.prod(source.size)
    if trained.cfg.BLOCKS.SIDE > 0 and (sizes := trained.image_sizes):
        if abs((scale := sizes.scale(short_side)) / usual - 1) >= _SAME:
            how = (
                "is read pixel for pixel as the training scenes were, since it has no size on the "
                f"ground. That is INPUT_SCALE={scale:.3g}. If it has another scale, set that."
            )
            _tell_once(trained, source, logging.WARNING, how)
        return scale
    if short_side and trained.has_another_short_side:  # which states the scale
        return usual
    if side < _SMALL_SIDE and not trained.record["features"]:
        return usual
    if not ((sizes := trained.image_sizes) or short_side):
        return _at_full_size(trained, source) if n_pixels > _LARGE else usual
    times = side / (sizes.largest_side if sizes else short_side)
    if times < _EXAMINED or trained.cfg.TRAIN.TILES:
        return usual
    as_photo = _photo_scale(trained, source)
    as_mosaic = sizes.scale(short_side) if sizes else None
    if n_pixels > _LARGEST_PHOTO:
        if not as_mosaic:
            raise _undecided(trained, source)
        return _as_mosaic(source, as_mosaic, "no camera takes photos so large")
    if needs_whole_scenes(trained):
        if not short_side:
            return _at_full_size(trained, source)
        return _as_photo(trained, source, "the model predicts depth or normals")
    if as_mosaic:
        gain = trained.input_gain
        odds = mosaic_odds(trained, source, gain * as_photo, gain * as_mosaic) or 1
        if odds >= _CLEAR_ODDS:
            return _as_mosaic(source, as_mosaic, "its parts look more like the training images")
        if odds <= 1 / _CLEAR_ODDS:
            return _as_photo(trained, source, "it then looks more like the training images")
    if is_from_a_camera(source) and short_side:
        return _as_photo(trained, source, "its EXIF data is a camera's")
    if not short_side:
        return _at_full_size(trained, source)
    if not sizes and has_a_sensors_shape(source.size):
        return _as_photo(trained, source, "it has the shape of one", logging.WARNING)
    if times >= (_REFUSED if sizes else _REFUSED_IF_UNKNOWN):
        raise _undecided(trained, source)
    return _as_photo(trained, source, "nothing shows that it is a mosaic", logging.WARNING)


def _as_photo(trained: Trained, source: Source, reason: str, level: int = logging.INFO) -> float:
    how = f"is shrunk as one photo, since {reason}. For a mosaic, add {_mosaic_remedy(trained)}."
    _tell_once(trained, source, level, how)
    return _photo_scale(trained, source)


def _as_mosaic(source: Source, scale: float, reason: str) -> float:
    log.warning(
        "%s is read as a mosaic, pixel for pixel as the training images were, since %s. If it is "
        "one photo, add %s.",
        *(source, reason, _AS_PHOTO),
    )
    return scale


def _at_full_size(trained: Trained, source: Source) -> float:
    """Keep to INPUT_SHORT_SIDE=0, and say so."""
    remedy = (
        _AS_PHOTO if trained.image_sizes else "--set INPUT_SHORT_SIDE=N, with their shorter side"
    )
    how = (
        "is predicted at its full size, as a mosaic should be. If it is one photo, and sharper "
        f"than the training images, it is faster and better to add {remedy}."
    )
    if not trained.cfg.TRAIN.TILES:
        _tell_once(trained, source, logging.WARNING, how)
    return 1.0


def _mosaic_remedy(trained: Trained) -> str:
    short_side = trained.cfg.INPUT_SHORT_SIDE
    if sizes := trained.image_sizes:
        return f"--set INPUT_SCALE={sizes.scale(short_side):.3g}"
    return f"--set INPUT_SCALE=X, where X is {short_side} over the training images' shorter side"


def _undecided(trained: Trained, source: Source) -> UserError:
    sizes, known = trained.image_sizes, "the model does not know its training images' size"
    if sizes:
        known = f"no training image had a shorter side over {sizes.largest_side}"
    return UserError(
        f"{source} has {source.size[0]}×{source.size[1]} pixels, and {known}. It is not clear how "
        f"to read it. If it is one photo, add {_AS_PHOTO}. If it is a mosaic at the training "
        f"images' scale, add {_mosaic_remedy(trained)}."
    )


def _tell_once(trained: Trained, source: Source, level: int, decision: str) -> None:
    """Log a decision for the first image that it is made for, since a folder may hold thousands."""
    if decision not in trained.told:
        trained.told.add(decision)
        log.log(level, "%s %s Other images like it are read in the same way.", source, decision)
