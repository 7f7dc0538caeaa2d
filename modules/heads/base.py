"""The base class of heads."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from unite.utils.parts import HEAD, Option


def without_autocast(layer: nn.Conv2d, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `function` in the type of `layer`'s weights, also if the `inputs` are in half precision.

    A head's last layer needs that on every device: bfloat16 rounds 5 m of depth to steps of 3 cm.
    """
    if inputs[0].dtype == layer.weight.dtype:
        return function(*inputs)
    with torch.autocast(inputs[0].device.type, enabled=False):
        return function(*(x.to(layer.weight.dtype) for x in inputs))


def _redo_without_autocast(layer: nn.Conv2d, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if output.dtype == layer.weight.dtype:
        return output
    # `output` goes first because it shows that autocast is on, which a float32 input would not.
    return without_autocast(layer, lambda _, x: layer.forward(x), output, *inputs)


class Head(nn.Module):
    """Turns a trunk's features into one task's output, at a resolution of the head's choice.

    A subclass's constructor takes `trunk`, which has `channels` and `stride`, then `n_outputs`, and
    its options. Its `forward(x, stages, image)` gets the last B×C×H×W map, by index the unfused
    maps of the stages in `reads`, and the B×3×H×W image in 0..255. It returns B×n_outputs×h×w on
    the grid of one of those maps.
    """

    role = HEAD
    options: ClassVar[tuple[Option, ...]] = ()
    reads: tuple[int, ...] = ()
    # The attribute that holds its last conv, if it has one. That conv then stays in float32, depth
    # starts at the labels' scale, and `--from` keeps the classes that two runs share.
    output_layer = "output"
    # Whether it takes cells that tile the image, and returns points that run from corner to corner.
    upsamples_tiles = False

    def output_bias(self) -> nn.Parameter | None:
        """Return the bias of the last conv, if there is one."""
        return getattr(getattr(self, self.output_layer, None), "bias", None)

    def keep_output_in_float32(self) -> None:
        """Make the last conv compute in float32, whatever the precision of the other layers."""
        if isinstance(layer := getattr(self, self.output_layer, None), nn.Conv2d):
            layer.register_forward_hook(_redo_without_autocast)

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Make the head give nearly `value` everywhere, until it has learned."""
        if (bias := self.output_bias()) is not None:
            getattr(self, self.output_layer).weight.mul_(0.01)
            bias.fill_(value)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return every parameter, by learning-rate group."""
        return {"classifier": list(self.parameters())}
