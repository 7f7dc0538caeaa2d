"""What every head offers to the network around it."""

from typing import Any

import torch
from torch import nn


class Head(nn.Module):
    """Turns the trunk's result into a task's output, at the head's own resolution.

    `forward(x, stages, image)` also gets the maps, before fusion, of the stages in `reads`.
    """

    reads: tuple[int, ...] = ()
    output_layer = "output"  # the name of its last conv

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Give nearly that value everywhere, until it has learned."""
        last: Any = getattr(self, self.output_layer)
        last.weight.mul_(0.01)
        last.bias.fill_(value)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Every parameter, by learning-rate group."""
        return {"classifier": list(self.parameters())}
