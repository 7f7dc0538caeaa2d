"""Make each class's predicted area equal its labelled one, in every validation and checkpoint."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from determined.pytorch import PyTorchCallback
from torch import Tensor

from unite.data.sampling.samples import Sample, collate, unpack, weight_key
from unite.data.sources.bands import network_input
from unite.modules import UNITENet
from unite.modules.unite_net import resize
from unite.tasks.seg import Seg
from unite.training.head_crops import FrozenSource
from unite.training.state import TrialState

N_AREA_VIEWS = 64
_UNSHIFTED_KEY = "biases_before_matching_areas"
_MOST_LOGITS = 2**23  # that are kept of all views together, for each task
_N_ROUNDS = 30
_MOST_SHIFT = 2.0
_TOLERANCE = 0.02  # of an area. A closer match costs IoU on new images
_LEAST_PIXELS = 100  # of a class, below which its area is too unsure to match


class MatchAreas(PyTorchCallback):
    """Shifts the bias of each class's logit, so that its area in recent training views is right.

    A Dice term or a class balance makes a network claim doubtful pixels for the rarer class. That
    gains little IoU, and makes every width and coverage that is measured in a mask too large.

    Every validation and checkpoint has the shifted biases. Training goes on from the unshifted
    ones, which a checkpoint holds too, so it does not depend on how often it is validated or saved.
    """

    def __init__(
        self,
        state: TrialState,
        net: UNITENet,
        features: FrozenSource,
        allgather: Callable[[Any], list[Any]],
    ) -> None:
        self._state, self._net, self._features, self._allgather = state, net, features, allgather
        self._unshifted: dict[str, Tensor] = {}  # by task, while the network's biases are shifted

    def on_validation_start(self) -> None:
        self.undo()  # a checkpoint may have shifted the biases on one slot alone
        self._shift(self._state.slots, self._allgather)

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Shift the biases, which `checkpoint` shares with the network. Only one slot gets here."""
        if not self._unshifted:
            self._shift(1, lambda pixels: [pixels])
        checkpoint[_UNSHIFTED_KEY] = self._unshifted

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        self._unshifted = checkpoint.get(_UNSHIFTED_KEY, {})

    @torch.no_grad()
    def undo(self) -> None:
        """Put back the biases that training left. Call this before each step."""
        for name, bias in self._unshifted.items():
            self._biases()[name].copy_(bias)
        self._unshifted = {}

    @torch.no_grad()
    def _shift(self, slots: int, allgather: Callable[[Any], list[Any]]) -> None:
        if not (self._state.cfg.TRAIN.MATCH_AREAS and self._state.step):
            return
        biases, was_training = self._biases(), self._net.training
        self._net.eval()
        pixels = self._sampled_pixels(list(biases), max(N_AREA_VIEWS // slots, 1))
        self._net.train(was_training)
        for name, bias in biases.items():
            self._unshifted[name] = bias.clone()
            if of_all_slots := [pair for pairs in allgather(pixels[name]) for pair in pairs]:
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

    def _sampled_pixels(
        self, names: list[str], n_views: int
    ) -> dict[str, list[tuple[Tensor, Tensor]]]:
        """Return by task the N×C logits and the N labels of some pixels of each recent view."""
        pixels: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in names}
        for view in self._recent_views(n_views):
            with_areas = [name for name in names if not _holds_only_points(view, name)]
            if not with_areas:
                continue
            outputs = self._net.head_outputs(network_input(view), self._features(view["image"]))
            for name in with_areas:
                label = view[name].flatten()
                logits = resize(outputs[name], view[name].shape[-2:])[0].flatten(1)
                places = self._state.tasks[name].valid(label).nonzero()[:, 0]
                step = label.numel() * len(logits) * N_AREA_VIEWS // _MOST_LOGITS + 1
                generator = torch.Generator().manual_seed(len(pixels[name]))
                chosen = torch.randperm(len(places), generator=generator)[::step]
                places = places[chosen.to(places.device)]
                pixels[name].append((logits[:, places].T.cpu(), label[places].long().cpu()))
        return pixels

    def _recent_views(self, count: int) -> Iterator[Sample]:
        """Yield this slot's latest views one by one. Their features are in the cache already."""
        state = self._state
        keys = [key for batch in state.recent_batches() for key in batch]
        for key in keys[-count:]:
            yield from unpack(collate([state.training[key]]), state.device)


def _holds_only_points(view: Sample, task: str) -> bool:
    """Return whether a view's label is of single points, whose pixels have weights and no area."""
    return weight_key(task) in view and bool((view[weight_key(task)] > 1).any())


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
