"""What the fusion layers share, and the two that have no attention."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from unite.modules.blocks import Mix
from unite.utils.errors import unknown
from unite.utils.parts import Option

INIT_METHODS = ("constant", "xavier", "kaiming")
T = TypeVar("T")
State = Mapping[str, Tensor]


class FusionLayer(nn.Module):
    """Mixes the tasks' feature maps after one stage of their trunks.

    A subclass's constructor takes `channels`, `n_tasks` and its options. Its `forward(maps)` gets
    a list with one B×C×H×W tensor for each task, and returns such a list with the same shapes. The
    methods below are optional.
    """

    options: ClassVar[tuple[Option, ...]] = ()

    def mixing_weights(self) -> Tensor | None:
        """For a report, T×T: how strongly each task (row) weighs what comes from each."""
        return None

    def attended(self, maps: Sequence[Tensor]) -> dict[tuple[int, int], Tensor]:
        """For a report: the B×H×W attention that pixels get in task i's context from task j.

        Even attention is 1.
        """
        return {}

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        """What applies here of another such layer's `state`, whose tasks were others.

        `places` has each task's position among those, or None. An old task takes nothing from a
        new one at first, so that its map stays as it was.
        """
        return {}


class NDDRLayer(FusionLayer):
    """A 1×1 mix of a task's own map and the others', as in NDDR-CNN (Gao et al., CVPR 2019)."""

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
        joined = (torch.cat(_own_first(list(maps), i), dim=1) for i in range(len(maps)))
        return self._add_inputs(maps, [mix(x) for mix, x in zip(self.mixes, joined, strict=True)])

    def _add_inputs(self, maps: Sequence[Tensor], mixed: list[Tensor]) -> list[Tensor]:
        return [x + y for x, y in zip(maps, mixed, strict=True)] if self._residual else mixed

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        own: dict[str, Tensor] = {}
        for task, place in ((t, p) for t, p in enumerate(places) if p is not None):
            old, new = f"mixes.{place}.", f"mixes.{task}."
            own |= {k.replace(old, new): v for k, v in state.items() if k.startswith(old)}
            weight = own[f"{new}conv.weight"]
            blocks = weight.split(len(weight), dim=1)
            by_place = dict(zip(_own_first(list(range(len(blocks))), place), blocks, strict=True))
            wanted = _own_first(list(places), task)
            own[f"{new}conv.weight"] = torch.cat(
                [0 * blocks[0] if other is None else by_place[other] for other in wanted], dim=1
            )
        return own

    def mixing_weights(self) -> Tensor:
        n = len(self.mixes)
        weights = torch.empty(n, n)
        for i, mix in enumerate(self.mixes):
            blocks = cast(Mix, mix).conv.weight.detach().chunk(n, dim=1)
            weights[i, _own_first(list(range(n)), i)] = torch.tensor([b.norm() for b in blocks])
        return weights


class CrossStitch(FusionLayer):
    """y_i[c] = Σ_j weight[i, j, c] · x_j[c] (Misra et al., CVPR 2016)."""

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
        for unit in units if init_method != "constant" else ():
            _randomise(unit, init_method)
        self.weight = nn.Parameter(torch.stack(units, dim=-1))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        outputs = []
        for row in self.weight.to(maps[0].dtype)[..., None, None]:
            y = row[0] * maps[0]
            for gain, x in zip(row[1:], maps[1:], strict=True):
                y = y.addcmul(gain, x)
            outputs.append(y)
        return outputs

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        weight, old = self.weight.detach().cpu().clone(), state["weight"]
        for task, place in enumerate(places if old.shape[2] == weight.shape[2] else ()):
            for other, source in enumerate(places) if place is not None else ():
                weight[task, other] = 0 if source is None else old[place, source]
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
    """T×T: at first, how much each task (row) takes from each."""
    if len(weights) == 2:
        return [
            [weights[0] if i == j else weights[1] / (n - 1) for j in range(n)] for i in range(n)
        ]
    if len(weights) != n:
        raise ValueError(f"expected 2 initial weights or one a task, got {list(weights)}")
    return [list(weights)] * n


def _randomise(weight: Tensor, method: str) -> None:
    if method == "xavier":
        nn.init.xavier_uniform_(weight)
    else:
        nn.init.kaiming_normal_(weight, mode="fan_out")
