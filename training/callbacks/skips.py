"""Log how many frames were skipped as bad."""

from collections.abc import Callable
from typing import Any

from determined.pytorch import PyTorchCallback

from unite.data.sampling.samples import Skipped
from unite.training.state import TrialState


class Skips(PyTorchCallback):
    def __init__(self, state: TrialState, allgather: Callable[[Any], list[Any]]) -> None:
        self._state, self._allgather = state, allgather
        self.training, self.validation = Skipped("training"), Skipped("validation")

    def on_training_workload_end(self, avg_metrics: Any, batch_metrics: Any) -> None:
        self.training.log(self._state.training.frames, self._allgather)

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        self.validation.log(self._state.validation.frames, self._allgather)
