"""A picture of a few validation images' labels and predictions, after every validation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from determined.pytorch import PyTorchCallback, PyTorchTrialContext
from PIL import Image

from data.frames import spread
from data.samples import Samples
from modules import Predictor
from utils.predicting import predict_image
from utils.sheet import draw_sheet
from utils.tasks import Task

_N_IMAGES = 4


class Previews(PyTorchCallback):
    def __init__(
        self,
        context: PyTorchTrialContext,
        predictor: Predictor,
        tasks: Mapping[str, Task],
        step: Callable[[], int],
    ) -> None:
        self._context, self._predictor, self._tasks, self._step = context, predictor, tasks, step
        self.samples: Samples | None = None
        self.latest: Image.Image | None = None

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        if self._context.distributed.rank != 0 or self.samples is None:
            return
        labels = [self.samples.load(i) for i in spread(self.samples.frames, _N_IMAGES)]
        images = [sample["image"] for sample in labels]
        device = self._context.device
        predictions = [
            predict_image(self._predictor, self._tasks, image, device) for image in images
        ]
        self.latest = draw_sheet(self._tasks, images, predictions, labels)
        if self._context.get_enable_tensorboard_logging():
            writer = self._context.get_tensorboard_writer()
            writer.add_image("samples", np.array(self.latest), self._step(), dataformats="HWC")
