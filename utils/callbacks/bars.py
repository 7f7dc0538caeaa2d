"""The progress of training and of each validation."""

from typing import Any

from determined.pytorch import PyTorchCallback

from utils.progress import Progress


class Bars(PyTorchCallback):
    def __init__(self, show: bool) -> None:
        self._show = show
        self._done = self.total_steps = self.validation_images = 0
        self.training = self.validation = Progress("", 0, "", show=False)

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        self._done = first_batch_idx

    def on_training_start(self) -> None:
        self.training = Progress("training", self.total_steps, "step", self._done, self._show)

    def on_validation_start(self) -> None:
        self.validation = Progress("validating", self.validation_images, "image", show=self._show)

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        self.validation.close()

    def on_trial_shutdown(self) -> None:
        self.validation.close()
        self.training.close()
