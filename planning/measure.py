"""Measure what a plan depends on, in a sample of the training images."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from yacs.config import CfgNode

from unite.building import build, splits
from unite.building.datasets import own_folder
from unite.data.formats.class_names import tidy_name
from unite.data.formats.labelme import LabelMe
from unite.data.formats.shapes import Shape
from unite.data.frames import Frames, spread
from unite.data.labels import ClassMap, ObjectMap
from unite.data.layouts.folder import Folder
from unite.data.points import table as points
from unite.data.points.masks import is_sparse
from unite.data.scenes.blocks import Block
from unite.data.scenes.frames import Scenes
from unite.data.sizes import measure_sizes
from unite.data.sources.bands import extra_band_numbers
from unite.planning.objects import ObjectSample, ObjectSizes, take_census
from unite.settings.layers import flatten
from unite.tasks import Task
from unite.utils.errors import UserError

_N_MEASURED = 48
# A few crowded images may hold most objects, so more are measured where that is quick.
_N_IF_SMALL, _SMALL_SIDE = 200, 600
_MOST_SIDE = 4096  # a larger mask is measured in its middle
_LEAST_IMAGES = 3  # a class that fewer of the measured images have decides nothing


@dataclass(frozen=True)
class Measures:
    """The facts about a data set that the rules read."""

    n_training: int
    n_validation: int
    size: tuple[int, int]  # the height and width of the image of median area
    geometry: list[str]  # the tasks that have neither classes nor objects
    has_only_points: bool
    # Each measured class's mean width, as a share of the shorter side, and its name.
    class_widths: list[tuple[float, str]]
    # From 0, if each class is as common in the images' upper halves as in the lower, to 1.
    # It is 0 for blocks, since a map or a scan has no top.
    uprightness: float
    bands: tuple[int, ...] = ()  # the numbers of the bands beyond RGB that every image has
    objects: ObjectSizes | None = None
    has_classes: bool = True
    sizes: Sequence[tuple[int, int]] = ()  # of all the measured images


def measure(cfg: CfgNode, objects: ObjectSizes | None = None) -> Measures:
    """Measure the data set that `cfg` names. This reads no labels of the validation set.

    `objects` are the sizes of its objects, if they are to be learned.
    """
    frames, tasks = splits.training_frames(cfg)[0], build.tasks(cfg)
    labelled = [index for index in range(len(frames)) if frames.labelled(index)]
    shapes = {name: _Shapes(task) for name, task in tasks.items() if task.class_names}
    sizes, bands, has_masks = [], [], False
    for index in (labelled[place] for place in spread(labelled, _N_MEASURED)):
        try:
            sizes.append(size := (source := frames.source(index)).size)
            image = source.scene.source if isinstance(source, Block) else source
            bands.append(extra_band_numbers(image))
            for name, file in frames.labelled(index).items():
                if name in shapes and not file.endswith(points.FILE):
                    has_masks |= shapes[name].add(frames, index, size)
        except UserError:
            if not cfg.SKIP_BAD_FRAMES:
                raise
    if not sizes:
        raise UserError(
            f"{cfg.DATASET_DIR} has no labelled training image that can be read. `unite check` "
            "lists its problems, and `unite label` helps to label it."
        )
    imbalances = [value for of_task in shapes.values() for value in of_task.imbalances()]
    return Measures(
        n_training=len(labelled),
        n_validation=len(splits.validation_samples(cfg)),
        size=median_low((math.prod(size), size) for size in sizes)[1],
        geometry=[
            name
            for name, task in tasks.items()
            if name not in shapes and not isinstance(task.label_kind, ObjectMap)
        ],
        has_only_points=bool(shapes) and not has_masks,
        class_widths=[entry for of_task in shapes.values() for entry in of_task.widths()],
        uprightness=float(np.mean(imbalances)) if imbalances and not cfg.BLOCKS.SIDE else 0.0,
        bands=tuple(sorted(set.intersection(*bands))) if bands else (),
        objects=objects,
        has_classes=bool(shapes),
        sizes=sizes,
    )


def sample_objects(cfg: CfgNode, name: str) -> ObjectSample:
    """Measure the objects of the task `name` in some training images, with the classes of `seg`."""
    frames, tasks = splits.training_frames(cfg)[0], build.tasks(cfg)
    class_names = tasks["seg"].class_names if "seg" in tasks else ["object"]
    needed = {name, "seg"} & tasks.keys()
    labelled = [index for index in range(len(frames)) if name in frames.labelled(index)]
    labelled = [index for index in labelled if needed <= frames.labelled(index).keys()]
    censuses, n, typical = [], len(class_names), measure_sizes(frames, 0)
    is_small = typical and typical.typical_side <= _SMALL_SIDE
    folder = own_folder(flatten(cfg)) if cfg.DATASET_NAME == "folder" else None
    balances = Counter[str]()  # each class's lines, less its other shapes
    for index in (labelled[i] for i in spread(labelled, _N_IF_SMALL if is_small else _N_MEASURED)):
        try:
            size = frames.source(index).size
            labels = {task: _middle(_decoded(frames, index, tasks[task], size)) for task in needed}
            for shape in _shapes_that_may_be_lines(folder, frames, index):
                balances[tidy_name(shape.name)] += 1 if shape.is_line else -1
        except UserError:
            if not cfg.SKIP_BAD_FRAMES:
                raise
            continue
        ids = labels[name]
        mask = labels["seg"].astype(np.uint16) if "seg" in labels else np.zeros_like(ids)
        censuses.append(take_census(ids, np.minimum(mask, n), n, size))
    return ObjectSample(censuses, class_names, +balances)


def _shapes_that_may_be_lines(folder: Folder | None, frames: Frames, index: int) -> Sequence[Shape]:
    """Return a frame's shapes, if its format has a tool for lines."""
    image, label = frames.name(index), frames.labelled(index).get("seg", "")
    if folder and isinstance(scenes := folder.reader, Scenes):
        return scenes.shapes(image)
    if not (folder and label) or label.endswith(points.FILE):
        return []
    reader, image, path = folder.reading_of(image, label)
    return reader.shapes_of(image, path) if isinstance(reader, LabelMe) else []


def _decoded(frames: Frames, index: int, task: Task, size: tuple[int, int]) -> np.ndarray:
    return task.label_kind.decode(frames.label(index, task.name, task.label_kind, size))


def _middle(label: np.ndarray) -> np.ndarray:
    top, left = (max(side - _MOST_SIDE, 0) // 2 for side in label.shape)
    return label[top : len(label) - top, left : label.shape[1] - left]


class _Shapes:
    """Sums each class's area and outline over one task's masks, whose shorter side counts as 1."""

    def __init__(self, task: Task) -> None:
        self._task, n = task, len(task.class_names)
        self._areas = np.zeros((2, n))  # in the upper half, and in the lower
        self._outlines, self._n_images = np.zeros(n), np.zeros(n)

    def add(self, frames: Frames, index: int, size: tuple[int, int]) -> bool:
        """Measure one frame's label. Return False if it holds only points, which have no shape."""
        kind, n, shorter = self._task.label_kind, len(self._outlines), min(size)
        if not isinstance(kind, ClassMap):
            return True
        mask = _decoded(frames, index, self._task, size)
        if frames.may_hold_points and is_sparse(mask, kind.invalid):
            return False
        mask = np.minimum(_middle(mask).astype(np.uint16), n)

        def count(classes: np.ndarray) -> np.ndarray:
            return np.bincount(classes.ravel(), minlength=n + 1)[:n]

        areas = np.stack([count(half) for half in np.array_split(mask, 2)])
        self._areas += areas / shorter**2
        self._n_images += areas.any(0)
        for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            differs = first != second
            self._outlines += (count(first[differs]) + count(second[differs])) / shorter
        return True

    def _common(self) -> np.ndarray:
        least = np.clip(self._n_images.max(), 1, _LEAST_IMAGES)
        return np.flatnonzero((self._n_images >= least) & (self._outlines > 0))

    def widths(self) -> list[tuple[float, str]]:
        """Return each class's width, as twice its area over its outline, and its name."""
        areas, names = self._areas.sum(0), self._task.class_names
        return [(float(2 * areas[c] / self._outlines[c]), names[c]) for c in self._common()]

    def imbalances(self) -> list[float]:
        upper, lower = self._areas[:, self._common()]
        return (np.abs(upper - lower) / (upper + lower)).tolist()
