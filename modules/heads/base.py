"""What every head offers to the network around it."""

from torch import nn


class Head(nn.Module):
    """Turns the trunk's result into a task's output, at the head's own resolution.

    `forward(x, stages, image)` also gets the maps, before fusion, of the stages in `reads`.
    """

    reads: tuple[int, ...] = ()

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Every parameter, by learning-rate group."""
        return {"classifier": list(self.parameters())}
