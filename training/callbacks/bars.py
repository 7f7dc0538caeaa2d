"""Show progress bars for training and for each validation."""

from typing import Any

from determined.pytorch import PyTorchCallback

from unite.training.state import TrialState
from unite.utils.progress import OneOff, Progress


class Bars(PyTorchCallback):
    def __init__(self, state: TrialState, filling: OneOff) -> None:
        self._state, self._show, self._filling = state, state.rank == 0, filling
        self.training = self.validation = Progress("", 0, "", show=False)

    def on_training_start(self) -> None:
        self.training = Progress(
            "training", self._state.steps, "step", self._state.step, self._show, self._filling
        )

    def on_validation_start(self) -> None:
        n_images = sum(map(len, self._state.validation_batches[:: self._state.slots]))
        self.validation = Progress("validating", n_images, "image", show=self._show)

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        self.validation.close()

    def on_trial_shutdown(self) -> None:
        self.validation.close()
        self.training.close()
