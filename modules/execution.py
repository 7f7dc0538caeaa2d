"""How a network's layers are run: in which precision and memory format, and whether twice."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unite.modules.precision import Precision
from unite.modules.tracing import is_compiling


@dataclass(frozen=True)
class Execution:
    """The choices that change a network's speed and memory, but not what it computes."""

    precision: Precision = Precision()  # noqa: RUF009 (it is a tuple)
    memory_format: torch.memory_format = torch.contiguous_format
    recompute: bool = False  # whether the backward pass computes the activations again

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return the context in which layers compute in this precision."""
        if self.precision.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(device.type, self.precision.dtype)

    def in_format(self, x: Tensor) -> Tensor:
        """Return a B×C×H×W tensor in this memory format."""
        return x.contiguous(memory_format=self.memory_format)

    def as_output(self, x: Tensor) -> Tensor:
        """Return a head's output in float32 and channels first, however it was computed."""
        return (x if self.precision.dtype == torch.float32 else x.float()).contiguous()

    def run(self, module: nn.Module, *inputs: Any, by: Callable[..., Any] | None = None) -> Any:
        """Call `module`, or the function `by` that calls it, and checkpoint it if `recompute`."""
        function = by or module
        if not (self.recompute and torch.is_grad_enabled()):
            return function(*inputs)
        if is_compiling():  # a compiled graph updates buffers once anyway
            return checkpoint(function, *inputs, use_reentrant=False)
        contexts = nullcontext(), _SpareBuffers(module)
        return checkpoint(function, *inputs, use_reentrant=False, context_fn=lambda: contexts)


class _SpareBuffers:
    """A context that replaces the buffers by copies, so that recomputing does not update them.

    Each backward pass enters it again, and there may be one for each task.
    """

    def __init__(self, owner: nn.Module) -> None:
        self._owner = owner
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []

    def __enter__(self) -> None:
        modules = self._owner.modules()
        self._buffers = [(m, *named) for m in modules for named in m.named_buffers(recurse=False)]
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer)
