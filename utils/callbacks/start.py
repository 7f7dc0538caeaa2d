"""Where a trial's weights and optimiser start from."""

from collections.abc import Callable
from typing import Any

from determined.pytorch import PyTorchCallback, PyTorchTrialContext

from utils.optimiser import fit_state
from utils.schedules import move_to


class Start(PyTorchCallback):
    """Loads the starting weights only when training begins without a checkpoint.

    Determined also builds the trial to open a checkpoint, and that must need no file or network.
    """

    def __init__(
        self,
        context: PyTorchTrialContext,
        load_starting_weights: Callable[[], None],
        schedule: Callable[[], Any],
    ) -> None:
        self._context, self._load_starting_weights = context, load_starting_weights
        self._schedule, self._resuming = schedule, False

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        self._resuming = first_batch_idx > 0
        if checkpoint_uuid is None:
            self._load_starting_weights()

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """The schedule is always this trial's own, since the length may have changed."""
        (optimiser,), (schedule,) = self._context.optimizers, self._context.lr_schedulers
        if self._resuming:
            move_to(self._schedule(), checkpoint["lr_schedulers_state_dict"][0]["last_epoch"])
            fit_state(checkpoint["optimizers_state_dict"][0], optimiser)
        else:  # the checkpoint is another trial's, and gives only its weights
            checkpoint["optimizers_state_dict"] = [optimiser.state_dict()]
            checkpoint["callbacks"] = {name: {} for name in checkpoint["callbacks"]}
        checkpoint["lr_schedulers_state_dict"] = [schedule.state_dict()]
