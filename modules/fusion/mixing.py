"""The base class of fusion layers, and the two layers that have no attention."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from unite.modules.blocks import Mix
from unite.utils.errors import unknown
from unite.utils.parts import FUSION, Option

INIT_METHODS = ("constant", "xavier", "kaiming")
T = TypeVar("T")
State = Mapping[str, Tensor]


class FusionLayer(nn.Module):
    """Mixes the tasks' feature maps after one stage of their trunks.

    A subclass's constructor takes `channels`, `n_tasks` and its options. Its `forward(maps)` gets
    a list with one B×C×H×W tensor for each task, and returns such a list with the same shapes. The
    methods below are optional.
    """

    role = FUSION
    options: ClassVar[tuple[Option, ...]] = ()

    def mixing_weights(self) -> Tensor | None:
        """Return, for a report, T×T weights: how much each task (row) takes from each task."""
        return None

    def attended(self, maps: Sequence[Tensor]) -> dict[tuple[int, int], Tensor]:
        """Return, for a report, each pixel's B×H×W attention in task i's context from task j.

        The keys are (i, j). Uniform attention has the value 1.
        """
        return {}

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        """Convert the `state` of such a layer with another list of tasks into this layer's.

        `places` has each task's position in that list, or None for a new task. An old task takes
        nothing from a new one at first, so that its map stays as it was.
        """
        return {}


class NDDRLayer(FusionLayer):
    """Mixes all tasks' maps by one 1×1 conv per task, as NDDR-CNN does (Gao et al., CVPR 2019).

    Args:
        channels: The number of channels of each task's map.
        n_tasks: The number of tasks.
        norm_first: Whether the norm comes before the ReLU. `residual` always puts it last.
        residual: Whether the mix is added to the input. The layer then starts as the identity.
        init_method: "constant", "xavier" or "kaiming".
        init_weights: The starting weights for "constant": one for the task itself and one that the
            other tasks divide, or, with more than two tasks, one for each task.

    Raises:
        ValueError: If `n_tasks` is below 2, or `init_method` or `init_weights` is invalid.
    """

    def __init__(
        self,
        channels: int,
        n_tasks: int,
        *,
        norm_first: bool = False,
        residual: bool = False,
        init_method: str = "constant",
        init_weights: Sequence[float] = (0.9, 0.1),
    ) -> None:
        super().__init__()
        _check(n_tasks, init_method)
        self._residual = residual
        mixes = [
            Mix(n_tasks * channels, channels, norm_first and not residual) for _ in range(n_tasks)
        ]
        for task, mix in enumerate(mixes):
            if init_method == "constant":
                gains = _own_first(_gains(n_tasks, init_weights)[task], task)
                blocks = torch.cat([gain * torch.eye(channels) for gain in gains], dim=1)
                mix.conv.weight.detach().copy_(blocks[..., None, None])
            else:
                _randomise(mix.conv.weight, init_method)
            if residual:
                nn.init.zeros_(mix.norm.weight)
        self.mixes = nn.ModuleList(mixes)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Fuse the tasks' maps.

        Args:
            maps: One B×C×H×W tensor for each task.

        Returns:
            The fused maps, in the same order and shapes.
        """
        joined = (torch.cat(_own_first(list(maps), i), dim=1) for i in range(len(maps)))
        return self._add_inputs(maps, [mix(x) for mix, x in zip(self.mixes, joined, strict=True)])

    def _add_inputs(self, maps: Sequence[Tensor], mixed: list[Tensor]) -> list[Tensor]:
        return [x + y for x, y in zip(maps, mixed, strict=True)] if self._residual else mixed

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        new_state: dict[str, Tensor] = {}
        for task, place in ((t, p) for t, p in enumerate(places) if p is not None):
            old, new = f"mixes.{place}.", f"mixes.{task}."
            new_state |= {k.replace(old, new): v for k, v in state.items() if k.startswith(old)}
            weight = new_state[f"{new}conv.weight"]
            blocks = weight.split(len(weight), dim=1)
            by_place = dict(zip(_own_first(list(range(len(blocks))), place), blocks, strict=True))
            wanted = _own_first(list(places), task)
            new_state[f"{new}conv.weight"] = torch.cat(
                [0 * blocks[0] if source is None else by_place[source] for source in wanted], dim=1
            )
        return new_state

    def mixing_weights(self) -> Tensor:
        n = len(self.mixes)
        weights = torch.empty(n, n)
        for i, mix in enumerate(self.mixes):
            blocks = cast(Mix, mix).conv.weight.detach().chunk(n, dim=1)
            weights[i, _own_first(list(range(n)), i)] = torch.tensor([b.norm() for b in blocks])
        return weights


class CrossStitch(FusionLayer):
    """Mixes the tasks' maps channel by channel (Misra et al., CVPR 2016).

    The output for task i is y_i[c] = Σ_j weight[i, j, c] · x_j[c].

    Args:
        channels: The number of channels of each task's map.
        n_tasks: The number of tasks.
        init_method: "constant", "xavier" or "kaiming".
        init_weights: The starting weights for "constant": one for the task itself and one that the
            other tasks divide, or, with more than two tasks, one for each task.

    Raises:
        ValueError: If `n_tasks` is below 2, or `init_method` or `init_weights` is invalid.
    """

    def __init__(
        self,
        channels: int,
        n_tasks: int,
        *,
        init_method: str = "constant",
        init_weights: Sequence[float] = (0.9, 0.1),
    ) -> None:
        super().__init__()
        _check(n_tasks, init_method)
        units = [
            torch.tensor(_gains(n_tasks, init_weights), dtype=torch.float32)
            for _ in range(channels)
        ]
        if init_method != "constant":
            for unit in units:
                _randomise(unit, init_method)
        self.weight = nn.Parameter(torch.stack(units, dim=-1))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Fuse the tasks' maps.

        Args:
            maps: One B×C×H×W tensor for each task.

        Returns:
            The fused maps, in the same order and shapes.
        """
        outputs = []
        for row in self.weight.to(maps[0].dtype)[..., None, None]:
            y = row[0] * maps[0]
            for gain, x in zip(row[1:], maps[1:], strict=True):
                y = y.addcmul(gain, x)
            outputs.append(y)
        return outputs

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        weight, old = self.weight.detach().cpu().clone(), state["weight"]
        if old.shape[2] != weight.shape[2]:
            return {"weight": weight}
        for task, place in enumerate(places):
            if place is not None:
                for source_task, source in enumerate(places):
                    weight[task, source_task] = 0 if source is None else old[place, source]
        return {"weight": weight}

    def mixing_weights(self) -> Tensor:
        return self.weight.detach().norm(dim=-1).cpu()


def _check(n_tasks: int, init_method: str) -> None:
    if n_tasks < 2:
        raise ValueError(f"expected at least 2 tasks to fuse, got {n_tasks}")
    if init_method not in INIT_METHODS:
        raise unknown("init_method", init_method, INIT_METHODS)


def _own_first(items: list[T], task: int) -> list[T]:
    return [items[task], *items[:task], *items[task + 1 :]]


def _gains(n: int, weights: Sequence[float]) -> list[list[float]]:
    """Return the T×T starting weights: how much each task (row) takes from each task."""
    if len(weights) == 2:
        return [
            [weights[0] if i == j else weights[1] / (n - 1) for j in range(n)] for i in range(n)
        ]
    if len(weights) != n:
        raise ValueError(f"expected 2 initial weights or one for each task, got {list(weights)}")
    return [list(weights)] * n


def _randomise(weight: Tensor, method: str) -> None:
    if method == "xavier":
        nn.init.xavier_uniform_(weight)
    else:
        nn.init.kaiming_normal_(weight, mode="fan_out")
