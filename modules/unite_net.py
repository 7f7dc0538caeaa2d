"""One branch a task, joined after every stage."""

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
Maps = list[Tensor]  # one a task


class UNITENet(nn.Module):
    """Runs `branches`, keyed by task, with one of `fusions` after each of their own stages.

    First stages that are one and the same module in all branches are shared, and run once. The
    first `frozen_stages` of those do not train. A branch's own stages are the rest of its trunk,
    or its adapters.

    With `shortcut`, a head reads all its task's fused maps, reduced to the last stage's width.
    With no fusions, as for a single task, each branch runs alone and there is no shortcut.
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
        self._memory_format, self._recompute = torch.contiguous_format, False
        self._precision = Precision()
        self.autocast: torch.dtype | None = None
        self.frozen_products: torch.dtype | None = None  # where they are not the rest's
        self.branches = nn.ModuleDict(branches)
        self.tasks_in_use = list(branches)  # whose heads run. The others' stages still inform them
        self.fusions = nn.ModuleList(fusions)
        self.shortcuts = nn.ModuleDict()
        first, *others = branches.values()
        stages, self.shared_stages = first.trunk.stages, 0
        while self.shared_stages < len(stages) and all(
            other.trunk.stages[self.shared_stages] is stages[self.shared_stages] for other in others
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
            self.own_stages
            if first.adapters
            else [i for b in (first, *others) for i in b.head.reads]
        )
        self.kept_stages = [i for i in range(frozen_stages) if i in read or i == frozen_stages - 1]
        if fusions and len(fusions) != n_own:
            raise ValueError(f"expected {n_own} fusion layers, got {len(fusions)}")
        for task, branch in branches.items() if fusions and shortcut else ():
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
        """Compute everything in float32 meanwhile."""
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
        """The one whose input scaling the shared stages get."""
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
        """B×3×H×W RGB in 0..255 to a B×n_outputs×H×W tensor a task, or one of `size`."""
        outputs = self.head_outputs(image, frozen)
        if coarse:  # training has to come through `forward`, for the slots and the compiler
            return outputs
        return {task: resize(output, size or image.shape[-2:]) for task, output in outputs.items()}

    def head_outputs(
        self, image: Tensor, frozen: Sequence[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """As `forward`, at each head's own resolution. `frozen` spares `frozen_features`."""
        if self.frozen_stages and frozen is None:
            frozen = self.frozen_features(image)
        with self._in_precision(image):
            outputs = self._head_outputs(self._in_format(image), frozen or ())
        return {t: (y.float() if self.autocast else y).contiguous() for t, y in outputs.items()}

    def frozen_features(self, image: Tensor) -> list[Tensor]:
        """All that the rest needs: the maps of `kept_stages`, and what the last one hands on."""
        trunk = self.first_trunk()
        maps: list[Tensor] = []
        with self._in_precision(image):
            flow: Flow = (trunk.scale_input(self._in_format(image)),)
            for index in range(self.frozen_stages):
                flow = trunk.run_stage(index, *flow)
                maps += flow[:1] if index in self.kept_stages else ()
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
        """By stage; and the whole output of the last shared stage."""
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
        """Each stage's maps before fusion, and each own stage's after it."""
        trunks = [branch.trunk for branch in branches]
        flows = [flow or (trunk.scale_input(image),) for trunk in trunks]
        unfused = {index: [x] * len(trunks) for index, x in shared.items()}
        fused: list[Maps] = []
        for index in self.own_stages:
            flows = [
                self._run(trunk.stages[index], trunk.run_stage, index, *own)
                for trunk, own in zip(trunks, flows, strict=True)
            ]
            unfused[index] = [own[0] for own in flows]
            fused.append(self._fuse(len(fused), unfused[index]))
            flows = [(x, *own[1:]) for x, own in zip(fused[-1], flows, strict=True)]
        return unfused, fused

    def _adapt(
        self, branches: Sequence[Branch], shared: Maps
    ) -> tuple[dict[int, Maps], list[Maps]]:
        """Each adapter's maps before fusion, and after it."""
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
        """Every parameter, in the learning-rate group of the module that owns it."""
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
    if isinstance(x.shape[2], int) and tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)
