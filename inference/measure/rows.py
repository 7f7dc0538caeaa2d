"""From a subject to its rows. Every command and function that measures comes through here."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import PurePath

import numpy as np
from PIL import Image

from unite.data.formats.class_names import BACKGROUND
from unite.data.sources import Source
from unite.data.sources.source import is_deep
from unite.data.sources.video import VideoFrame
from unite.inference.measure.depths import depth_view
from unite.inference.measure.subjects import Masks, Subject, windows_of
from unite.measuring.options import Options
from unite.measuring.rows import Measurement, Objects, Row, Strip
from unite.measuring.surfaces import DepthView, true_sizes

_AT_A_TIME = 1024  # objects
_MOST_DECODED = 4  # bands that `Source.decode` is sure to give


def rows_of(
    subject: Subject, options: Options, class_rows: list[Row], zone_rows: list[Row]
) -> Iterator[Row]:
    """Yield the row of each of a subject's objects. Add those of its classes and zones to lists."""
    options = options.with_defaults(subject.settings)
    view, depth = depth_view(subject, options.settings)
    scale = options.units.scale_of(subject.source, with_advice=view is None)
    units = {"unit": scale.unit, "area_unit": f"{scale.unit}²"}

    def sized(row: Row, with_place: bool = False) -> Row:
        return true_sizes(row | units, depth, with_place) if depth else row | units

    for masks in subject.masks:
        names = _image_columns(subject)
        names |= {"task": masks.legend.task} if subject.masks[1:] else {}
        class_names = masks.legend.class_names or [BACKGROUND]
        strips = _strips(subject, masks, view)
        measurement = Measurement(strips, class_names, _objects(masks), scale)
        zones = (
            options.zones.on(subject.source, scale, measurement.names) if options.zones else None
        )
        measured = measurement.objects(zones.add_strip if zones else None)
        while some := list(islice(measured, _AT_A_TIME)):
            if zones:
                zones.assign(some)
            rows = [_tidied(row, masks) for row, _ in some]
            scale.place(rows)
            yield from (names | sized(row, with_place=True) for row in rows)
        corrected = {"corrected": masks.corrected} if masks.corrected else {}
        class_rows += [names | sized(row) | corrected for row in measurement.classes()]
        if zones:
            zone_rows += [
                names | sized(row) | corrected for row in zones.rows(measurement.classes())
            ]


def _tidied(row: Row, masks: Masks) -> Row:
    """Give an object's row its confidence, and a place with no more digits than it deserves."""
    del row["unit"]  # which comes last
    level = row.pop("confidence", None)
    row["confidence"] = None if level is None else round(level / 255, 4)
    if masks.scores is not None:
        row["confidence"] = round(float(masks.scores[row["id"] - 1]), 4)
    return row | {"x": round(row["x"], 2), "y": round(row["y"], 2)}


def _image_columns(subject: Subject) -> Row:
    """Name an image as its file is named, so that no program takes the name for a number."""
    source, name = subject.source, subject.name
    columns: Row = {}
    if isinstance(source, VideoFrame):
        columns = {"frame": source.number, "time": round(source.seconds, 4)}
    elif (page := getattr(source, "page", None)) is not None:
        columns = {"page": page}
    if columns:
        name = name.rpartition("/")[0] or name
    if source.file and PurePath(name).name != source.file.name:
        name += source.file.suffix
    return ({"image": name} if name else {}) | columns


def _objects(masks: Masks) -> Objects | None:
    if not masks.legend.objects:
        return None
    classes = masks.classes_by_vote() if masks.classes is None else masks.classes
    return Objects(masks.legend.object_classes.names, classes, masks.id_strips())


def _strips(subject: Subject, masks: Masks, view: DepthView | None) -> Iterator[Strip]:
    layers, top = _depth_layers(masks, view) if view else {}, 0
    next_bands = _bands(subject.source) if subject.has_image else None
    for classes, ids, confidence in masks.strips():
        bands = np.moveaxis(next_bands(len(classes)), 2, 0) if next_bands else ()
        means = {f"mean_{number}": band for number, band in enumerate(bands, start=1)}
        means |= {} if confidence is None else {"confidence": confidence}
        rows = slice(top, top := top + len(classes))
        yield Strip(classes, ids, means, {key: layer[rows] for key, layer in layers.items()})


def _depth_layers(masks: Masks, view: DepthView) -> dict[str, np.ndarray]:
    classes, ids, _ = zip(*masks.strips(), strict=True)
    return view.sums(np.concatenate(classes), None if ids[0] is None else np.concatenate(ids))


def _bands(source: Source) -> Callable[[int], np.ndarray]:
    """Return a function that reads an image's next rows, as H×W×C in the file's own range."""
    pieces = map(np.atleast_3d, _pieces(source))
    held = np.empty((0, 0, 0))

    def read(n_rows: int) -> np.ndarray:
        nonlocal held
        while len(held) < n_rows:
            held = np.concatenate([held, next(pieces)]) if len(held) else next(pieces)
        rows, held = held[:n_rows], held[n_rows:]
        return rows

    return read


def _pieces(source: Source) -> Iterator[np.ndarray]:
    if source.reads_windows:
        for window in windows_of(source.size):
            values = source.read(window).values
            yield _values(source.picture(values)) if source.header.has_palette else values
    elif source.header.n_bands > _MOST_DECODED:
        yield source.read().values
    else:
        yield _values(source.decode())


def _values(image: Image.Image | np.ndarray) -> np.ndarray:
    """Return an image's values. A picture's are its colours or greys, whatever its mode."""
    if isinstance(image, Image.Image) and not is_deep(image) and image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return np.asarray(image)
