"""Before a validation, bring the batch norms' statistics up to date, and alike on all slots."""

import torch
import torch.distributed as dist
from determined.pytorch import PyTorchCallback
from torch import nn

from unite.data.sampling.samples import collate
from unite.data.sources.bands import network_input
from unite.modules import UNITENet
from unite.training.head_crops import FrozenSource, cropped_batch
from unite.training.state import TrialState

LAGGING_STEPS = 200  # after which a running mean has forgotten its start
N_BATCHES = 8


class PreciseBN(PyTorchCallback):
    """This recomputes batch-norm statistics with the present weights, on the last batches.

    Training never reads these statistics.
    """

    def __init__(self, state: TrialState, net: UNITENet, features: FrozenSource) -> None:
        self._state, self._net, self._features = state, net, features

    def on_validation_start(self) -> None:
        if self._state.cfg.TRAIN.REFRESH_BN and 0 < self._state.step <= LAGGING_STEPS:
            self._recompute()
        # Every slot takes the chief's statistics, which are the ones that get saved. The wrapped
        # model would see to that in its first pass, but a slot with no image makes no pass.
        if self._state.slots > 1:
            for buffer in self._net.buffers():
                dist.broadcast(buffer, src=0)

    @torch.no_grad()
    def _recompute(self) -> None:
        state, net = self._state, self._net
        kinds = (nn.BatchNorm2d, nn.SyncBatchNorm)
        # Frozen norms stay in eval mode after train(), so this finds those that learn.
        norms = {
            m: m.momentum for m in net.train().modules() if isinstance(m, kinds) and m.training
        }
        net.eval()
        recent = state.recent_batches()[-N_BATCHES:] if norms else []
        for count, keys in enumerate(recent, start=1):
            batch = collate([state.training[key] for key in keys])
            torch.manual_seed(state.step + count)  # for the crops. Each training step seeds anew
            stack, frozen = cropped_batch(
                net, batch, state.device, state.cfg.TRAIN.HEAD_CROP, self._features
            )
            for norm in norms:
                norm.training, norm.momentum = True, 1 / count
            net.head_outputs(network_input(stack), frozen)
        for norm, momentum in norms.items():
            norm.training, norm.momentum = False, momentum
            if norm.num_batches_tracked is not None:  # it should count training batches only
                norm.num_batches_tracked -= len(recent)
