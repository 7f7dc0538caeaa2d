"""Make each class's predicted area equal its labelled one, at the end of training."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from determined.pytorch import PyTorchCallback
from torch import Tensor

from unite.data.bands import network_input
from unite.data.samples import Sample, collate, unpack
from unite.modules import UNITENet
from unite.modules.unite_net import resize
from unite.tasks.seg import Seg
from unite.training.head_crops import FrozenSource
from unite.training.state import TrialState

N_AREA_VIEWS = 64
_MOST_LOGITS = 2**23  # that are kept of all views together, for each task
_N_ROUNDS = 30
_MOST_SHIFT = 2.0
_TOLERANCE = 0.02  # of an area. A closer match costs IoU on new images
_LEAST_PIXELS = 100  # of a class, below which its area is too unsure to match


class MatchAreas(PyTorchCallback):
    """Shifts the bias of each class's logit, so that its area in recent training views is right.

    A Dice term or a class balance makes a network claim doubtful pixels for the rarer class. That
    gains little IoU, and makes every width and coverage that is measured in a mask too large.
    """

    def __init__(
        self,
        state: TrialState,
        net: UNITENet,
        features: FrozenSource,
        allgather: Callable[[Any], list[Any]],
    ) -> None:
        self._state, self._net, self._features, self._allgather = state, net, features, allgather

    @torch.no_grad()
    def on_validation_start(self) -> None:
        state = self._state
        if not state.cfg.TRAIN.MATCH_AREAS or state.step < state.steps:
            return
        biases = self._biases()
        if not biases or state.training.frames.may_hold_points:  # which have no areas
            return
        pixels: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in biases}
        for view in self._recent_views():
            outputs = self._net.eval().head_outputs(
                network_input(view), self._features(view["image"])
            )
            for name, kept in pixels.items():
                label = view[name].flatten()
                logits = resize(outputs[name], view[name].shape[-2:])[0].flatten(1)
                places = state.tasks[name].valid(label).nonzero()[:, 0]
                step = label.numel() * len(logits) * N_AREA_VIEWS // _MOST_LOGITS + 1
                generator = torch.Generator().manual_seed(len(kept))
                chosen = torch.randperm(len(places), generator=generator)[::step]
                places = places[chosen.to(places.device)]
                kept.append((logits[:, places].T.cpu(), label[places].long().cpu()))
        for name, bias in biases.items():
            of_all_slots = [pair for pairs in self._allgather(pixels[name]) for pair in pairs]
            logits, labels = map(torch.cat, zip(*of_all_slots, strict=True))
            bias += area_shifts(logits, labels).to(bias)

    def _biases(self) -> dict[str, Tensor]:
        """Return the output bias of each segmentation whose head has one."""
        biases: dict[str, Tensor] = {}
        for name, task in self._state.tasks.items():
            bias = self._net.branch(name).head.output_bias()
            if isinstance(task, Seg) and bias is not None:
                biases[name] = bias
        return biases

    def _recent_views(self) -> Iterator[Sample]:
        """Yield this slot's latest views one by one. Their features are in the cache already."""
        state = self._state
        keys = [key for batch in state.recent_batches() for key in batch]
        for key in keys[-max(N_AREA_VIEWS // state.slots, 1) :]:
            yield from unpack(collate([state.training[key]]), state.device)


def area_shifts(logits: Tensor, labels: Tensor) -> Tensor:
    """Return what to add to N×C `logits`, so that each class wins as often as it is the label."""
    n_classes = logits.shape[1]
    wanted = torch.bincount(labels, minlength=n_classes)
    shifts, steps, last = (
        torch.zeros(n_classes),
        torch.full((n_classes,), 0.2),
        torch.zeros(n_classes),
    )
    for _ in range(_N_ROUNDS):
        won = torch.bincount((logits + shifts).max(1).indices, minlength=n_classes)
        # How fast an area follows its shift differs widely, so each step adapts as in Rprop.
        is_off = ((wanted - won).abs() > _TOLERANCE * wanted) & (wanted >= _LEAST_PIXELS)
        direction = (wanted - won).sign() * is_off
        steps *= torch.where(direction * last < 0, 0.5, 1.0)
        shifts, last = (shifts + steps * direction).clamp(-_MOST_SHIFT, _MOST_SHIFT), direction
    return shifts
