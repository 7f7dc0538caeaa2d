"""Choose the depth that gives an image its true sizes. Say which it is, or why there is none."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.geometry.camera import Camera, given_camera
from unite.data.labels import DepthMap
from unite.data.labels.depth_map import read_depth_values
from unite.data.sources import FileSource, Source, source_at
from unite.data.sources.bands import DEPTH, files_beside, page_like
from unite.data.sources.inputs import Depth
from unite.data.sources.source import ArraySource
from unite.inference.measure.cameras import camera_beside, fitted_to
from unite.inference.measure.subjects import Subject
from unite.inference.predict.journal import digest_of, file_digest, was_predicted
from unite.measuring.surfaces import DepthView
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES
from unite.utils.isolation import memo
from unite.utils.logs import log

Sensor = Callable[[DepthMap], np.ndarray]

SENSOR, PREDICTED, REFUSED = "sensor", "predicted", "refused"

_MOST_PIXELS = 52_000_000  # of a photo, whose masks are held whole
_SATURATED = 2**16 - 1  # which some sensors write where they have no depth
_GIVE_CAMERA = "Add --set CAMERA=camera.json, or --set 'CAMERA=[fx, fy, cx, cy]'"


def depth_view(subject: Subject, settings: Mapping[str, Any]) -> tuple[DepthView | None, str]:
    """Return a subject's depth with its camera, and the word for the rows' column `depth`.

    The word is "" where true sizes do not come into question. It is `REFUSED` where there is depth
    that cannot be trusted, and a warning then gives the remedy.

    Raises:
        UserError: If the setting CAMERA is wrong.
    """
    image, stated = subject.source, given_camera(settings.get("CAMERA", ""))
    if image.georeference:  # a map is no view from one point
        return None, ""
    sensor = subject.depths.sensor
    if sensor is None and isinstance(image, FileSource) and (file := sensor_file(image)):
        sensor = partial(_read_beside, file, image)
    if sensor is None and not subject.depths.condition.task:
        if stated:
            remedy = f"Save it under the image's stem, in a folder `{DEPTH}` beside the image's."
            if not image.file:
                remedy = "Give it as `depth`. For predicted depth, use Model.measure."
            _warn_once(DEPTH, image, f"It has a camera, but no sensor's depth. {remedy}")
        return None, ""
    try:
        if np.prod(image.size) > _MOST_PIXELS:
            raise UserError(f"It has over {_MOST_PIXELS // 10**6} megapixels. Shrink it.")
        if sensor is None:
            return _from_the_model(subject, stated), PREDICTED
        return _from_a_sensor(subject, sensor, stated, settings), SENSOR
    except UserError as error:
        # The cause is the message without its numbers and files.
        cause = " ".join(word for word in str(error).split() if word.isalpha())
        _warn_once(cause, image, str(error))
        return None, REFUSED


def as_sensor(depth: Depth) -> Sensor | None:
    """Return the reader of the depth that a caller gave, which is an array or a file's path."""
    if depth is None:
        return None
    if isinstance(depth, np.ndarray):
        return partial(_in_metres, depth, ArraySource(depth, "The depth"))
    source = source_at(Path(depth).expanduser())
    return partial(_in_metres, read_depth_values(source), source)


def forget_refusals() -> None:
    """Let the next refusal be logged, also where an earlier image was refused for that cause."""
    memo(REFUSED).clear()


def files_version(image: Source) -> str:
    """Return a digest of the sensor's depth and the camera beside an image, or "" with neither."""
    camera, file = None, sensor_file(image)
    with suppress(UserError):  # which `depth_view` reports
        camera = camera_beside(image)
    facts = camera and replace(camera, source=""), file and file_digest(file)
    return digest_of(*facts) if any(facts) else ""


def sensor_file(image: Source) -> Path | None:
    """Return the file of a sensor's depth beside an image. One that `predict` wrote is none."""
    if not isinstance(image, FileSource):
        return None
    files = files_beside(image.file, DEPTH, sorted(LABEL_SUFFIXES))
    return next((file for file in files if not any(_predictions_of(file))), None)


def _predictions_of(file: Path) -> Iterator[bool]:
    for folder in (above.parent for above in file.parents if above.name == DEPTH):
        yield was_predicted(folder, file.relative_to(folder).as_posix())


def _from_the_model(subject: Subject, stated: Camera | None) -> DepthView:
    image, (_, read, condition, known) = subject.source, subject.depths
    assert read
    condition.check_model()
    if not (camera := stated or camera_beside(image) or known()):
        raise UserError(
            "Its camera is not known, and predicted depth holds only for the training camera's "
            f"view of {condition.views}. {_GIVE_CAMERA}."
        )
    condition.check(camera := fitted_to(camera, image), image)
    _tell_once(PREDICTED, f"the model's predicted depth, with {camera.source}. They are estimates")
    normals = read(condition.normals) if condition.normals else None
    return DepthView(_checked(read(condition.task), image), camera.rays(image.size, image), normals)


def _from_a_sensor(
    subject: Subject, sensor: Sensor, stated: Camera | None, settings: Mapping[str, Any]
) -> DepthView:
    image = subject.source
    if not (camera := stated or camera_beside(image) or subject.depths.camera()):
        raise UserError(f"It has a sensor's depth, but its camera is not known. {_GIVE_CAMERA}.")
    if image.header.orientation != 1 and settings.get("LABELS.ORIENTATION") != "upright":
        raise UserError(
            "It has an EXIF rotation, which its depth and its camera may lack. Save all three "
            "upright. If those two are upright, add --set LABELS.ORIENTATION=upright."
        )
    camera = fitted_to(camera, image)
    unit, limits = (
        settings.get(f"TASKS.{DEPTH}.{key}", settings.get(f"LABELS.DEPTH_{key}"))
        for key in ("UNIT", "RANGE")
    )
    near, far = limits or (0, 0)
    kind = DepthMap(unit or 0, (near, far), camera.depth_unit)
    metres = _checked(sensor(kind), image)
    if (doubt := kind.doubt(metres)) and _is_new(doubt):
        log.warning("Check the true sizes of %s: %s.", image, doubt)
    if (known := metres[::4, ::4][metres[::4, ::4] > 0]).size:
        how = f"a sensor's depth, with {camera.source}. The median depth of {image} is"
        _tell_once(SENSOR, f"{how} {np.median(known):.3g} m")
    return DepthView(kind.decode(metres), camera.rays(image.size, image))


def _read_beside(file: Path, image: FileSource, kind: DepthMap) -> np.ndarray:
    source = page_like(file, image)
    return _in_metres(read_depth_values(source), source, kind)


def _in_metres(stored: np.ndarray, source: Source, kind: DepthMap) -> np.ndarray:
    return kind.in_metres(stored * (stored != _SATURATED), source)


def _checked(metres: np.ndarray, image: Source) -> np.ndarray:
    if metres.shape != image.size:
        raise UserError(
            f"It is {image.size[0]}×{image.size[1]}, but its depth has the shape {metres.shape}. "
            "Align the depth to the image, and save both at one size."
        )
    return metres


def _is_new(topic: str, among: str = __name__) -> bool:
    """Return whether this command has not yet spoken of a topic, and note that it now does."""
    is_new = topic not in (told := memo(among))
    told[topic] = True
    return is_new


def _tell_once(source: str, how: str) -> None:
    if _is_new(source):
        log.info("True sizes come from %s.", how)


def _warn_once(cause: str, image: Source, reason: str) -> None:
    if _is_new(cause, REFUSED):
        log.warning("%s gets no true sizes, and nor do images like it. %s", image, reason)
