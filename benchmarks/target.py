"""The GPU's two targets: the R50V3P step against plain float32, and the wait for data."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.loader import files, training_samples
from benchmarks.models import BATCH, ON_GPU, REHEARSAL, own_step, plain_step
from benchmarks.timing import Rivals, Row, race
from unite.data.sampling.batches import TrainingBatches
from unite.data.sampling.samples import collate

_LEAST_GAIN, _MOST_WAITING = 3, 5
_WORKERS = 4  # as in the recipe


def target(rounds: int, nyud: Path | None) -> Iterator[Row]:
    """They are judged only on a GPU."""
    torch.backends.cudnn.benchmark = True
    rivals: Rivals = {
        "plain float32": partial(plain_step, "R50V3P"),
        "unite": partial(own_step, "R50V3P"),
    }
    plain, own = race(f"R50V3P step, batch {BATCH}", rivals, rounds)
    own.target = f"{_LEAST_GAIN}× or more"
    own.met = (own.ratio or 0) >= _LEAST_GAIN if ON_GPU else None
    yield from (plain, own)
    workers = min(os.cpu_count() or 1, _WORKERS)
    with files(nyud) as root:
        share = _waiting(root, workers, n_steps=5 if REHEARSAL else 100)
    row = Row(f"Waiting for {'NYUv2' if nyud else 'rooms'}", f"{workers} workers", share, "%")
    row.target, row.met = f"under {_MOST_WAITING}%", share < _MOST_WAITING if ON_GPU else None
    yield row


def _waiting(root: Path, workers: int, n_steps: int) -> float:
    """In percent. The loop waits for the device, so any wait for data is idle time.

    The first fifth is left out, since the workers get ahead while cuDNN tunes.
    """
    samples, step = training_samples(root), own_step("R50V3P")
    batches = TrainingBatches(len(samples), BATCH, seed=0)
    loader = iter(
        DataLoader(
            samples,
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=workers,
            pin_memory=ON_GPU,
        )
    )
    times = []
    for _ in range(n_steps):
        start = time.perf_counter()
        (batch,) = next(loader)
        loaded = time.perf_counter()
        step(batch)
        if ON_GPU:
            torch.cuda.synchronize()
        times.append((loaded - start, time.perf_counter() - start))
    waited, total = np.sum(times[n_steps // 5 :], axis=0)
    return float(100 * waited / total)
