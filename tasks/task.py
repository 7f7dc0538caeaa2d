"""The base class of the kinds of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unite.data.labels import LabelKind
from unite.data.labels.kind import without_no_data
from unite.data.sources import FileSource, source_at
from unite.tasks.colours import Colour
from unite.tasks.loss import Loss, masked, pixel_mean
from unite.utils.errors import UserError
from unite.utils.parts import KIND, Option

# Counts and sums of a fixed size, which add up over batches and slots, and give the metrics.
MetricState = dict[str, Tensor]
ROWS = "_rows"  # an entry whose key ends in this is a table, and is joined in place of added


class Task(ABC):
    """One task: a name, a kind (the subclass), and that kind's options.

    An *output* is what the network gives, B×n_outputs×H×W. A *prediction* has the form of a label,
    B×H×W or B×C×H×W. A *target* is what a loss compares the output with, by default the label.

    A new kind sets `n_outputs`, and defines `pixel_losses` and `predict`. All else has a default,
    which suits float labels: files of 0..1, scored by their mean error.

    Args:
        name: The task's name in `MTL.TASKS`.
        **options: The values of `options`, which become attributes in lower case.
    """

    kind: ClassVar[str]  # `register` sets it
    role = KIND
    options: ClassVar[tuple[Option, ...]] = ()
    n_outputs: int
    void: Any = -1.0  # the label of an unlabelled pixel: a number, or one for each channel
    default_loss_factor: ClassVar[float] = 1.0
    fills_gaps: ClassVar[bool] = False  # whether unlabelled pixels learn from the labels near them
    # If false, `predict`, `errors` and `metric_state` may get a few of an image's rows at a time.
    needs_whole_image: ClassVar[bool] = False

    metric_names: tuple[str, ...] = ()  # if empty, KIND_error. A task puts its `prefix` first
    larger_is_better: tuple[str, ...] = ()  # the metrics for which a larger value is better
    headline: str = ""  # the metric that `overall` and Δm compare. If empty, the first
    baseline: float = 1.0  # what `overall` sets the headline against, unless a setting gives one
    also_shown: tuple[str, ...] = ()  # the metrics beside the headline, where there is room for few
    table_columns: ClassVar[Mapping[str, str]] = {}  # a study's headings, by metric. If empty, all
    units: ClassVar[Mapping[str, str]] = {}  # by metric, in words
    error_scale: ClassVar[tuple[float, str]] = (1.0, "")  # an error map's top, and its unit

    suffix: ClassVar[str] = ".npy"  # of a prediction's file
    zoom_power: ClassVar[float] = 0  # an image scaled by s has outputs divided by s to this power
    mirror_signs: Sequence[float] = (1.0,)  # what mirroring does to each output channel
    disagreement_unit: ClassVar[str] = "% off"

    # If true, and the model has the task `seg`, the constructor gets that as `segmentation`.
    takes_classes: ClassVar[bool] = False
    classes_from = ""  # the name of that task, if the constructor got it
    run_settings: ClassVar[tuple[str, ...]] = ()  # settings that the constructor gets as well
    class_names: Sequence[str] = ()
    measured_classes: Sequence[str] = ()  # those whose `amounts` validation compares
    unscored: Sequence[int] = ()  # classes that have no IoU, since their labels were made void
    loss: Loss | None = None  # for training, in place of `pixel_losses`

    def __init__(self, name: str, **options: Any) -> None:
        vars(self).update(options)
        self.name = name
        self.reads = name  # the task whose label files this one reads
        self.label_kind: LabelKind = _FloatLabels(self.read_label, np.array(self.void, np.float32))
        self.protocol: dict[str, Any] = {}  # scores compare only where these settings agree
        self.prefix = "" if name == self.kind else f"{name}_"
        self.metric_names = self.metric_names or (f"{self.kind}_error",)
        self.headline = self.prefix + (self.headline or self.metric_names[0])
        self.larger_is_better = tuple(self.prefix + metric for metric in self.larger_is_better)
        self.summary = (self.headline, *(self.prefix + metric for metric in self.also_shown))
        self.reported = tuple(self.prefix + metric for metric in self.metric_names)

    @abstractmethod
    def pixel_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the B×H×W losses. Those of unlabelled pixels are ignored, but must be finite."""

    @abstractmethod
    def predict(self, output: Tensor) -> Tensor:
        """Turn the network's output into a prediction, which has the form of the labels."""

    def kept_of(self, output: Tensor) -> Tensor:
        """With `needs_whole_image`, return what is kept of some rows' output until all are done."""
        return output

    def predict_from_kept(self, kept: Tensor, stride: int) -> dict[str, Tensor]:
        """Return whole images' prediction under this task's name, and whatever comes with it.

        `stride` is about the number of the images' pixels to one of the network's.
        """
        return {self.name: self.predict(kept)}

    # Labels

    def read_label(self, path: Path) -> np.ndarray:
        """Read one label file as H×W or H×W×C values, with `void` where it has no label.

        By default an array or a float TIFF is taken as it is, and any other picture as 0..1.
        """
        if isinstance(picture := source_at(path).stored(), np.ndarray) or picture.mode == "F":
            return np.asarray(picture)
        if picture.mode.startswith("I"):
            return np.asarray(picture) / 65535
        return np.asarray(picture.convert("RGB" if np.ndim(self.void) else "L")) / 255

    def valid(self, label: Tensor) -> Tensor:
        """Return B×H×W booleans that say which pixels have a label."""
        differs = label != label.new_tensor(self.void)[..., None, None]
        return differs.any(1) if label.ndim == 4 else differs

    # Training

    def training_target(self, label: Tensor) -> Tensor:
        """Derive the B×H×W or B×C×H×W targets from whole labels, after their augmentation."""
        return label

    def crop_odds(self, target: Tensor) -> Tensor | None:
        """Return B×H×W odds of a head's crop lying around each pixel, or None for even ones."""
        return None

    def training_losses(self, output: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """Return the B×H×W losses that training minimises, with zero where not `valid`."""
        if self.loss is None:
            return masked(self.pixel_losses(output, target), valid, f"{self.kind}'s pixel_losses")
        return self.loss.of_valid_pixels(output, target, valid)

    def batch_loss(
        self, output: Tensor, target: Tensor, valid: Tensor, weights: Tensor | None, slots: int
    ) -> Tensor:
        """Return the loss of all slots' batches together. `weights` are those of point labels."""
        return pixel_mean(self.training_losses(output, target, valid), valid, weights, slots)

    def starting_output(self, labels: Iterable[Tensor]) -> float | None:
        """Return the value that a new head should give everywhere, from a few training labels."""
        return None

    # Scoring

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        """Return each pixel's error, B×H×W, in the unit of `error_scale`."""
        errors = (prediction - label).abs()
        return errors.mean(1) if errors.ndim == 4 else errors

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        """Return the counts and sums of one batch, from whose totals `metrics` follow."""
        valid = self.valid(label)
        total = self.errors(prediction, label).where(valid, 0).sum(dtype=torch.float64)
        return {"error_sum": total, "error_count": valid.sum()}

    def joint_metric_state(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor]
    ) -> MetricState:
        """Return `metric_state`, for a task that needs more than its own prediction and label.

        The mappings also hold the task `classes_from`. Unless they were read from files, the
        predictions hold all that `predict_from_kept` gave.
        """
        return self.metric_state(predictions[self.name], labels[self.name])

    def error_sums(self, prediction: Tensor, label: Tensor) -> Tensor:
        """Return 2×B sums, whose ratio ranks the images: of the errors, and of the valid pixels."""
        valid = self.valid(label)
        errors = self.errors(prediction, label).where(valid, 0)
        return torch.stack([errors.sum(2).sum(1, dtype=torch.float64), valid.sum((1, 2))])

    def amounts(
        self,
        predicted: Mapping[str, np.ndarray],
        true: Mapping[str, np.ndarray],
        is_labelled: np.ndarray,
    ) -> np.ndarray | None:
        """Measure one image, or return None if its labels do not allow that.

        Each of `measured_classes` gets a row of four integers: its true and its predicted pixels,
        and then its true and its predicted count. The mappings also hold the task `classes_from`.
        """
        return None

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        """Return the values of `metric_names`, which are NaN if no pixel had a label."""
        return {self.metric_names[0]: float(state["error_sum"] / state["error_count"])}

    def unit_of(self, metric: str) -> str:
        """Return in words the unit of one of the `reported` metrics."""
        return self.units.get(metric.removeprefix(self.prefix), self.error_scale[1].strip())

    def details(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the results that are not single numbers, as plain Python values."""
        return {}

    # Exporting

    def postprocess(self, output: Tensor) -> Tensor:
        """Turn the network's output into an exported model's, of the same shape."""
        return output

    def undo_postprocess(self, exported: Tensor) -> Tensor:
        """Return an output that `postprocess` turns into `exported`."""
        return exported

    def predict_from_postprocessed(self, exported: Tensor) -> Tensor:
        """Turn an exported model's output into a prediction."""
        return self.predict(exported)

    def describe(self) -> dict[str, Any]:
        """Describe this task's output, for an exported file's metadata."""
        return {}

    def disagreement(self, prediction: Tensor, reference: Tensor) -> Tensor:
        """Return the mean difference of two predictions, in `disagreement_unit`."""
        return self.errors(prediction, reference).mean()

    # Pictures and files

    def picture(self, values: Tensor) -> np.ndarray:
        """Draw one image's label or prediction as H×W×3 bytes, black where there is no label."""
        planes = values if values.ndim == 3 else values[None]
        planes = planes[:3] if len(planes) >= 3 else planes[:1]
        levels = (255 * planes.float().clamp(0, 1)).round().byte()
        return levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy()

    def legend(self, values: Tensor) -> dict[str, Colour]:
        """Return the colours of `picture(values)` that have names."""
        return {}

    @property
    def no_data(self) -> np.ndarray:
        """Return a pixel's prediction where the image has no data. By default, it is void."""
        return self.label_kind.invalid

    def as_array(self, prediction: Tensor) -> np.ndarray:
        """Return one image's prediction as an H×W or H×W×C array."""
        values = prediction.movedim(0, -1) if prediction.ndim == 3 else prediction
        return np.ascontiguousarray(values.cpu().numpy())

    def cloud_columns(
        self, prediction: Tensor, rays: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the H×W properties that this task adds to a point cloud's points, by name."""
        return {}

    def write(self, prediction: Tensor, path: Path) -> None:
        """Save one image's prediction."""
        np.save(path, self.as_array(prediction))

    def write_png(self, prediction: Tensor, path: Path) -> None:
        """Save one image's prediction as a PNG, which may be coarser than `write`'s file."""
        if self.suffix == ".png":
            return self.write(prediction, path)
        Image.fromarray(self.picture(prediction)).save(path)

    def read(self, path: Path) -> Tensor:
        """Read a prediction that `write` has saved."""
        values = torch.from_numpy(self.label_kind.read(source_at(path)))
        return values.movedim(-1, 0) if values.ndim == 3 else values


@dataclass(frozen=True)
class _FloatLabels(LabelKind):
    """Hands `Task.read_label` to the data pipeline, and checks what it returns."""

    read_label: Callable[[Path], np.ndarray]
    invalid: np.ndarray

    def read(self, source: FileSource) -> np.ndarray:
        values = np.array(self.read_label(Path(source.name)), np.float32)
        if values.ndim < 2 or values.shape[2:] != self.invalid.shape:
            expected = "×".join(["H", "W", *map(str, self.invalid.shape)])
            raise UserError(
                f"{source} has the shape {values.shape}. Save it as {expected}, or give its kind "
                "of task a `void` with one entry for each channel."
            )
        known: Any = np.isfinite(values)
        values = self.masked(values, known.all(2) if values.ndim == 3 else known)
        return without_no_data(self, values, source)
