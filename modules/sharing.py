"""The first stages that the tasks' branches share, and those among them that are frozen."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar, cast

from torch import Tensor, nn

from unite.modules.branch import Branch
from unite.modules.execution import Execution
from unite.modules.precision import Precision
from unite.modules.trunks.base import Flow, Trunk

_Net = TypeVar("_Net", bound="SharingBranches")


class SharingBranches(nn.Module):
    """The base class of `UNITENet`, which holds the branches and runs the stages that they share.

    Attributes:
        shared_stages: How many first stages are the same module in all branches.
        frozen_stages: How many of those do not train.
        own_stages: The indices of the trunk's other stages, or of the stages that adapters read.
        kept_stages: The indices of the frozen stages whose maps a later layer reads.
        execution: The precision and memory format in which the layers run.
    """

    def __init__(
        self,
        branches: Mapping[str, Branch],
        frozen_stages: int,
        never_training: tuple[type[nn.Module], ...],
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleDict(branches)
        self.execution = Execution()
        self.frozen_stages, self._never_training = frozen_stages, never_training
        first, *rest = branches.values()
        stages, n_shared = first.trunk.stages, 0
        while n_shared < len(stages) and all(
            branch.trunk.stages[n_shared] is stages[n_shared] for branch in rest
        ):
            n_shared += 1
        if first.adapters and n_shared < len(stages):
            raise ValueError("expected branches with adapters to share their whole trunk")
        if not 0 <= frozen_stages <= n_shared:
            raise ValueError(
                f"expected up to {n_shared} frozen stages, the shared ones, got {frozen_stages}"
            )
        stages[:frozen_stages].requires_grad_(False).eval()

        first_own = len(stages) - len(first.adapters.stages) if first.adapters else n_shared
        self.shared_stages, self.own_stages = n_shared, range(first_own, len(stages))
        read_by_heads = [index for branch in branches.values() for index in branch.head.reads]
        read = self.own_stages if first.adapters else read_by_heads
        self.kept_stages = [i for i in range(frozen_stages) if i in read or i == frozen_stages - 1]

    def branch(self, task: str) -> Branch:
        return cast(Branch, self.branches[task])

    def first_trunk(self) -> Trunk:
        """Return the first branch's trunk, whose input scaling the shared stages use."""
        return self.branch(next(iter(self.branches))).trunk

    def train(self: _Net, mode: bool = True) -> _Net:
        super().train(mode)
        self.first_trunk().stages[: self.frozen_stages].eval()
        for module in self.modules():
            if isinstance(module, self._never_training):
                module.eval()
        return self

    def set_execution(self, execution: Execution) -> None:
        """Run the layers in this way from now on, with what kernels the frozen stages have."""
        frozen = self.first_trunk().run_frozen_in(execution.precision, self.frozen_stages)
        self.execution = replace(execution, precision=Precision(execution.precision.dtype, frozen))

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Compute everything in float32 inside the `with` block."""
        before = self.execution
        self.set_execution(replace(before, precision=Precision()))
        try:
            yield
        finally:
            self.set_execution(before)

    def frozen_features(self, image: Tensor) -> list[Tensor]:
        """Run the frozen stages. Return the maps of `kept_stages`, then any extra tokens."""
        trunk = self.first_trunk()
        maps: list[Tensor] = []
        with self.execution.autocast(image.device):
            flow: Flow = (trunk.scale_input(self.execution.in_format(image)),)
            for index in range(self.frozen_stages):
                flow = trunk.run_stage(index, *flow)
                if index in self.kept_stages:
                    maps.append(flow[0])
        return [*maps, *flow[1:]]

    def _run_shared_stages(
        self, image: Tensor, frozen: Sequence[Tensor]
    ) -> tuple[dict[int, Tensor], Flow]:
        """Return the shared stages' maps by index, and the whole output of the last one."""
        trunk = self.first_trunk()
        maps = dict(zip(self.kept_stages, map(self.execution.in_format, frozen), strict=False))
        if maps:
            flow = (maps[self.frozen_stages - 1], *frozen[len(maps) :])
        else:
            flow = (trunk.scale_input(image),) if self.shared_stages else ()
        for index in range(self.frozen_stages, self.shared_stages):
            flow = self._run_stage(trunk, index, flow)
            maps[index] = flow[0]
        return maps, flow

    def _run_stage(self, trunk: Trunk, index: int, flow: Flow) -> Flow:
        return self.execution.run(trunk.stages[index], index, *flow, by=trunk.run_stage)
