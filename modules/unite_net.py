"""The multi-task network: one branch for each task, with fusion after every stage."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import Mix
from unite.modules.branch import Branch
from unite.modules.sharing import SharingBranches
from unite.modules.trunks.adapters import Adapters, standardised
from unite.modules.trunks.base import Flow

Maps = list[Tensor]  # one for each task


class UNITENet(SharingBranches):
    """Runs one branch for each task, and fuses their maps after each task-specific stage.

    First stages that are the same module in all branches are shared, and run once. A branch's
    task-specific stages (`own_stages`) are the rest of its trunk, or its adapters.

    Args:
        branches: The branches, by task name.
        fusions: One fusion layer for each task-specific stage. With none, as for a single task,
            each branch runs alone and there is no shortcut.
        shortcut: Whether a head reads all its task's fused maps, reduced to the last stage's width.
        norm_first: Whether the shortcut's norm comes before its ReLU.
        frozen_stages: How many of the first shared stages do not train.
        never_training: The module types that `train()` leaves in eval mode.

    Raises:
        ValueError: If branches with adapters do not share their whole trunk, `frozen_stages` is not
            between 0 and the number of shared stages, or the number of `fusions` is wrong.
    """

    def __init__(
        self,
        branches: Mapping[str, Branch],
        fusions: Sequence[nn.Module] = (),
        *,
        shortcut: bool = True,
        norm_first: bool = False,
        frozen_stages: int = 0,
        never_training: tuple[type[nn.Module], ...] = (),
    ) -> None:
        super().__init__(branches, frozen_stages, never_training)
        n_own = len(self.own_stages)
        if fusions and len(fusions) != n_own:
            raise ValueError(f"expected {n_own} fusion layers, got {len(fusions)}")
        self.fusions = nn.ModuleList(fusions)
        self.shortcuts = nn.ModuleDict()
        if fusions and shortcut:
            for task, branch in branches.items():
                channels = (branch.adapters or branch.trunk).channels[-n_own:]
                self.shortcuts[task] = Mix(sum(channels), channels[-1], norm_first)
        # Only these tasks' heads run. The other tasks' stages still run, for the fusion.
        self.tasks_in_use = list(branches)

    def forward(
        self,
        image: Tensor,
        size: Sequence[int] | None = None,
        *,
        coarse: bool = False,
        frozen: Sequence[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Compute the output of each task in `tasks_in_use`.

        Args:
            image: B×3×H×W RGB in 0..255.
            size: The outputs' height and width. The default is the image's.
            coarse: Whether to leave each output at its head's resolution, and ignore `size`.
            frozen: The result of `frozen_features(image)`, if it is already known.

        Returns:
            A B×n_outputs×H×W tensor for each task, by name.
        """
        outputs = self.head_outputs(image, frozen)
        if coarse:  # training has to come through `forward`, for the slots and the compiler
            return outputs
        return {task: resize(output, size or image.shape[-2:]) for task, output in outputs.items()}

    def head_outputs(
        self, image: Tensor, frozen: Sequence[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return the outputs at each head's resolution. The arguments are those of `forward`."""
        if self.frozen_stages and frozen is None:
            frozen = self.frozen_features(image)
        with self.execution.autocast(image.device):
            outputs = self._run_branches(self.execution.in_format(image), frozen or ())
        return {task: self.execution.as_output(output) for task, output in outputs.items()}

    def _run_branches(self, image: Tensor, frozen: Sequence[Tensor]) -> dict[str, Tensor]:
        """Run the shared stages, then each task's stages with their fusion, and then the heads."""
        branches = [self.branch(task) for task in self.branches]
        shared, flow = self._run_shared_stages(image, frozen)
        if first := branches[0].adapters:
            if not self.fusions and all(branch.adapters is first for branch in branches):
                branches = branches[:1]
            unfused, fused = self._adapt(branches, [shared[i] for i in self.own_stages])
        else:
            unfused, fused = self._finish_trunks(branches, image, shared, flow)

        outputs = {}
        for task in self.tasks_in_use:
            branch, i = self.branch(task), list(self.branches).index(task) % len(branches)
            x = fused[-1][i] if fused else flow[0]
            if self.shortcuts:
                mix, maps = self.shortcuts[task], [stage[i] for stage in fused]
                x = self.execution.run(mix, mix, maps, by=_join_and_mix)
            stages = {k: unfused[k][i] for k in branch.head.reads}
            outputs[task] = self.execution.run(branch.head, x, stages, image, by=branch.run_head)
        return outputs

    def _finish_trunks(
        self, branches: Sequence[Branch], image: Tensor, shared: Mapping[int, Tensor], flow: Flow
    ) -> tuple[dict[int, Maps], list[Maps]]:
        """Return each stage's maps before fusion, and each task-specific stage's after it."""
        trunks = [branch.trunk for branch in branches]
        flows = [flow or (trunk.scale_input(image),) for trunk in trunks]
        unfused = {index: [x] * len(trunks) for index, x in shared.items()}
        fused: list[Maps] = []
        for index in self.own_stages:
            flows = [
                self._run_stage(trunk, index, task_flow)
                for trunk, task_flow in zip(trunks, flows, strict=True)
            ]
            unfused[index] = [task_flow[0] for task_flow in flows]
            fused.append(self._fuse(len(fused), unfused[index]))
            flows = [(x, *task_flow[1:]) for x, task_flow in zip(fused[-1], flows, strict=True)]
        return unfused, fused

    def _adapt(
        self, branches: Sequence[Branch], shared: Maps
    ) -> tuple[dict[int, Maps], list[Maps]]:
        """Run the adapters, and return their maps before fusion and after it."""
        unfused: dict[int, Maps] = {}
        fused: list[Maps] = []
        for index, features in enumerate(self.execution.in_format(standardised(x)) for x in shared):
            stages = [cast(Adapters, branch.adapters).stages[-1 - index] for branch in branches]
            unfused[index] = [
                self.execution.run(stage, features, fused[-1][i] if fused else None)
                for i, stage in enumerate(stages)
            ]
            fused.append(self._fuse(index, unfused[index]))
        return unfused, fused

    def _fuse(self, index: int, maps: Maps) -> Maps:
        return self.execution.run(self.fusions[index], maps) if self.fusions else maps

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return every parameter, in the learning-rate group of the module that owns it."""
        groups = {"trunk": [], "fusion": [*self.fusions.parameters(), *self.shortcuts.parameters()]}
        for task in self.branches:
            groups["trunk"] += self.branch(task).trunk.parameters()
            if adapters := self.branch(task).adapters:
                groups.setdefault("adapter", []).extend(adapters.parameters())
            for name, parameters in self.branch(task).head.parameter_groups().items():
                groups.setdefault(name, []).extend(parameters)
        return {name: list(dict.fromkeys(group)) for name, group in groups.items() if group}

    def parameters_by_stage(self) -> dict[int, list[nn.Parameter]]:
        """Return by stage, from 1, the parameters of all trunks, adapters and fusion layers."""
        branches = [self.branch(task) for task in self.branches]
        stages: dict[int, list[nn.Parameter]] = {}
        for index in range(len(self.first_trunk().stages)):
            modules = [branch.trunk.stages[index] for branch in branches]
            if index in self.own_stages:
                place = self.own_stages.index(index)
                modules += [b.adapters.stages[-1 - place] for b in branches if b.adapters]
                modules += self.fusions[place : place + 1]
            stages[index + 1] = list(nn.ModuleList(modules).parameters())
        return stages


def _join_and_mix(mix: nn.Module, maps: Sequence[Tensor]) -> Tensor:
    *earlier, last = maps
    if last.is_cpu and last.requires_grad:  # a norm is slow on a slice of the joined gradient
        last = 1 * last
    return mix(torch.cat([*(resize(x, last.shape[2:]).to(last.dtype) for x in earlier), last], 1))


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize B×C×H×W bilinearly with aligned corners, unless it already has that size."""
    if isinstance(x.shape[2], int) and tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)
