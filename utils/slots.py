"""Several slots on this machine. The calling process is the chief, and starts the others."""

import logging
import multiprocessing
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from unite.utils.devices import usable_gpus
from unite.utils.errors import RunError, UserError
from unite.utils.logs import log
from unite.utils.processes import Crashed, Died, Worker

_GRACE_SECONDS = 15
T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    """One process's rank among the `size` processes that share the work."""

    rank: int = 0
    size: int = 1
    group: Any = None  # over gloo even on GPUs, so that a message waits for no device

    def allgather(self, value: T) -> list[T]:
        """Return every slot's `value`, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values


def run_on_slots(size: int, work: Callable[[Slot], T]) -> T:
    """Call `work`, which must be picklable, once on each slot, and return the chief's result.

    If any slot fails or is killed, all of them end.
    """
    if size == 1:
        return work(Slot())
    if 0 < usable_gpus() < size:
        raise UserError(
            f"--slots {size} needs as many GPUs, and there are {usable_gpus()}. "
            "Ask for fewer, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    with tempfile.TemporaryDirectory(prefix="unite-") as folder:
        meeting = Path(folder, "rendezvous").as_uri()
        workers = _Others(size, meeting, work)
        try:
            with _joined(0, size, meeting) as slot:
                try:
                    result = work(slot)
                except BaseException as error:
                    broken = isinstance(error, RuntimeError) and not isinstance(error, RunError)
                    # A lost connection shows as a RuntimeError. Its cause is in another slot.
                    cause = workers.failure() if broken else None
                    workers.end()
                    if cause:
                        raise cause from None
                    raise
            workers.wait()
            return result
        finally:
            workers.end()


class _Others:
    """The processes of ranks 1 and up."""

    def __init__(self, size: int, meeting: str, work: Callable[[Slot], Any]) -> None:
        self._workers = [
            Worker(partial(_serve, rank, size, meeting, work), {"LOCAL_RANK": str(rank)})
            for rank in range(1, size)
        ]
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def wait(self) -> None:
        for worker in self._workers:
            worker.join(_GRACE_SECONDS)

    def failure(self) -> Exception | None:
        """Return why another slot ended, if one did. A known cause goes before a crash."""
        ended = wait([worker.pipe for worker in self._workers], timeout=2)
        errors = []
        for rank, worker in enumerate(self._workers, start=1):
            if worker.pipe in ended and (error := worker.receive().error):
                died = RunError(f"Slot {rank} died (status {worker.status}), so all stopped.")
                errors.append(died if isinstance(error, Died) else error)
        return min(errors, key=lambda error: isinstance(error, Crashed), default=None)

    def end(self) -> None:
        if not self._ended.is_set():
            self._ended.set()
            for worker in self._workers:
                worker.kill()

    def _watch(self) -> None:
        """Exit if a slot has failed, since NCCL, unlike gloo, leaves the chief waiting for it."""
        while not self._ended.wait(1):
            if any(w.status for w in self._workers) and not self._ended.wait(_GRACE_SECONDS):
                failure = self.failure()
                log.error("Error: %s", failure)
                self.end()
                for worker in multiprocessing.active_children():
                    worker.kill()
                os._exit(2 if isinstance(failure, UserError) else 1)


def _serve(rank: int, size: int, meeting: str, work: Callable[[Slot], Any], _: Connection) -> None:
    log.setLevel(logging.ERROR)
    log.addHandler(logging.NullHandler())
    with _joined(rank, size, meeting) as slot:
        work(slot)


@contextmanager
def _joined(rank: int, size: int, meeting: str) -> Iterator[Slot]:
    """Join the process group during the block, with this slot's GPU and share of the threads."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // size, 1))
    if on_gpus := usable_gpus():
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpus else "gloo", meeting, world_size=size, rank=rank)
    try:
        yield Slot(rank, size, dist.new_group(backend="gloo"))
    finally:
        torch.set_num_threads(threads)
        dist.destroy_process_group()
