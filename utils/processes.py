"""The one way in which unite starts a worker process: for slots, searches and comparisons."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

import torch

from unite.utils import parts
from unite.utils.devices import usable_gpus
from unite.utils.errors import RunError, UserError
from unite.utils.memory import own_the_process


class Died(RunError):
    """A worker ended without sending a result, as when the system kills it."""


class Crashed(RunError):
    """A worker raised an error that unite does not know. The message holds its traceback."""


@dataclass(frozen=True)
class Ended:
    """A worker's last message: what its function returned or raised."""

    result: Any = None
    error: Exception | None = None


class Worker:
    """Calls `work(pipe)` in a new process, which has this one's plug-ins and ends with it.

    Args:
        work: A function that can be pickled. It may talk to `send` and `receive` through the pipe.
        variables: Environment variables for the process.
        quiet: Whether to drop what the process prints.
    """

    def __init__(
        self, work: Callable[[Connection], Any], variables: Mapping[str, str], quiet: bool = False
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        arguments = (pickle.dumps(work), far_end, parts.sources(), quiet)
        self._process = context.Process(target=_serve, args=arguments)
        with far_end, _starting(variables):
            self._process.start()

    @property
    def status(self) -> int | None:
        """The process's exit status, or None while it runs."""
        return self._process.exitcode

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the next `receive` reports it
            self.pipe.send(message)

    def receive(self) -> Any:
        """Wait for the next message. The last one is always an `Ended`."""
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Ended(error=Died(f"Its process ended with status {self.status}."))

    def stop(self) -> None:
        """Ask the process to end. A run that is under way saves first."""
        self._process.terminate()
        self.pipe.close()

    def kill(self) -> None:
        """End the process at once, with its data loaders' processes."""
        if self._process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def join(self, seconds: float | None = None) -> None:
        self._process.join(seconds)


def share_of_the_machine(seat: int, n_seats: int) -> dict[str, str]:
    """Return the variables that give one of several workers its GPU and its share of the cores."""
    variables = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // n_seats, 1))}
    if n_gpus := usable_gpus():
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = listed.split(",") if listed else list(map(str, range(n_gpus)))
        variables["CUDA_VISIBLE_DEVICES"] = gpus[seat % n_gpus].strip()
    return variables


def refuse_parts_of_this_process(settings: Mapping[str, Any]) -> None:
    """Refuse settings that name a part which no worker could import."""
    for name, part in parts.plugged_in().items():
        is_chosen = name in settings.values() or name in settings["MTL.TASKS"]
        is_chosen |= name in settings["LOSS.ACROSS_TASKS"]
        if is_chosen and not parts.source_of(part):
            raise UserError(
                f"The {part.role} {name!r} is defined in a script or a notebook, which other "
                "processes cannot import. Move it to a file of its own, and name that in PLUGINS."
            )


@contextmanager
def _starting(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the child's variables, and hide the caller's script so that the child cannot rerun it."""
    environment = dict(os.environ)
    script = sys.modules["__main__"]
    os.environ.update(variables)
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        for name in variables.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _serve(work: bytes, pipe: Connection, plugins: list[str], quiet: bool) -> None:
    os.setpgrp()  # Ctrl-C is for the parent, which passes it on
    own_the_process()
    multiprocessing.set_start_method(None, force=True)  # else each loader worker imports torch anew
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    if quiet:
        with open(os.devnull, "w") as nowhere:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(nowhere.fileno(), stream.fileno())
    try:
        parts.load_plugins(plugins)
        ended = Ended(result=pickle.loads(work)(pipe))
    except (UserError, RunError) as error:
        ended = Ended(error=error)
    except Exception as error:  # its class may not survive pickling, and its traceback would not
        ended = Ended(error=Crashed(f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
    with suppress(ConnectionError):
        pipe.send(ended)
    sys.exit(1 if ended.error else 0)


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os.killpg(0, signal.SIGKILL)
