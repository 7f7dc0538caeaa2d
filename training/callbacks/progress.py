"""Show the progress of training and of each validation, and count the skipped frames."""

from collections.abc import Callable
from typing import Any

from determined.pytorch import PyTorchCallback

from unite.data.sampling.samples import Batch, Skipped, count_images
from unite.training.state import TrialState
from unite.utils.progress import OneOff, Progress


class ShowProgress(PyTorchCallback):
    def __init__(
        self, state: TrialState, filling: OneOff, allgather: Callable[[Any], list[Any]]
    ) -> None:
        self._state, self._filling, self._allgather = state, filling, allgather
        self._show = state.rank == 0
        self._training = self._validation = Progress("", 0, "", show=False)
        self._skipped = {split: Skipped(split) for split in ("training", "validation")}

    def trained(self, batch: Batch) -> None:
        self._skipped["training"].note(batch)
        self._training.advance()

    def validated(self, batch: Batch) -> None:
        self._skipped["validation"].note(batch)
        self._validation.advance(count_images(batch))

    def on_training_start(self) -> None:
        self._training = Progress(
            "training", self._state.steps, "step", self._state.step, self._show, self._filling
        )

    def on_training_workload_end(self, avg_metrics: Any, batch_metrics: Any) -> None:
        self._skipped["training"].log(self._state.training.frames, self._allgather)

    def on_validation_start(self) -> None:
        n_images = sum(map(len, self._state.validation_batches[:: self._state.slots]))
        self._validation = Progress("validating", n_images, "image", show=self._show)

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        self._skipped["validation"].log(self._state.validation.frames, self._allgather)
        self._validation.close()

    def on_trial_shutdown(self) -> None:
        self._validation.close()
        self._training.close()
