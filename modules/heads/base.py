"""The base class of heads."""

from typing import ClassVar

import torch
from torch import nn

from unite.utils.parts import Option


class Head(nn.Module):
    """Turns a trunk's features into one task's output, at a resolution of the head's choice.

    A subclass's constructor takes `trunk`, which has `channels` and `stride`, then `n_outputs`, and
    its options. Its `forward(x, stages, image)` gets the last B×C×H×W map, by index the unfused
    maps of the stages in `reads`, and the B×3×H×W image in 0..255. It returns B×n_outputs×h×w on
    the grid of one of those maps.
    """

    options: ClassVar[tuple[Option, ...]] = ()
    reads: tuple[int, ...] = ()
    # The attribute that holds its last conv, if it has one. That lets depth start at the labels'
    # scale, and `--from` keep the classes that two runs share.
    output_layer = "output"
    # Whether it takes cells that tile the image, and returns points that run from corner to corner.
    upsamples_tiles = False

    def output_bias(self) -> nn.Parameter | None:
        """Return the bias of the last conv, if there is one."""
        return getattr(getattr(self, self.output_layer, None), "bias", None)

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Make the head give nearly `value` everywhere, until it has learned."""
        if (bias := self.output_bias()) is not None:
            getattr(self, self.output_layer).weight.mul_(0.01)
            bias.fill_(value)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return every parameter, by learning-rate group."""
        return {"classifier": list(self.parameters())}
