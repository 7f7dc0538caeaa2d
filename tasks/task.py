"""What the trainer needs to know about a kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor

from unite.data.labels import LabelKind

MetricState = dict[
    str, Tensor
]  # counts and sums of a fixed size, which add up over batches and slots
Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Option:
    """`TASKS.NAME.OPTION` in the settings, and in lower case an argument of the constructor."""

    name: str
    default: str | float = ""
    meaning: str = ""
    overrides: str = ""  # the setting that applies where this is not given
    for_all: bool = True  # else that applies only to the task that has its kind's name


class Task(ABC):
    """A name, a kind (the subclass) and that kind's options.

    An *output* is the network's, B×n_outputs×H×W. A *prediction* has the form of a label.
    """

    kind: ClassVar[str]
    options: ClassVar[tuple[Option, ...]] = ()
    run_settings: ClassVar[tuple[str, ...]] = ()  # further arguments, which no task can override
    default_loss_factor: ClassVar[float]
    metric_names: tuple[str, ...]  # a task reports these behind its `prefix`
    larger_is_better: tuple[str, ...]  # which of those
    headline: str  # the one that Δm compares
    baseline: float = 1.0  # what `overall` sets the headline against, unless a setting gives one
    also_shown: tuple[str, ...] = ()  # beside it, where there is room for few
    units: ClassVar[Mapping[str, str]] = {}  # by metric, in words
    # Of an exported file from its model, in the unit that follows the number.
    disagreement_limit: ClassVar[float] = 0.1
    disagreement_unit: ClassVar[str] = "% off"
    suffix: ClassVar[str]  # of a prediction's file
    error_scale: ClassVar[tuple[float, str]]  # the top of an error map's colours, and its unit
    zoom_power: ClassVar[float] = 0  # an image scaled by s has outputs divided by s to this power
    scores_whole_images: ClassVar[bool] = False  # else `tally` may get a few rows at a time
    makes_points: ClassVar[bool] = False  # whether `cloud_columns` has x, y and z
    mirror_signs: Sequence[float] = (1.0,)  # what mirroring does to each output channel
    class_names: Sequence[str] = ()
    unscored: Sequence[int] = ()  # classes that have no IoU, since their labels were made void
    n_outputs: int
    label_kind: LabelKind

    def __init__(self, name: str, **options: Any) -> None:
        self.name = self.reads = name  # the latter is the task whose label files it reads
        self.protocol: dict[str, Any] = {}  # scores compare only where these settings agree
        self.prefix = "" if name == self.kind else f"{name}_"
        self.headline = self.prefix + self.headline
        self.larger_is_better = tuple(self.prefix + own for own in self.larger_is_better)
        self.summary = (self.headline, *(self.prefix + own for own in self.also_shown))
        self.reported = tuple(self.prefix + own for own in self.metric_names)

    @abstractmethod
    def valid(self, label: Tensor) -> Tensor:
        """B×H×W: which pixels have a label."""

    @abstractmethod
    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        """B×H×W, and zero where the label is invalid."""

    def training_losses(self, output: Tensor, label: Tensor) -> Tensor:
        """Likewise, for what is minimised. Validation keeps to `pixel_losses`, so runs compare."""
        return self.pixel_losses(output, label)

    def batch_sums(self, output: Tensor, label: Tensor) -> Tensor | None:
        """For a training loss that is no mean over pixels: sums, which add up over the slots."""
        return None

    def batch_loss(self, sums: Tensor) -> Tensor:
        """That loss, from the global batch's sums."""
        raise NotImplementedError

    @abstractmethod
    def predict(self, output: Tensor) -> Tensor: ...

    def postprocess(self, output: Tensor) -> Tensor:
        """What an exported model gives, in the output's shape."""
        return output

    def undo_postprocess(self, finished: Tensor) -> Tensor:
        """An output that `finish` turns into that."""
        return finished

    def predict_from_postprocessed(self, finished: Tensor) -> Tensor:
        """The prediction, from that."""
        return self.predict(finished)

    def describe(self) -> dict[str, Any]:
        """That, for the exported file's readers."""
        return {}

    def confidence(self, output: Tensor) -> Tensor:
        """B×H×W in 0..1, for a task with classes."""
        gaps = output.float() - output.amax(1, keepdim=True)
        return 1 / gaps.exp().sum(
            1
        )  # ONNX Runtime's softmax along channels takes ten times as long

    def starting_output(self, labels: Iterable[Tensor]) -> float | None:
        """What a new head should give everywhere, from a few training labels."""
        return None

    def disagreement(self, prediction: Tensor, other: Tensor) -> Tensor:
        """The mean, between two predictions."""
        return self.errors(prediction, other).mean()

    @abstractmethod
    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        """B×H×W, in the unit of `error_scale`. Only the valid pixels' mean anything."""

    @abstractmethod
    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState: ...

    @abstractmethod
    def metrics(self, tally: Mapping[str, Tensor]) -> dict[str, float]:
        """The values of `metric_names`; NaN if no pixel was valid."""

    def details(self, tally: Mapping[str, Tensor]) -> dict[str, Any]:
        """Results that are not single numbers, as plain Python values."""
        return {}

    @abstractmethod
    def picture(self, values: Tensor) -> np.ndarray:
        """One image's label or prediction as H×W×3 bytes, black where invalid."""

    def legend(self, values: Tensor) -> dict[str, Colour]:
        """The named colours in `picture(values)`."""
        return {}

    def as_array(self, prediction: Tensor) -> np.ndarray:
        """One image's prediction, H×W or H×W×C."""
        values = prediction.movedim(0, -1) if prediction.ndim == 3 else prediction
        return np.ascontiguousarray(values.cpu().numpy())

    def cloud_columns(
        self, prediction: Tensor, rays: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """What it gives each pixel's point in a cloud, by name, as H×W arrays."""
        return {}

    def write(self, prediction: Tensor, path: Path) -> None:
        """Save one image's prediction."""
        np.save(path, self.as_array(prediction))

    def write_png(self, prediction: Tensor, path: Path) -> None:
        """As `write`, in a smaller and coarser form."""
        if self.suffix == ".png":
            return self.write(prediction, path)
        Image.fromarray(self.picture(prediction)).save(path)

    @abstractmethod
    def read(self, path: Path) -> Tensor:
        """The inverse of `write`."""
