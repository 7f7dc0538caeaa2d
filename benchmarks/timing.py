"""Timing rivals in turns, and the peak memory of each in a process of its own."""

import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from unite.modules.precision import capabilities
from unite.utils.devices import default_device
from unite.utils.memory import own_the_process, reuse_freed_memory

Work = Callable[[], object]
Rivals = Mapping[str, Callable[[], Work]]  # each sets its work up, and must pickle


@dataclass
class Row:
    measure: str
    variant: str
    value: float
    unit: str
    ratio: float | None = None  # the first variant's value over this one's
    peak_mb: float | None = None
    target: str = ""
    met: bool | None = None


def machine() -> str:
    on_gpu = default_device().type == "cuda"
    own = capabilities()
    cpu = [own.get("cpu_name", f"{platform.machine()} CPU")]
    cpu += [name for name in ("avx512_bf16", "avx512_vnni") if own.get(name)]
    device = torch.cuda.get_device_name() if on_gpu else ", ".join(cpu)
    return f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(work: Work) -> float:
    wait = torch.cuda.synchronize if default_device().type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def race(
    measure: str, rivals: Rivals, rounds: int, per: int = 1, memory: bool = False
) -> list[Row]:
    """After a round to warm up. A ratio is the median of the rounds' own, as a machine drifts."""
    works = {name: set_up() for name, set_up in rivals.items()}
    times = [[seconds(work) for work in works.values()] for _ in range(rounds + 1)][1:]
    del works
    return [
        Row(
            measure,
            name,
            1000 * statistics.median(turn[index] for turn in times) / per,
            "ms",
            statistics.median(turn[0] / turn[index] for turn in times),
            peak_megabytes(set_up, reuse=True) if memory else None,
        )
        for index, (name, set_up) in enumerate(rivals.items())
    ]


def peak_megabytes(set_up: Callable[[], Work], reuse: bool = False) -> float:
    """Of the set-up and one call: on a GPU its tensors, else resident memory beyond the imports.

    `reuse` tunes the allocator for speed, as the commands do unless they recompute.
    """
    torch.cuda.empty_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, set_up, reuse).result()


def _peak(set_up: Callable[[], Work], reuse: bool) -> float:
    if reuse:
        own_the_process()
        reuse_freed_memory(default_device().type)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_peak()
    set_up()()
    on_gpu = default_device().type == "cuda"
    return (torch.cuda.max_memory_allocated() if on_gpu else _resident_peak() - before) / 1e6


def _resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
