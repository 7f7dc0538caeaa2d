"""Evidence of whether a large image with no place on a map is a sharp photo or a mosaic."""

from itertools import islice
from statistics import median

import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import Tensor

from unite.building import build
from unite.data.frames import spread
from unite.data.labels import DepthMap, NormalMap
from unite.data.sources.bands import DEPTH
from unite.data.sources.inputs import Input, InputReader
from unite.data.sources.pictures import PictureFile
from unite.data.sources.source import ArraySource, Size, Source, Window
from unite.inference.trained import Trained
from unite.modules.descriptors import descriptors, distances, from_texts, usual_distance
from unite.modules.predictor import zoomed_size

_N_WINDOWS = 3
_N_KNOWN = 24  # training views, so that the odds do not grow with the training set
_LARGEST_WINDOW = 504  # pixels a side, which bounds the cost
# The windows that are tried, in turn, as shares of the room below and to the right.
_PLACES = [(0.5, 0.5), (0.2, 0.75), (0.8, 0.25), (0.2, 0.25), (0.8, 0.75)]
_PLACES += [(0.0, 0.5), (1.0, 0.5), (0.5, 0.0), (0.5, 1.0)]
_MOST_ASPECT = 2.3  # of a camera's photo. A panorama is stitched
_SENSOR_ASPECTS, _LARGEST_SENSOR = (4 / 3, 3 / 2, 16 / 9), 51_000_000


def needs_whole_scenes(trained: Trained) -> bool:
    """Return whether the model predicts depth or normals, which hold for one camera's view."""
    return any(isinstance(t.label_kind, DepthMap | NormalMap) for t in trained.tasks.values())


def is_from_a_camera(source: Source) -> bool:
    """Return whether an image's EXIF data names a camera, and describes an image of this shape.

    Programs that stitch photos often copy the first one's EXIF data.
    """
    if isinstance(source, PictureFile):
        with source.opened() as picture:
            return _describes_itself(picture)
    raw = source.decode() if isinstance(source, ArraySource) else None
    return isinstance(raw, Image.Image) and _describes_itself(raw)


def has_a_sensors_shape(size: Size) -> bool:
    """Return whether a common camera's photos have these proportions, and so many pixels."""
    shorter, longer = sorted(size)
    fits = any(abs(shorter * aspect - longer) <= 1 for aspect in _SENSOR_ASPECTS)
    return fits and shorter * longer <= _LARGEST_SENSOR


def _describes_itself(picture: Image.Image) -> bool:
    if not (picture.info.get("exif") and (exif := picture.getexif()).get(ExifTags.Base.Model)):
        return False
    details = exif.get_ifd(ExifTags.IFD.Exif)
    sides = [details.get(ExifTags.Base.ExifImageWidth), details.get(ExifTags.Base.ExifImageHeight)]
    stated = [side for side in sides if isinstance(side, int)]
    has_grown = len(stated) == 2 and max(picture.size) > max(stated)
    return not has_grown and max(picture.size) <= _MOST_ASPECT * min(picture.size)


@torch.no_grad()
def mosaic_odds(
    trained: Trained, source: Source, as_photo: float, as_mosaic: float
) -> float | None:
    """Return how many times nearer to the training images' features an image is as a mosaic.

    The middle of the image at the scale `as_photo` is compared with a few windows at `as_mosaic`.
    The result is None if the model has no summary of its features, or the windows are blank.
    """
    if not (summary := trained.record["features"]):
        return None
    shrunk, full = (zoomed_size(source.size, (scale, scale)) for scale in (as_photo, as_mosaic))
    side = min(*shrunk, *trained.window(full))
    if not trained.cfg.INPUT_SHORT_SIDE:
        seen = min([_LARGEST_WINDOW, *(s for s in trained.cfg.TRAIN.OUTPUT_SIZE if s > 0)])
        side = min(side, round(seen / build.zoom(trained.cfg)))
    size = trained.fixed_size or (side, side)
    bands = None if DEPTH in trained.cfg.INPUT_BANDS else trained.bands
    reader = InputReader(source, trained.cfg.INPUT_STRETCH, bands)
    tried = (_window_at(reader, full, size, place) for place in _PLACES)
    if not (windows := list(islice(filter(_shows_something, tried), _N_WINDOWS))):
        return None
    views = [_window_at(reader, shrunk, size, _PLACES[0]), *windows]
    maps = [trained.described_map(_as_batch(view, size, trained)) for view in views]
    if len(present := [x for x in maps if x is not None]) < len(maps):
        return None
    known = from_texts(summary)[spread(summary, _N_KNOWN)]
    whole, *parts = distances(torch.cat([*map(descriptors, present)]).cpu(), known).tolist()
    # A trunk that has learned little is blind to scale. It finds both readings familiar.
    usual = usual_distance(known)
    return max(whole, usual) / max(median(parts), usual)


def _window_at(reader: InputReader, grid: Size, size: Size, place: tuple[float, float]) -> Input:
    height, width = min(size[0], grid[0]), min(size[1], grid[1])
    top, left = int(place[0] * (grid[0] - height)), int(place[1] * (grid[1] - width))
    return reader.read_on_grid(Window(top, left, height, width), grid)


def _shows_something(view: Input) -> bool:
    """Return whether a window is mostly valid, and not mostly one flat colour, as a border is."""
    commonest = max(view.image.convert("L").histogram()) / view.valid.size
    return bool(view.valid.mean() > 0.9) and commonest < 0.9


def _as_batch(view: Input, size: Size, trained: Trained) -> Tensor:
    """Return a view as the network's input. Its further bands are 0, since no trunk reads them."""
    rgb = F.interpolate(view.tensor()[None, :3].float(), size)
    return F.pad(rgb, (0, 0, 0, 0, 0, len(trained.cfg.INPUT_BANDS))).to(trained.device)
