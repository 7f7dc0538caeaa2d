"""Read something of each of many files, in several processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from unite.utils.progress import track

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 16


def read_each(
    read: Callable[[Item], Result], items: Sequence[Item], label: str, chunk: int = 64
) -> Iterator[Result]:
    """Yield `read` of each item, and show the progress. A process takes `chunk` items at a time."""
    # Processes, since a small image's time is spent in Python, which threads cannot share.
    loader: Any = DataLoader(
        items,  # type: ignore[arg-type]
        chunk,
        num_workers=min(os.cpu_count() or 1, _MOST_WORKERS, len(items) // (2 * chunk)),
        collate_fn=partial(_read_chunk, read),
        generator=torch.Generator(),  # so that it draws nothing from the run's
    )
    results = (result for of_chunk in loader for result in of_chunk)
    for _, result in zip(track(items, label, "image"), results, strict=True):
        yield result


def _read_chunk(read: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(read, items))
