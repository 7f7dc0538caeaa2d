"""Draw a few validation images with their labels and predictions, after every validation."""

from typing import Any

import numpy as np
from determined.pytorch import PyTorchCallback, PyTorchTrialContext

from unite.data.frames import spread
from unite.data.sources.bands import network_input
from unite.inference.predict.images import predict_image
from unite.modules import Predictor
from unite.tasks.sheet import draw_sheet
from unite.training.state import TrialState

N_PREVIEWS = 4


class Previews(PyTorchCallback):
    def __init__(
        self, state: TrialState, predictor: Predictor, context: PyTorchTrialContext
    ) -> None:
        self._state, self._predictor, self._context = state, predictor, context

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        if (state := self._state).rank != 0:
            return
        labels = [state.validation.load(i) for i in spread(state.validation.frames, N_PREVIEWS)]
        images, tasks = [sample["image"] for sample in labels], state.tasks
        predictions = [
            predict_image(self._predictor, tasks, network_input(sample), state.device)
            for sample in labels
        ]
        state.preview = draw_sheet(tasks, images, predictions, labels)
        if self._context.get_enable_tensorboard_logging():
            writer = self._context.get_tensorboard_writer()
            writer.add_image("samples", np.array(state.preview), state.step, dataformats="HWC")
