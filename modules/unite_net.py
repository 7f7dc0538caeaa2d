"""The multi-task network: one branch for each task, with fusion after every stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import Mix
from unite.modules.branch import Branch
from unite.modules.precision import Precision
from unite.modules.recompute import recomputed
from unite.modules.trunks.adapters import Adapters, standardised
from unite.modules.trunks.base import Trunk

Flow = tuple[Tensor, ...]  # a trunk's map, and whatever else its stages hand on
Maps = list[Tensor]  # one for each task


class UNITENet(nn.Module):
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
        super().__init__()
        self._never_training = never_training
        self._memory_format = torch.contiguous_format
        self._recompute = False
        self._precision = Precision()
        self.autocast: torch.dtype | None = None
        self.frozen_products: torch.dtype | None = None  # the frozen blocks' type, if they have one
        self.branches = nn.ModuleDict(branches)
        # Only these tasks' heads run. The other tasks' stages still run, for the fusion.
        self.tasks_in_use = list(branches)
        self.fusions = nn.ModuleList(fusions)
        self.shortcuts = nn.ModuleDict()
        first, *rest = branches.values()
        stages = first.trunk.stages
        self.shared_stages = 0
        while self.shared_stages < len(stages) and all(
            branch.trunk.stages[self.shared_stages] is stages[self.shared_stages] for branch in rest
        ):
            self.shared_stages += 1
        if first.adapters and self.shared_stages < len(stages):
            raise ValueError("expected branches with adapters to share their whole trunk")
        frozen_stages = self.frozen_stages = frozen_stages
        if not 0 <= frozen_stages <= self.shared_stages:
            raise ValueError(
                f"expected up to {self.shared_stages} frozen stages, the shared ones, "
                f"got {frozen_stages}"
            )
        stages[:frozen_stages].requires_grad_(False).eval()

        n_own = len(first.adapters.stages) if first.adapters else len(stages) - self.shared_stages
        self.own_stages = range(len(stages) - n_own, len(stages))
        read = (
            self.own_stages if first.adapters else [i for b in (first, *rest) for i in b.head.reads]
        )
        self.kept_stages = [i for i in range(frozen_stages) if i in read or i == frozen_stages - 1]
        if fusions and len(fusions) != n_own:
            raise ValueError(f"expected {n_own} fusion layers, got {len(fusions)}")
        if fusions and shortcut:
            for task, branch in branches.items():
                channels = (branch.adapters or branch.trunk).channels[-n_own:]
                self.shortcuts[task] = Mix(sum(channels), channels[-1], norm_first)

    def train(self, mode: bool = True) -> "UNITENet":
        super().train(mode)
        self.first_trunk().stages[: self.frozen_stages].eval()
        for module in self.modules():
            if isinstance(module, self._never_training):
                module.eval()
        return self

    def move_to(
        self,
        device: torch.device,
        precision: Precision,
        layout: torch.memory_format,
        recompute: bool,
    ) -> "UNITENet":
        """Move the network to `device`, and set its precision and memory format.

        The weights and the outputs stay in float32.
        """
        self._set_precision(precision)
        self._memory_format, self._recompute = layout, recompute
        return self.to(device, memory_format=layout)  # type: ignore[call-overload]

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Compute everything in float32 inside the `with` block."""
        before = self._precision
        self._set_precision(Precision())
        try:
            yield
        finally:
            self._set_precision(before)

    def _set_precision(self, precision: Precision) -> None:
        self._precision = precision
        self.autocast = None if precision.dtype == torch.float32 else precision.dtype
        self.frozen_products = self.first_trunk().run_frozen_in(precision, self.frozen_stages)

    def first_trunk(self) -> Trunk:
        """Return the first branch's trunk, whose input scaling the shared stages use."""
        return self.branch(next(iter(self.branches))).trunk

    def branch(self, task: str) -> Branch:
        return cast(Branch, self.branches[task])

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
        with self._in_precision(image):
            outputs = self._head_outputs(self._in_format(image), frozen or ())
        return {t: (y.float() if self.autocast else y).contiguous() for t, y in outputs.items()}

    def frozen_features(self, image: Tensor) -> list[Tensor]:
        """Run the frozen stages. Return the maps of `kept_stages`, then any extra tokens."""
        trunk = self.first_trunk()
        maps: list[Tensor] = []
        with self._in_precision(image):
            flow: Flow = (trunk.scale_input(self._in_format(image)),)
            for index in range(self.frozen_stages):
                flow = trunk.run_stage(index, *flow)
                if index in self.kept_stages:
                    maps.append(flow[0])
        return [*maps, *flow[1:]]

    def _head_outputs(self, image: Tensor, frozen: Sequence[Tensor]) -> dict[str, Tensor]:
        branches = [self.branch(task) for task in self.branches]
        shared, flow = self._shared_maps(image, frozen)
        if first := branches[0].adapters:
            if not self.fusions and all(branch.adapters is first for branch in branches):
                branches = branches[:1]
            unfused, fused = self._adapt(branches, [shared[i] for i in self.own_stages])
        else:
            unfused, fused = self._finish_trunks(branches, image, shared, flow)

        outputs = {}
        for task in self.tasks_in_use:
            index = list(self.branches).index(task)
            i, head = index % len(branches), self.branch(task).head
            x = fused[-1][i] if fused else flow[0]
            if self.shortcuts:
                shortcut = self.shortcuts[task]
                x = self._run(shortcut, _join_and_mix, shortcut, [stage[i] for stage in fused])
            stages = {k: unfused[k][i] for k in head.reads}
            outputs[task] = self._run(head, self.branch(task).run_head, x, stages, image)
        return outputs

    def _shared_maps(
        self, image: Tensor, frozen: Sequence[Tensor]
    ) -> tuple[dict[int, Tensor], Flow]:
        """Return the shared stages' maps by index, and the whole output of the last one."""
        trunk = self.first_trunk()
        maps = dict(zip(self.kept_stages, map(self._in_format, frozen), strict=False))
        if maps:
            flow = (maps[self.frozen_stages - 1], *frozen[len(maps) :])
        else:
            flow = (trunk.scale_input(image),) if self.shared_stages else ()
        for index in range(self.frozen_stages, self.shared_stages):
            flow = self._run(trunk.stages[index], trunk.run_stage, index, *flow)
            maps[index] = flow[0]
        return maps, flow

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
                self._run(trunk.stages[index], trunk.run_stage, index, *task_flow)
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
        for index, features in enumerate(self._in_format(standardised(x)) for x in shared):
            stages = [cast(Adapters, branch.adapters).stages[-1 - index] for branch in branches]
            unfused[index] = [
                self._run(stage, stage, features, fused[-1][i] if fused else None)
                for i, stage in enumerate(stages)
            ]
            fused.append(self._fuse(index, unfused[index]))
        return unfused, fused

    def _fuse(self, index: int, maps: Maps) -> Maps:
        return self._run(self.fusions[index], self.fusions[index], maps) if self.fusions else maps

    def _in_format(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=self._memory_format)

    def _in_precision(self, image: Tensor) -> AbstractContextManager[Any]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(image.device.type, self.autocast)

    def _run(self, owner: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
        if self._recompute and torch.is_grad_enabled():
            return recomputed(owner, function, *inputs)
        return function(*inputs)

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
