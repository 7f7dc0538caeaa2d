"""The base class of the output formats, and what a writer gets for each image."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from unite.data.sources import Source
from unite.data.sources.source import Size, Window
from unite.inference.familiarity import Familiarity
from unite.inference.objects import ObjectTable
from unite.inference.trained import Trained

RECORDS = ".unite-records"  # the folder for what writers keep of each image
_STRIP_PIXELS = 2**20


class Strip(NamedTuple):
    """A strip is some whole rows of a `PredictedImage`."""

    rows: slice
    rgb: Tensor
    predictions: Mapping[str, Tensor]


class Block(NamedTuple):
    """A block is the predictions for one rectangle of an image, and which pixels are valid."""

    window: Window
    predictions: Mapping[str, Tensor]
    valid: Tensor


@dataclass(frozen=True)
class PredictedImage:
    """One image with its predictions, on the CPU. All writers share them, so change nothing.

    Attributes:
        name: The stem of its files, which is unique in the folder. It may hold slashes.
        source: Where the image came from.
        rgb: The upright image, as 3×H×W bytes.
        predictions: An H×W or C×H×W tensor for each task, by name. `Task.as_array` converts one
            to NumPy. With `Writer.needs_confidence`, a task with classes also has NAME_confidence.
        valid: H×W booleans, or None if every pixel is valid. Where the image has no data, a
            prediction is its task's `no_data`, and the confidence is 0.
        objects: For each task whose prediction holds objects' ids, their classes and scores.
        familiarity: Whether the image is like the training images, as its `verdict`.
        scale: For a raster, the network's pixels to one of its own, downwards and across.
    """

    name: str
    source: Source
    rgb: Tensor
    predictions: Mapping[str, Tensor]
    valid: Tensor | None = None
    objects: Mapping[str, ObjectTable] = field(default_factory=dict)
    familiarity: Familiarity = field(default_factory=Familiarity)
    scale: tuple[float, float] | None = None

    @property
    def size(self) -> Size:
        """Return the image's height and width."""
        *_, height, width = next(iter(self.predictions.values())).shape
        return height, width

    def strips(self) -> Iterator[Strip]:
        """Yield the image from top to bottom, about a megapixel at a time.

        A large image's tensors lie on the disk, so work on one strip at a time where you can.
        """
        for rows in strip_rows(self.size):
            yield Strip(rows, self.rgb[:, rows], self._predictions_in(rows))

    def blocks(self, whole_rows: bool = False) -> Iterator[Block]:
        """Yield the predictions in rectangles, row by row. Unlike `strips`, it reads no input.

        With `whole_rows`, each is as wide as the image.
        """
        for rows in strip_rows(self.size):
            size = rows.stop - rows.start, self.size[1]
            valid = torch.ones(size, dtype=torch.bool) if self.valid is None else self.valid[rows]
            yield Block(Window(rows.start, 0, *size), self._predictions_in(rows), valid)

    def shrunk(self, longest: int) -> "PredictedImage":
        """Return an image with whole tensors. A raster in parts is shrunk to a `longest` side."""
        return self

    def _predictions_in(self, rows: slice) -> dict[str, Tensor]:
        return {name: values[..., rows, :] for name, values in self.predictions.items()}


def strip_rows(size: Size) -> list[slice]:
    """Divide an image's rows into strips of about a megapixel."""
    step = _STRIP_PIXELS // size[1] + 1
    return [slice(top, min(top + step, size[0])) for top in range(0, size[0], step)]


class Writer(ABC):
    """A writer saves predictions in one output format.

    After `@register("NAME")`, `unite predict ... --set PLUGINS=FILE --format NAME` uses it. For
    files of each image, define `files` and `write`. For a file of all images, such as a table, set
    `summary_files`, return the image's record from `write`, and define `summarise`.

    A writer never has to look at what the folder holds: unite skips what is done, refuses to
    replace the user's files, and makes each file appear whole or not at all. `write` gets the
    images in their order, in a thread of this writer's own. What was written before the plug-in's
    file was edited does not count as done.

    Attributes:
        needs_confidence: Whether the predictions must include each segmentation's confidence.
        summary_files: The paths inside the folder of the files that are about all images.
        depends_on: Plain values that change the files, besides the image and the model.
        file_to_correct: For an annotation tool's format, the path of the file that users correct,
            in which `{name}` stands for the image's. Once a user has changed that file, nothing
            replaces it or the image's other `files`.
        streams: Whether `write` does without the image's `rgb`, `predictions` and `valid`, and uses
            only its methods. Otherwise a raster of over 120 megapixels is refused.
        only_summarises: Whether an image's `files`, if it has any, are only there for `summarise`.
            A video's frames then reach this writer without getting the other formats' files. The
            files are made again without asking, and a record lasts as long as the prediction.

    Args:
        model: The model that predicts. `self.tasks` are its tasks by name, and
            `self.model.task_class_names` has the class names of each segmentation among them.

    Raises:
        UserError: If this format does not suit the model.
    """

    role: ClassVar[str] = "output format"
    needs_confidence: ClassVar[bool] = False
    summary_files: Sequence[str] = ()
    depends_on: object = None
    file_to_correct = ""
    streams = False
    only_summarises: ClassVar[bool] = False
    why_outdated = "another version of its format wrote"  # ends "leaves out 3 images that"

    def __init__(self, model: Trained) -> None:
        self.model, self.tasks = model, model.tasks

    @classmethod
    def for_model(cls, model: Trained) -> Sequence["Writer"]:
        """Return this format's writers. A format may have one for each task."""
        return [cls(model)]

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        """Return the paths of an image's files inside the folder, under any keys that you like.

        For example: `{task: f"tiff/{task}/{name}.tif" for task in self.tasks}`.
        """
        return {}

    def other_inputs(self, source: Source) -> str:
        """Return a text that changes with the other files that `write` reads for this image."""
        return ""

    def needs_whole(self, source: Source) -> bool:
        """Return whether `write` needs this image's whole tensors."""
        return not self.streams

    def check(self, source: Source) -> None:  # noqa: B027
        """Raise a UserError if this image cannot be written. It is then reported and skipped."""

    @abstractmethod
    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> Any:
        """Write all the files of one image.

        Args:
            image: The image and its predictions.
            paths: Where to write each of `files`, under the same keys.

        Returns:
            If there are `summary_files`, this image's record: any value that JSON can hold.
            NumPy's and torch's numbers and arrays become plain numbers and lists.
        """

    def summarise(self, records: Mapping[str, Any], folder: Path) -> Sequence[str | Iterable[str]]:
        """Return the text of each of `summary_files`. This is called after the last image.

        A long text may be an iterator of its pieces.

        Args:
            records: What `write` returned, by the image's name, in earlier commands too. They are
                in the order in which the images were first predicted. An image drops out when its
                first file, or with no `files` its first task's file, is deleted, or is replaced by
                a command without this format.
            folder: The folder of predictions, for reading only.
        """
        return ()
