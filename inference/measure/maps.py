"""The masks of a scene of any size, whose labels are shapes or masks that lie on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from unite.data.formats.class_names import BACKGROUND, IGNORED, tidy_name
from unite.data.formats.shapes import Shape
from unite.data.labels import VOID, ObjectMap
from unite.data.labels.object_map import stored_numbers
from unite.data.sampling.augment import nearest_pixels
from unite.data.scenes.blocks import Block, Scene
from unite.data.scenes.labels import LabelledScene
from unite.data.scenes.shapes import burn
from unite.data.sources import FileSource, Size
from unite.data.sources.source import Header, Pixels, Raw, Window
from unite.inference.measure.subjects import Layers, Legend, Masks, Subject, in_strips, windows_of

_SAME = 0.01  # the share by which the pixels of a mask and of its scene may differ
_READ_AT_ONCE = 2**24  # pixels

Painter = Callable[[Block], np.ndarray]


class _Numbers(ObjectMap):
    """Reads objects' numbers as they are stored, so that each is the same in every window."""

    def read(self, source: FileSource) -> np.ndarray:
        return stored_numbers(source).astype(np.int32)


class _Resampled(FileSource):
    """This is a scene's image at another resolution. Each pixel takes the nearest one's values."""

    reads_windows = True

    def __init__(self, source: FileSource, size: Size) -> None:
        super().__init__(source.file)
        assert source.georeference
        self._source, self._size = source, size
        self.georeference = source.georeference.resampled(source.size, size)

    @property
    def header(self) -> Header:
        return self._source.header._replace(size=self._size)

    def read(self, window: Window | None = None) -> Pixels:
        top, left, height, width = window or Window(0, 0, *self._size)
        rows, columns = map(nearest_pixels, self._source.size, self._size)
        rows, columns, parts = rows[top : top + height], columns[left : left + width], []
        n_pixels = (rows[-1] - rows[0] + 1) * self._source.size[1]
        for some in np.array_split(rows, min(n_pixels // _READ_AT_ONCE + 1, height)):
            span = Window(int(some[0]), 0, int(some[-1] - some[0] + 1), self._source.size[1])
            parts.append([part[some - some[0]][:, columns] for part in self._source.read(span)])
        return Pixels(*map(np.concatenate, zip(*parts, strict=True)))

    def picture(self, values: np.ndarray) -> Raw:
        return self._source.picture(values)

    def decode(self) -> Raw:
        return self.picture(self.read().values)

    def stored(self, exact: bool = True) -> Raw:
        return self.decode()


def at_labels_resolution(one: LabelledScene) -> LabelledScene:
    """Return a scene with pixels of the size that its finest mask has, if it has masks."""
    scene, masks = one.scene, [*one.masks, *one.objects.values()]
    steps = [mask.grid.pixel_metres(mask.source.size) for mask in masks]
    if not (scene.metres and any(steps)):
        return one
    factors = np.divide(scene.metres, min(filter(None, steps)))
    if np.allclose(factors, 1, rtol=_SAME):
        return one
    height, width = np.round(factors * scene.size).clip(min=1).astype(int).tolist()
    return replace(one, scene=Scene(scene.name, _Resampled(scene.source, (height, width))))


def block_at(scene: Scene, window: Window) -> Block:
    """Return a window of a scene as a block that is neither resampled nor padded."""
    return Block(scene, window, (window.height, window.width), (window.height, window.width))


def scene_subject(
    name: str, one: LabelledScene, legend: Legend, classes: Painter | None
) -> Subject:
    """Return a labelled scene as a subject. `classes` paints a block's, if there are any."""
    if classes is None:
        classes = partial(_valid_part, one)
    if not (legend.objects and (one.objects or one.shapes or not legend.segmentation)):
        masks = scene_masks(one.scene, legend._replace(objects=""), classes)
    elif one.objects:
        masks = scene_masks(one.scene, legend, classes, _stored_objects(one, legend, classes))
    else:
        masks = shape_masks(one, legend, classes)
    return Subject(name, one.scene.source, [masks])


def _valid_part(one: LabelledScene, block: Block) -> np.ndarray:
    return np.where(one.counting(block), np.uint8(0), np.uint8(VOID))


def scene_masks(
    scene: Scene,
    legend: Legend,
    classes: Painter,
    ids: Painter | None = None,
    object_classes: np.ndarray | None = None,
) -> Masks:
    """Return the masks that some functions paint. No object lies where no class does."""

    def read(window: Window) -> Layers:
        mask = classes(block := block_at(scene, window))
        if not ids:
            return Layers(mask)
        return Layers(mask, np.where(mask < max(len(legend.class_names), 1), ids(block), 0))

    return Masks(legend, in_strips(scene.size, read), object_classes)


def shape_masks(one: LabelledScene, legend: Legend, classes: Painter) -> Masks:
    """Return the masks of a scene in which each feature of a countable class is an object."""
    numbers, object_classes = number_objects(one.shapes, legend)
    number_of = {s.object_key: number for s, number in zip(one.shapes, numbers, strict=True)}

    def ids(block: Block) -> np.ndarray:
        polygons = [(shape.polygon, number_of[shape.object_key]) for shape in one.shapes_on(block)]
        return burn(polygons, np.zeros(block.size, np.int32))

    return scene_masks(one.scene, legend, classes, ids, object_classes)


def number_objects(shapes: Sequence[Shape], legend: Legend) -> tuple[list[int], np.ndarray]:
    """Return each shape's id, which is 0 unless it is part of an object, and each id's class."""
    places = {name: place for place, name in enumerate(legend.object_classes.names)}
    numbers, ids, classes = [], dict[object, int](), list[int]()
    for position, shape in enumerate(shapes):
        place = places.get(name := tidy_name(shape.name))
        if not legend.class_names and name.lower() not in (BACKGROUND, IGNORED):
            place = 0
        key = shape.object_key or position
        if place is not None and not shape.is_crowd and key not in ids:
            classes.append(place)
            ids[key] = len(classes)
        numbers.append(ids.get(key, 0))
    return numbers, np.array(classes, np.int32)


def _stored_objects(one: LabelledScene, legend: Legend, classes: Painter) -> Painter:
    """Return a function that paints the objects of a scene's masks, numbered from 1 with no gap."""
    masks, countable = list(one.objects.values()), legend.object_classes.places
    has_other_classes = len(countable) < len(legend.class_names) - 1

    def keys(block: Block) -> np.ndarray:
        """Return a number for each object of all masks. The first mask with a value decides."""
        joined = np.full(block.size, -1, np.int64)
        for place, mask in enumerate(masks):
            numbers = mask.classes(block, _Numbers()).astype(np.int64)
            joined = np.where(joined < 0, numbers + (numbers > 0) * (place << 32), joined)
        return joined.clip(min=0)

    present = np.zeros(1, np.int64)
    for block in map(partial(block_at, one.scene), windows_of(one.scene.size)):
        counts = np.isin(classes(block), countable) if has_other_classes else one.counting(block)
        present = np.union1d(present, keys(block)[counts])

    def ids(block: Block) -> np.ndarray:
        places = present.searchsorted(found := keys(block)).clip(max=len(present) - 1)
        return np.where(present[places] == found, places, 0).astype(np.int32)

    return ids
