"""One branch a task, joined after every stage."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modules.blocks import Mix
from modules.branch import Branch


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

    def forward(self, image: Tensor, size: Sequence[int] | None = None) -> dict[str, Tensor]:
        """B×3×H×W RGB in 0..255 to a B×n_outputs×H×W tensor a task, or one of `size`."""
        outputs = self.head_outputs(image)
        return {task: resize(output, size or image.shape[-2:]) for task, output in outputs.items()}

    def head_outputs(self, image: Tensor) -> dict[str, Tensor]:
        """As `forward`, at each head's own resolution."""
        trunks = [self.branch(task).trunk for task in self.branches]
        if not self.fusions and all(trunk is trunks[0] for trunk in trunks):
            trunks = trunks[:1]
        maps = [trunk.scale_input(image) for trunk in trunks]
        unfused, fused = [], []
        for stage in range(len(trunks[0].stages)):
            maps = [trunk.stages[stage](x) for trunk, x in zip(trunks, maps, strict=True)]
            unfused.append(maps)
            if self.fusions:
                maps = self.fusions[stage](maps)
            fused.append(maps)

        outputs = {}
        for index, task in enumerate(self.branches):
            i = index % len(trunks)
            x = maps[i]
            if self.shortcuts:
                joined = torch.cat([resize(stage[i], x.shape[-2:]) for stage in fused], dim=1)
                x = self.shortcuts[task](joined)
            outputs[task] = self.branch(task).head(x, [stage[i] for stage in unfused])
        return outputs

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Every parameter, in the learning-rate group of the module that owns it."""
        groups = {"trunk": [], "fusion": [*self.fusions.parameters(), *self.shortcuts.parameters()]}
        for task in self.branches:
            groups["trunk"] += self.branch(task).trunk.parameters()
            for name, parameters in self.branch(task).head.parameter_groups().items():
                groups.setdefault(name, []).extend(parameters)
        return {name: list(dict.fromkeys(group)) for name, group in groups.items() if group}


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)
