"""The parameters that the tasks share in one step, and each task's gradient of them."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn

from unite.utils.errors import UserError

NOT_WHEN_COMPILED = (
    "SPEED.COMPILE makes one graph of all tasks, so MTL.WEIGHTING and TRAIN.COSINES_EVERY cannot "
    "get each task's gradient. Set SPEED.COMPILE to false."
)


class SharedParameters:
    """The trained tensors that more than one task's loss reaches, and the tasks' gradients of them.

    Nothing is computed until it is asked for. The first use costs a backward pass for each task.
    The gradients are those of the global batch, without float16's loss scale, so every slot gets
    the same values. Every slot must therefore ask in the same steps.

    Args:
        net: The network that gave the losses.
        losses: Each task's loss. They are not one tensor, in whose graph all would reach all.
        factors: Each loss's factor.
        scale: The scale of the backward pass, which keeps float16's gradients from underflowing.
        slots: The number of slots.
        is_compiled: Whether the network ran through `torch.compile`.
    """

    def __init__(
        self,
        net: nn.Module,
        losses: Sequence[Tensor],
        factors: Tensor,
        scale: Tensor | float = 1.0,
        slots: int = 1,
        is_compiled: bool = False,
    ) -> None:
        self._net, self._losses, self._factors = net, losses, factors
        self._scale, self._slots, self._is_compiled = scale, slots, is_compiled

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The shared parameters. There are none with one task, or with separate networks."""
        return list(self._gradients[0])

    def jacobian(self) -> Tensor:
        """Return T×P gradients: a row for each task, of all `parameters`, flattened and joined."""
        return self._gradients[1]

    def gramian(self, among: Iterable[nn.Parameter] | None = None) -> Tensor:
        """Return the T×T inner products of the tasks' gradients, in float64.

        With `among`, only those of these parameters count that are shared.
        """
        chosen = self._gramians if among is None else dict.fromkeys(among)
        zeros = self._factors.new_zeros(len(self._losses), len(self._losses), dtype=torch.float64)
        return sum((self._gramians[p] for p in chosen if p in self._gramians), zeros)

    def total_with(self, gradient: Tensor) -> Tensor:
        """Return a total whose backward pass gives the shared parameters `gradient`, of length P.

        Every other parameter gets the gradient of its own task's loss. The total's value means
        nothing, and its backward pass does not run through the network again.
        """
        columns, _, specific = self._gradients
        shared = {p: gradient[span].view(p.shape) for p, span in columns.items()}
        return torch.stack([(p * g).sum() for p, g in (shared | specific).items()]).sum()

    @cached_property
    def _gramians(self) -> dict[nn.Parameter, Tensor]:
        columns, jacobian, _ = self._gradients
        blocks = ((p, jacobian[:, span].double()) for p, span in columns.items())
        return {p: block @ block.T for p, block in blocks}

    @cached_property
    def _gradients(self) -> tuple[dict[nn.Parameter, slice], Tensor, dict[nn.Parameter, Tensor]]:
        """The shared parameters' columns, their Jacobian, and this slot's gradients of the rest."""
        if self._is_compiled:
            raise UserError(NOT_WHEN_COMPILED)
        trained = [p for p in self._net.parameters() if p.requires_grad]
        # Unlike `backward`, `grad` fires none of the hooks by which DDP averages the gradients.
        by_task = [
            torch.autograd.grad(loss, trained, factor, retain_graph=True, allow_unused=True)
            for loss, factor in zip(self._losses, self._factors * self._scale, strict=True)
        ]
        columns, blocks, specific, end = {}, [self._factors.new_zeros(len(by_task), 0)], {}, 0
        for parameter, *gradients in zip(trained, *by_task, strict=True):
            reaching = [gradient for gradient in gradients if gradient is not None]
            if len(reaching) == 1:
                specific[parameter] = reaching[0] / self._scale
            elif reaching:
                columns[parameter] = slice(end, end := end + parameter.numel())
                rows = [torch.zeros_like(parameter) if g is None else g for g in gradients]
                blocks.append(torch.stack([row.flatten() for row in rows]))
        jacobian = torch.cat(blocks, dim=1).div_(self._scale * self._slots)
        if self._slots > 1 and columns:
            dist.all_reduce(jacobian)
        return columns, jacobian, specific
