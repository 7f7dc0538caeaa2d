"""Where a trial's weights and optimiser start from."""

from collections.abc import Callable
from typing import Any

from determined.pytorch import PyTorchCallback, PyTorchTrialContext

from utils.optimiser import fit_state


class Start(PyTorchCallback):
    """Loads the starting weights only when training begins without a checkpoint.

    Determined also builds the trial to open a checkpoint, and that must need no file or network.
    """

    def __init__(
        self, context: PyTorchTrialContext, load_starting_weights: Callable[[], None]
    ) -> None:
        self._context, self._load_starting_weights = context, load_starting_weights
        self._resuming = False

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        self._resuming = first_batch_idx > 0
        if checkpoint_uuid is None:
            self._load_starting_weights()

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        if self._resuming:
            fit_state(checkpoint["optimizers_state_dict"][0], self._context.optimizers[0])
        else:
            # From another trial, Determined would restore the schedule but not the step.
            checkpoint["optimizers_state_dict"] = [o.state_dict() for o in self._context.optimizers]
            checkpoint["lr_schedulers_state_dict"] = [
                schedule.state_dict() for schedule in self._context.lr_schedulers
            ]
            checkpoint["callbacks"] = {name: {} for name in checkpoint["callbacks"]}
