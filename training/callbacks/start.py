"""Set the weights and the optimiser state that a trial starts from."""

from itertools import islice
from typing import Any

import numpy as np
from determined.pytorch import PyTorchCallback

from unite.modules import UNITENet
from unite.training.earlier_run import start_from
from unite.training.optimiser import fit_state, move_to
from unite.training.rehearsal import rehearse
from unite.training.starting_weights import StartingWeights
from unite.training.state import TrialState
from unite.utils.errors import UserError

_N_LABELS = 8


class Start(PyTorchCallback):
    """This loads the starting weights, but only when training begins without a checkpoint.

    Determined also builds the trial to open a checkpoint, and that must need no file or network.
    """

    def __init__(self, state: TrialState, net: UNITENet) -> None:
        self._state, self._net = state, net

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        if checkpoint_uuid is None:
            self._refuse_an_untrained_trunk()
            self._start_at_the_labels_scale()  # first, since a run's weights bring their own heads
            if (cfg := self._state.cfg).TRAIN.START_FROM:
                start_from(cfg, self._net)
            else:
                StartingWeights.of(cfg).load_into(self._net)
            rehearse(self._state, self._net)

    def _refuse_an_untrained_trunk(self) -> None:
        """Refuse low-rank updates that found no linear layer, and so have only frozen the trunk."""
        cfg, trunk = self._state.cfg, self._net.first_trunk()
        stages = trunk.stages[self._net.frozen_stages :]
        is_trained = any(parameter.requires_grad for parameter in stages.parameters())
        if cfg.MODEL.LORA_RANK and trunk.is_transformer and len(stages) and not is_trained:
            raise UserError(
                f"MODEL.LORA_RANK: the unfrozen stages of {cfg.MTL.BACKBONE_TYPE} have no linear "
                "layer to update. Set it to 0, to train their weights."
            )

    def _start_at_the_labels_scale(self) -> None:
        """Start each head at the output that its task suggests from a few training labels."""
        samples = self._state.training
        order = np.random.default_rng(0).permutation(len(samples)).tolist()
        for name, task in self._state.tasks.items():
            indices = (i for i in order if name in samples.frames.labelled(i))
            labels = (samples.load(i)[name] for i in islice(indices, _N_LABELS))
            if (value := task.starting_output(labels)) is not None:
                self._net.branch(name).head.start_at(value)

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """Fit the checkpoint to this trial. Keep this trial's schedule, as lengths may differ."""
        optimiser, schedule = self._state.optimiser, self._state.schedule
        if self._state.step > 0:
            move_to(schedule, checkpoint["lr_schedulers_state_dict"][0]["last_epoch"])
            fit_state(checkpoint["optimizers_state_dict"][0], optimiser)
        else:  # the checkpoint is another trial's, and gives only its weights
            checkpoint["optimizers_state_dict"] = [optimiser.state_dict()]
            checkpoint["callbacks"] = {name: {} for name in checkpoint["callbacks"]}
        checkpoint["lr_schedulers_state_dict"] = [schedule.state_dict()]
