"""Define what is measured: an image with its masks, wherever those come from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from unite.data.geometry.camera import Camera
from unite.data.labels import DepthMap
from unite.data.sources import Size, Source
from unite.data.sources.source import Window
from unite.inference.measure.cameras import DepthCondition
from unite.inference.objects import object_tasks
from unite.inference.results_page import Pictures
from unite.tasks import Task
from unite.tasks.objects.classes import ObjectClasses

_STRIP_PIXELS = 2**20
_TILE = 256  # rows. A file's tile is decoded only once if it is read whole


class Layers(NamedTuple):
    """These are the H×W arrays of some whole rows of an image."""

    classes: np.ndarray  # in which a value that is no class's index marks a pixel that is not valid
    ids: np.ndarray | None = None  # of objects, from 1
    confidence: np.ndarray | None = None  # bytes, with 255 for 1


class Legend(NamedTuple):
    """A legend says which tasks give one set of masks, and what their values stand for."""

    segmentation: str  # the task, or "" if there are only objects
    objects: str  # the task, or "" if the regions of the classes are measured
    class_names: Sequence[str]
    countable: Sequence[str] = ()

    @property
    def task(self) -> str:
        return self.objects or self.segmentation

    @property
    def object_classes(self) -> ObjectClasses:
        return ObjectClasses(self.class_names, self.countable)


def legends_of(tasks: Mapping[str, Task]) -> list[Legend]:
    """Return a legend for each task with objects, and for each other segmentation."""
    legends = []
    for name, task in object_tasks(tasks).items():
        names = list(tasks[task.classes_from].class_names) if task.classes_from else []
        countable = [names[place] for place in task.object_classes.places]
        legends.append(Legend(task.classes_from, name, names, countable))
    included = {legend.segmentation for legend in legends}
    return legends + [
        Legend(name, "", list(task.class_names))
        for name, task in tasks.items()
        if task.class_names and name not in included
    ]


@dataclass(frozen=True)
class Masks:
    """These are an image's classes, and perhaps its objects.

    Attributes:
        legend: What their values stand for. With no class names, a valid pixel has the class 0.
        strips: Returns the image from top to bottom, as often as it is called.
        classes: Each object's index in the names of the legend's `object_classes`. By default, the
            classes under the objects decide.
        scores: Each object's score, if a model has given them.
        corrected: The file in which the user has corrected a prediction.
    """

    legend: Legend
    strips: Callable[[], Iterator[Layers]]
    classes: np.ndarray | None = None
    scores: np.ndarray | None = None
    corrected: str = ""

    def id_strips(self) -> Iterator[np.ndarray]:
        return (layers.ids for layers in self.strips() if layers.ids is not None)

    def classes_by_vote(self) -> np.ndarray:
        """Return the `classes` that the classes under the objects decide."""
        count = max(int(strip.max(initial=0)) for strip in self.id_strips())
        pieces = ((s.ids, s.classes) for s in self.strips() if s.ids is not None)
        return self.legend.object_classes.of_pieces(pieces, count)


class Depths(NamedTuple):
    """These read an image's depth and camera, where they are not simply in files beside it."""

    sensor: Callable[[DepthMap], np.ndarray] | None = None  # metres, given the files' encoding
    predicted: Callable[[str], np.ndarray] | None = None  # a task's array, given its name
    condition: DepthCondition = DepthCondition()  # under which the predicted depth holds
    camera: Callable[[], Camera | None] = lambda: None  # as the data set knows it


@dataclass(frozen=True)
class Subject:
    """A subject is one image with all its masks.

    Attributes:
        name: As `predict` names the image's files.
        source: The image. If that is lost, it is one of its masks, which has its size and place.
        masks: A set of masks for each legend.
        has_image: Whether `source` is the image.
        settings: Those of the model that predicted it, or of its data set.
        depths: What may give it true sizes.
        doubt_columns: What the model said of the whole image, for each of its rows in images.csv.
        pictures: The files that show the masks, if there are any.
        errors: The held-out errors of the model that predicted it, if those are known.
        pieces: How many held-out images it is worth, which for a raster may be many.
    """

    name: str
    source: Source
    masks: Sequence[Masks]
    has_image: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)
    depths: Depths = field(default_factory=Depths)
    doubt_columns: dict[str, Any] = field(default_factory=dict)
    pictures: Pictures | None = None
    errors: Mapping[str, Any] | None = None
    pieces: float = 1.0


def windows_of(size: Size) -> Iterator[Window]:
    """Yield windows as wide as an image, from top to bottom, in which a tiled file is read."""
    step = _TILE * (_STRIP_PIXELS // (_TILE * size[1]) + 1)
    for top in range(0, size[0], step):
        yield Window(top, 0, min(step, size[0] - top), size[1])


def in_strips(size: Size, read: Callable[[Window], Layers]) -> Callable[[], Iterator[Layers]]:
    """Return the `strips` of masks that `read` gives any window of."""

    def strips() -> Iterator[Layers]:
        step = _STRIP_PIXELS // size[1] + 1
        for window in windows_of(size):
            layers: Any = read(window)
            for top in range(0, window.height, step):
                yield layers._make(a if a is None else a[top : top + step] for a in layers)

    return strips


def from_whole(layers: Layers) -> Callable[[], Iterator[Layers]]:
    """Return the `strips` of masks that are in memory."""
    whole: Any = layers
    height, width = layers.classes.shape
    return in_strips(
        (height, width),
        lambda window: whole._make(a if a is None else window.cut(a) for a in whole),
    )
