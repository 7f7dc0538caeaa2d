"""Several slots. On one machine, the calling process is the chief, and starts the others."""

import logging
import multiprocessing
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from unite.utils.devices import usable_gpus
from unite.utils.errors import RunError, UserError
from unite.utils.logs import console_log, log, quiet_log
from unite.utils.processes import Crashed, Died, Worker

_GRACE_SECONDS = 15
_NO_TIME_LIMIT = timedelta(days=365)  # a slot may work for days, while the others wait for it
T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    """One process's rank among the `size` processes that share the work."""

    rank: int = 0
    size: int = 1
    group: Any = None  # over gloo even on GPUs, so that a message waits for no device
    has_lost_one: Callable[[], bool] = lambda: False  # whether another slot is known to have failed

    def allgather(self, value: T) -> list[T]:
        """Return every slot's `value`, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T) -> T:
        """Return the chief's `value` on every slot."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def alone(self) -> "Slot":
        """Return this slot for work that it does not share."""
        return Slot(has_lost_one=self.has_lost_one)

    def barrier(self) -> None:
        """Wait until every slot has got here."""
        self.allgather(None)

    def logging_once(self) -> AbstractContextManager[None]:
        """Let only the chief log during a block in which all slots do the same."""
        return quiet_log() if self.rank else nullcontext()

    def check_others(self) -> None:
        """Raise an error if another slot has failed. `run_on_slots` then reports the cause."""
        if self.has_lost_one():
            raise RuntimeError("Another slot has failed.")


def run_on_slots(size: int, work: Callable[[Slot], T], in_step: bool = True) -> T:
    """Call `work`, which must be picklable, once on each slot, and return the chief's result.

    If any slot fails or is killed, all of them end.

    Args:
        size: The number of slots.
        work: What each slot does.
        in_step: Whether the slots exchange tensors in every step. If not, they may work alone for
            any time, and should call `Slot.check_others` now and then. Each then logs for itself,
            and they may be the processes of Determined's launcher, on any number of machines.
    """
    if not in_step and (n_launched := _n_launched()) > 1:
        if size == n_launched:
            with _launched() as slot:
                return work(slot)
        if size > 1:
            raise UserError(
                f"--slots is {size}, but the launcher has started {n_launched} processes. Give "
                f"--slots {n_launched}."
            )
        log.warning("Each of the launcher's processes works alone. Add --slots %d.", n_launched)
    if size == 1:
        return work(Slot())
    if 0 < usable_gpus() < size:
        raise UserError(
            f"--slots {size} needs as many GPUs, and there are {usable_gpus()}. "
            "Ask for fewer, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    with tempfile.TemporaryDirectory(prefix="unite-") as folder:
        meeting = Path(folder, "rendezvous").as_uri()
        workers = _Others(size, meeting, in_step, work)
        try:
            with _joined(0, size, meeting, in_step) as slot:
                if not in_step:
                    workers.stop_watching()
                try:
                    result = work(replace(slot, has_lost_one=workers.any_failed))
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

    def __init__(self, size: int, meeting: str, in_step: bool, work: Callable[[Slot], Any]) -> None:
        self._workers = [
            Worker(partial(_serve, rank, size, meeting, in_step, work), {"LOCAL_RANK": str(rank)})
            for rank in range(1, size)
        ]
        self._unwatched = threading.Event()
        self._has_ended = False
        threading.Thread(target=self._watch, daemon=True).start()

    def any_failed(self) -> bool:
        return any(worker.status for worker in self._workers)

    def stop_watching(self) -> None:
        self._unwatched.set()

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
        self.stop_watching()
        if not self._has_ended:
            self._has_ended = True
            for worker in self._workers:
                worker.kill()

    def _watch(self) -> None:
        """Exit if a slot has failed, since NCCL, unlike gloo, leaves the chief waiting for it."""
        while not self._unwatched.wait(1):
            if self.any_failed() and not self._unwatched.wait(_GRACE_SECONDS):
                failure = self.failure()
                log.error("Error: %s", failure)
                self.end()
                for worker in multiprocessing.active_children():
                    worker.kill()
                os._exit(2 if isinstance(failure, UserError) else 1)


def _serve(
    rank: int, size: int, meeting: str, in_step: bool, work: Callable[[Slot], Any], _: Connection
) -> None:
    if in_step:
        log.setLevel(logging.ERROR)
        log.addHandler(logging.NullHandler())
    with console_log(), _joined(rank, size, meeting, in_step) as slot:
        work(slot)


@contextmanager
def _joined(rank: int, size: int, meeting: str, in_step: bool) -> Iterator[Slot]:
    """Join the process group during the block, with this slot's GPU and share of the threads."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // size, 1))
    if on_gpus := usable_gpus():
        torch.cuda.set_device(rank)
    backend = "nccl" if on_gpus and in_step else "gloo"
    dist.init_process_group(backend, meeting, world_size=size, rank=rank)
    try:
        timeout = None if in_step else _NO_TIME_LIMIT
        yield Slot(rank, size, dist.new_group(backend="gloo", timeout=timeout))
    finally:
        torch.set_num_threads(threads)
        dist.destroy_process_group()


def _n_launched() -> int:
    """Return how many processes torchrun has started with this one. Determined launches by it."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1


@contextmanager
def _launched() -> Iterator[Slot]:
    """Join the launcher's other processes during the block. It ends them all if one fails."""
    if usable_gpus():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    try:
        yield Slot(dist.get_rank(), dist.get_world_size(), dist.new_group(timeout=_NO_TIME_LIMIT))
    finally:
        dist.destroy_process_group()
