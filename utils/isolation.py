"""Restoring the caller's global state when a public function returns."""

import os
import random
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []


def cached_for_the_call(function: _Function) -> _Function:
    """Cache `function` until the public function returns, as files may change between calls."""
    _caches.append(cached := cache(function))
    return cast(_Function, cached)


def forget_cached() -> None:
    """Drop all that is cached for the call, as a long one must when its files have changed."""
    for cached in _caches:
        cached.cache_clear()


@contextmanager
def isolated() -> Iterator[None]:
    """Log to the console, and then restore the state that unite, Determined or torch change."""
    import numpy as np
    import torch

    from unite.utils.logs import console_log

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    variables = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    with warnings.catch_warnings(), torch.random.fork_rng(gpus), console_log(), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(forget_cached)
        try:
            yield
        finally:
            for name in os.environ.keys() - variables.keys():
                del os.environ[name]
            os.environ.update(variables)
            for number, handler in handlers.items():
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)


@cached_for_the_call
def memo(name: str) -> dict[Any, Any]:
    """Return the dict of this name, which keeps results until the public function returns."""
    return {}
