"""One branch a task, joined after every stage."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modules.blocks import Mix
from modules.branch import Branch
from modules.recompute import recomputed


class UNITENet(nn.Module):
    """Runs `branches`, keyed by task, with one of `fusions` after each stage.

    With `shortcut`, a head reads all its task's fused maps, reduced to the last stage's width.
    With no fusions, as for a single task, each branch runs alone and there is no shortcut.
    Branches that hold one and the same trunk share it, and it runs once.
    """

    def __init__(
        self,
        branches: Mapping[str, Branch],
        fusions: Sequence[nn.Module] = (),
        *,
        shortcut: bool = True,
        norm_first: bool = False,
    ) -> None:
        super().__init__()
        self._never_training: tuple[type[nn.Module], ...] = ()
        self._memory_format, self._recompute = torch.contiguous_format, False
        self._autocast: torch.dtype | None = None
        self.branches = nn.ModuleDict(branches)
        self.fusions = nn.ModuleList(fusions)
        self.shortcuts = nn.ModuleDict()
        for task, branch in branches.items():
            channels = branch.trunk.channels
            if fusions and len(fusions) != len(channels):
                raise ValueError(f"expected {len(channels)} fusion layers, got {len(fusions)}")
            if fusions and shortcut:
                self.shortcuts[task] = Mix(sum(channels), channels[-1], norm_first)

    def train(self, mode: bool = True) -> "UNITENet":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, self._never_training):
                module.eval()
        return self

    def branch(self, task: str) -> Branch:
        return cast(Branch, self.branches[task])

    def forward(
        self, image: Tensor, size: Sequence[int] | None = None, *, _coarse: bool = False
    ) -> dict[str, Tensor]:
        """B×3×H×W RGB in 0..255 to a B×n_outputs×H×W tensor a task, or one of `size`."""
        outputs = self.head_outputs(image)
        if _coarse:  # training has to come through `forward`, for the slots and the compiler
            return outputs
        return {task: resize(output, size or image.shape[-2:]) for task, output in outputs.items()}

    def head_outputs(self, image: Tensor) -> dict[str, Tensor]:
        """As `forward`, at each head's own resolution."""
        image = image.contiguous(memory_format=self._memory_format)
        if self._autocast is None:
            return {task: y.contiguous() for task, y in self._head_outputs(image).items()}
        with torch.autocast(image.device.type, self._autocast):
            return {task: y.float().contiguous() for task, y in self._head_outputs(image).items()}

    def _head_outputs(self, image: Tensor) -> dict[str, Tensor]:
        trunks = [self.branch(task).trunk for task in self.branches]
        if not self.fusions and all(trunk is trunks[0] for trunk in trunks):
            trunks = trunks[:1]
        maps = [trunk.scale_input(image) for trunk in trunks]
        unfused, fused = [], []
        for index in range(len(trunks[0].stages)):
            stages = [trunk.stages[index] for trunk in trunks]
            maps = [self._run(stage, stage, x) for stage, x in zip(stages, maps, strict=True)]
            unfused.append(maps)
            if self.fusions:
                maps = self._run(self.fusions[index], self.fusions[index], maps)
            fused.append(maps)

        outputs = {}
        for index, task in enumerate(self.branches):
            i, head = index % len(trunks), self.branch(task).head
            x = maps[i]
            if self.shortcuts:
                shortcut = self.shortcuts[task]
                x = self._run(shortcut, _join_and_mix, shortcut, [stage[i] for stage in fused])
            outputs[task] = self._run(head, head, x, [stage[i] for stage in unfused])
        return outputs

    def _run(self, owner: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
        if self._recompute and torch.is_grad_enabled():
            return recomputed(owner, function, *inputs)
        return function(*inputs)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Every parameter, in the learning-rate group of the module that owns it."""
        groups = {"trunk": [], "fusion": [*self.fusions.parameters(), *self.shortcuts.parameters()]}
        for task in self.branches:
            groups["trunk"] += self.branch(task).trunk.parameters()
            for name, parameters in self.branch(task).head.parameter_groups().items():
                groups.setdefault(name, []).extend(parameters)
        return {name: list(dict.fromkeys(group)) for name, group in groups.items() if group}


def _join_and_mix(mix: nn.Module, maps: Sequence[Tensor]) -> Tensor:
    return mix(torch.cat([resize(x, maps[-1].shape[2:]).to(maps[-1].dtype) for x in maps], dim=1))


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if isinstance(x.shape[2], int) and tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)
