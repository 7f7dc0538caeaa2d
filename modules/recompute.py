"""Activation checkpointing that leaves batch-norm statistics as one pass would."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from unite.modules.tracing import is_compiling


def recomputed(owner: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` now, and again in the backward pass. `owner` holds the modules it uses."""
    if is_compiling():  # a compiled graph updates buffers once anyway
        return checkpoint(function, *inputs, use_reentrant=False)
    return checkpoint(
        function, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _aside(owner))
    )


@contextmanager
def _aside(owner: nn.Module) -> Iterator[None]:
    """Replace the buffers by copies meanwhile, so that the second pass does not update them."""
    buffers = [(m, *named) for m in owner.modules() for named in m.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
