"""Pass a trial's progress on to the callbacks of plug-ins."""

from typing import Any

from determined.pytorch import PyTorchCallback

from unite.building.parts import options_of
from unite.settings.layers import flatten
from unite.training.callbacks.base import Callback
from unite.training.state import TrialState
from unite.utils.parts import CALLBACK, PARTS


class PluggedIn(PyTorchCallback):
    """This makes plug-in callbacks when training starts, not when a checkpoint is merely opened."""

    def __init__(self, state: TrialState) -> None:
        self._state, self._callbacks = state, list[Callback]()

    def on_training_start(self) -> None:
        for name, callback in PARTS[CALLBACK].items():
            if self._state.rank == 0:
                settings = flatten(self._state.cfg)
                self._callbacks.append(callback(**options_of(settings, name)))
                self._callbacks[-1].on_start(self._state.step, settings)

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        metrics = {k: float(v) for k, v in avg_metrics.items() if k not in ("batches", "epochs")}
        for callback in self._callbacks:
            callback.on_report(self._state.step, dict(metrics))

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_validation(self._state.step, {k: float(v) for k, v in metrics.items()})

    def on_trial_shutdown(self) -> None:
        for callback in self._callbacks:
            callback.on_end()
