"""What the trainer needs to know about a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from data.labels import VOID, LabelKind

Tally = dict[str, Tensor]  # counts and sums of a fixed size, which add up over batches and slots
Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Conventions:
    """What a run's labels mean, how its files hold them, and how it learns from them."""

    class_names: tuple[str, ...]
    ignore_label: int = VOID
    normal_protocol: str = "geometric"
    offset: int = 0
    value_map: tuple[tuple[int, int], ...] = ()
    colours: tuple[tuple[int, ...], ...] = ()
    depth_unit: float = 0.0
    normal_x_channel: int = 0
    class_balance: float = 0.0
    normal_loss: str = "cosine"


class Task(ABC):
    """An *output* is the network's, B×n_outputs×H×W. A *prediction* has the form of a label."""

    default_loss_factor: ClassVar[float]
    metric_names: ClassVar[tuple[str, ...]]
    larger_is_better: ClassVar[tuple[str, ...]]  # which of those
    suffix: ClassVar[str]  # of a prediction's file
    has_classes: ClassVar[bool] = False
    headline: ClassVar[str]  # the metric that Δm compares
    error_scale: ClassVar[tuple[float, str]]  # the top of an error map's colours, and its unit
    protocol_settings: ClassVar[tuple[str, ...]] = ()  # scores compare only where these agree
    zoom_power: ClassVar[float] = 0  # an image scaled by s has outputs divided by s to this power
    mirror_signs: Sequence[float] = (1.0,)  # what mirroring does to each output channel
    n_outputs: int
    label_kind: LabelKind

    def __init__(self, conventions: Conventions) -> None:
        self.conventions = conventions

    @abstractmethod
    def valid(self, label: Tensor) -> Tensor:
        """B×H×W: which pixels have a label."""

    @abstractmethod
    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        """B×H×W, and zero where the label is invalid."""

    def training_losses(self, output: Tensor, label: Tensor) -> Tensor:
        """Likewise, for what is minimised. Validation keeps to `pixel_losses`, so runs compare."""
        return self.pixel_losses(output, label)

    @abstractmethod
    def predict(self, output: Tensor) -> Tensor: ...

    def finish(self, output: Tensor) -> Tensor:
        """What an exported model gives, in the output's shape."""
        return output

    @abstractmethod
    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        """B×H×W, in the unit of `error_scale`. Only the valid pixels' mean anything."""

    @abstractmethod
    def tally(self, prediction: Tensor, label: Tensor) -> Tally: ...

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

    @abstractmethod
    def write(self, prediction: Tensor, path: Path) -> None:
        """Save one image's prediction."""

    @abstractmethod
    def read(self, path: Path) -> Tensor:
        """The inverse of `write`."""
