"""The base class of the output formats, and what a writer gets for each image."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from unite.data.sources import Source
from unite.inference.trained import Trained

_STRIP_PIXELS = 2**20


class Strip(NamedTuple):
    """A strip is some whole rows of a `PredictedImage`."""

    rows: slice
    rgb: Tensor
    predictions: Mapping[str, Tensor]


@dataclass(frozen=True)
class PredictedImage:
    """One image with its predictions, on the CPU. All writers share them, so change nothing.

    Attributes:
        name: The stem of its files, which is unique in the folder. It may hold slashes.
        source: Where the image came from.
        rgb: The upright image, as 3×H×W bytes.
        predictions: An H×W or C×H×W tensor for each task, by name. `Task.as_array` converts one
            to NumPy. With `Writer.needs_confidence`, a task with classes also has NAME_confidence.
    """

    name: str
    source: Source
    rgb: Tensor
    predictions: Mapping[str, Tensor]

    def strips(self) -> Iterator[Strip]:
        """Yield the image from top to bottom, about a megapixel at a time.

        A large image's tensors lie on the disk, so work on one strip at a time where you can.
        """
        _, height, width = self.rgb.shape
        step = _STRIP_PIXELS // width + 1
        for top in range(0, height, step):
            rows = slice(top, min(top + step, height))
            predictions = {name: values[..., rows, :] for name, values in self.predictions.items()}
            yield Strip(rows, self.rgb[:, rows], predictions)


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

    def summarise(self, records: Mapping[str, Any], folder: Path) -> Sequence[str]:
        """Return the text of each of `summary_files`. This is called after the last image.

        Args:
            records: What `write` returned, by the image's name, in earlier commands too. They are
                in the order in which the images were first predicted. An image drops out when its
                first file, or with no `files` its first task's file, is deleted, or is replaced by
                a command without this format.
            folder: The folder of predictions, for reading only.
        """
        return ()
