"""Several slots on this machine. The calling process is the chief, and starts the others."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist

from unite.utils.devices import usable_gpus
from unite.utils.errors import RunError, UserError
from unite.utils.memory import own_the_process

log = logging.getLogger("unite")

_GRACE_SECONDS = 15
T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    rank: int = 0
    size: int = 1
    group: Any = None  # over gloo even on GPUs, so that a message waits for no device

    def allgather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values


def run_on_slots(size: int, work: Callable[[Slot], T]) -> T:
    """Call `work`, which must pickle, once on each slot. Returns the chief's result.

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
        others = _Others(size, meeting, work)
        try:
            with _joined(0, size, meeting) as slot:
                try:
                    result = work(slot)
                except BaseException as error:
                    broken = isinstance(error, RuntimeError) and not isinstance(error, RunError)
                    cause = others.failure() if broken else None  # of a lost connection
                    others.end()
                    if cause:
                        raise cause from None
                    raise
            others.wait()
            return result
        finally:
            others.end()


class _Others:
    """The processes of ranks 1 and up."""

    def __init__(self, size: int, meeting: str, work: Callable[[Slot], Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._errors, errors = context.Pipe(duplex=False)
        self._processes: list[BaseProcess] = [
            context.Process(target=_serve, args=(rank, size, meeting, work, errors))
            for rank in range(1, size)
        ]
        for process in self._processes:
            start_alone(process)
        self._sender, self._ended = errors, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def wait(self) -> None:
        for process in self._processes:
            process.join(_GRACE_SECONDS)

    def failure(self) -> Exception | None:
        """Why another slot ended, if one did."""
        if self._errors.poll(2):
            return self._errors.recv()
        for rank, process in enumerate(self._processes, start=1):
            if process.exitcode:
                return RunError(f"Slot {rank} died (status {process.exitcode}), so all stopped.")
        return None

    def end(self) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        for process in self._processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid or 0, signal.SIGKILL)  # with its loader workers
            process.kill()
            process.join()

    def _watch(self) -> None:
        """NCCL, unlike gloo, leaves the chief waiting for a dead slot."""
        while not self._ended.wait(1):
            if any(p.exitcode for p in self._processes) and not self._ended.wait(_GRACE_SECONDS):
                failure = self.failure()
                log.error("Error: %s", failure)
                self.end()
                for worker in multiprocessing.active_children():
                    worker.kill()
                os._exit(2 if isinstance(failure, UserError) else 1)


def _serve(
    rank: int, size: int, meeting: str, work: Callable[[Slot], Any], errors: Connection
) -> None:
    os.setpgrp()
    own_the_process()
    os.environ["LOCAL_RANK"] = str(rank)
    multiprocessing.set_start_method(None, force=True)  # else each loader worker imports torch anew
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    log.setLevel(logging.ERROR)
    log.addHandler(logging.NullHandler())
    with _joined(rank, size, meeting) as slot:
        try:
            work(slot)
        except (UserError, RunError) as error:
            errors.send(error)
            raise SystemExit(1) from None


def start_alone(process: BaseProcess) -> None:
    """Without running the caller's script again in it."""
    with patch.multiple(sys.modules["__main__"], create=True, __spec__=None, __file__=None):
        process.start()


def end_with_the_parent() -> None:
    """For a thread of a process that leads its own group."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os.killpg(0, signal.SIGKILL)


@contextmanager
def _joined(rank: int, size: int, meeting: str) -> Iterator[Slot]:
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
