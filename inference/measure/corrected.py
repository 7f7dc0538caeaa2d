"""The polygons that the user has corrected in a folder of predictions, as masks."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from unite.data.formats.class_names import BACKGROUND, IGNORED, tidy_name
from unite.data.formats.coco import Coco
from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import AGAIN
from unite.data.formats.labelme import LabelMe
from unite.data.formats.shapes import LINE_WIDTH, Shape
from unite.data.scenes.blocks import Block, Scene
from unite.data.scenes.labels import LabelledScene
from unite.data.scenes.shapes import MapShapes, burn
from unite.data.sources import Size
from unite.data.sources.source import Window
from unite.inference.measure.maps import number_objects, scene_masks, shape_masks
from unite.inference.measure.subjects import Layers, Legend, Masks, from_whole
from unite.inference.predict.journal import Journal
from unite.inference.predict.summaries import Record
from unite.inference.writers.base import RECORDS
from unite.utils.errors import UserError
from unite.utils.files import reading
from unite.utils.logs import log

_SUFFIXES = {"labelme": ".json", "geojson": ".geojson", "gpkg": ".gpkg"}
_VOID = 2**15 - 1

Valid = Callable[[Window], np.ndarray]  # which gives the pixels that the prediction has data for


class Corrections:
    """These are the corrected polygons of one task, in any of the formats that `predict` writes.

    Args:
        journal: That of the folder.
        inner: The task's folder inside each format's, with a slash before it, or "" if it has none.
    """

    def __init__(self, journal: Journal, inner: str) -> None:
        self._journal, self._folder, self._inner = journal, journal.folder, inner
        self._coco = f"coco{inner}/annotations/instances_default.json"
        self._new_classes: set[str] = set()

    def files(self, name: str) -> list[str]:
        """Return the files in which an image is corrected."""
        files = (f"{form}{self._inner}/{name}{suffix}" for form, suffix in _SUFFIXES.items())
        return [*filter(self._journal.is_users, files), *[self._coco][: name in self._drawings]]

    @cached_property
    def _drawings(self) -> dict[str, Drawing]:
        """The images of a corrected COCO file, but for those whose polygons are as predicted."""
        if not self._journal.is_users(self._coco):
            return {}
        with reading(path := self._folder / self._coco, Coco.title, AGAIN):
            drawings = [drawing.tidied() for drawing in Coco(self._folder).read(path)]
        by_name = {str(PurePosixPath(one.image).with_suffix("")): one for one in drawings}
        return {name: one for name, one in by_name.items() if not self._is_as_predicted(name, one)}

    def _is_as_predicted(self, name: str, drawing: Drawing) -> bool:
        with suppress(OSError):
            text = (self._folder / RECORDS / self._coco / f"{name}.json").read_bytes()
            _, shapes = Record(*json.loads(text)).content
            predicted = [(n, json.loads(shape)["segmentation"]) for n, shape in shapes]
            drawn = [(shape.name, shape.outlines((0, 0))) for shape in drawing.shapes]
            return _as_set(drawn) == _as_set(predicted)
        return False

    def masks(self, name: str, file: str, legend: Legend, scene: Scene, valid: Valid) -> Masks:
        """Return an image's masks as one of its `files` has them."""
        if not file.endswith(".json"):
            one = self._on_the_map(file, legend, scene)
            legend = self._with_classes_of(one.shapes, legend, file)
            numbers = _class_numbers(legend)

            def classes(block: Block) -> np.ndarray:
                polygons = [(shape.polygon, numbers[shape.name]) for shape in one.shapes_on(block)]
                mask = burn(polygons, np.full(block.size, numbers[BACKGROUND], np.int16))
                return np.where(valid(block.window), mask, _VOID)

            if legend.objects:
                return shape_masks(one, legend, classes)
            return scene_masks(scene, legend, classes)
        path = self._folder / file
        drawing = (
            self._drawings[name] if file == self._coco else LabelMe(path.parent).only_drawing(path)
        )
        legend = self._with_classes_of(drawing.shapes, legend, file)
        with reading(path, f"the polygons of {name}", AGAIN):
            return _painted(drawing, legend, scene.size, valid(scene.whole))

    def _on_the_map(self, file: str, legend: Legend, scene: Scene) -> LabelledScene:
        import shapely

        listed = legend.class_names or [BACKGROUND, *legend.object_classes.names]
        shapes = MapShapes(self._folder, [file], {file: scene.name}, "", listed)
        for warning in shapes.warnings:
            log.warning(warning)
        ((_, near, geometries),) = shapes.on_scenes([scene])
        if len(shapes.files) and not len(near):
            raise UserError(
                f"No shape of {self._folder / file} lies on its image. Save it with its true CRS."
            )
        polygons, is_line = shapely.transform(geometries, scene.from_map), shapes.is_line[near]
        widths = np.where(shapes.widths, shapes.widths, LINE_WIDTH * scene.pixel_size)
        polygons[is_line] = shapely.buffer(polygons[is_line], widths[near[is_line]] / 2)
        pairs = zip(near, polygons, strict=True)
        drawn = [shapes.with_polygon(*pair) for pair in pairs if not shapes.is_area[pair[0]]]
        return LabelledScene(scene, "", file, shapes=drawn)

    def _with_classes_of(self, shapes: Sequence[Shape], legend: Legend, file: str) -> Legend:
        """Return a legend that has the classes that the user has added. Those are countable."""
        countable = legend.object_classes.names if legend.objects else []
        names = list(legend.class_names or [BACKGROUND, *countable])
        drawn = {tidy_name(shape.name) for shape in shapes} - {BACKGROUND, IGNORED}
        new = sorted(drawn - set(map(tidy_name, names)))
        for name in sorted(set(new) - self._new_classes - set(countable)):
            self._new_classes.add(name)
            log.warning("%s adds the class %r, which the model lacks.", self._folder / file, name)
        return legend._replace(class_names=[*names, *new], countable=[*countable, *new])


def _as_set(shapes: Iterable[tuple[str, Any]]) -> Counter[object]:
    """Return polygons in a form that saving them in a tool does not change."""
    return Counter(
        (tidy_name(name), *(np.round(np.array(ring, float), 1).tobytes() for ring in rings))
        for name, rings in shapes
    )


def _class_numbers(legend: Legend) -> dict[str, int]:
    """Return each name's value in a mask. With no background, what no shape covers is not valid."""
    names = list(map(tidy_name, legend.class_names))
    background = next((n for n, name in enumerate(names) if name.lower() == BACKGROUND), _VOID)
    return {BACKGROUND: background, IGNORED: _VOID} | {name: n for n, name in enumerate(names)}


def _painted(drawing: Drawing, legend: Legend, size: Size, valid: np.ndarray) -> Masks:
    if (stated := drawing.size) and all(stated) and tuple(map(int, stated)) != size:
        raise ValueError(f"it has the size {stated[0]}×{stated[1]}, not {size[0]}×{size[1]}")
    shapes, numbers = [shape for shape in drawing.shapes if shape.form], _class_numbers(legend)
    ids_of, object_classes = number_objects(shapes, legend)
    drawn = [(shape, shape.draw(size), n) for shape, n in zip(shapes, ids_of, strict=True)]
    classes, ids = np.full(size, numbers[BACKGROUND], np.int16), np.zeros(size, np.int32)
    for shape, patch, number in sorted(drawn, key=lambda one: (one[0].layer, -one[1].area)):
        patch.paint(classes, numbers[tidy_name(shape.name)])
        patch.paint(ids, number)
    layers = Layers(np.where(valid, classes, _VOID), ids * valid if legend.objects else None)
    return Masks(legend, from_whole(layers), object_classes)
