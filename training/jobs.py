"""Run several jobs, a few at a time, each in a process of its own."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from unite.utils.errors import RunError, UserError
from unite.utils.processes import Worker, share_of_the_machine
from unite.utils.stop_signal import catching_signals

log = logging.getLogger("unite")


class _Job(NamedTuple):
    name: str
    worker: Worker
    started: float


def run_jobs(jobs: Mapping[str, Callable[[], Any]], at_once: int) -> None:
    """Call each of the named functions. A failure or a signal stops them all."""
    waiting, running = list(jobs), dict[int, _Job]()  # by seat
    with catching_signals() as stop:
        try:
            while waiting or running:
                for seat in sorted(set(range(at_once)) - set(running))[: len(waiting)]:
                    name = waiting.pop(0)
                    log.info("Starting %s, which logs to its folder. %d wait.", name, len(waiting))
                    variables = share_of_the_machine(seat, at_once)
                    worker = Worker(partial(_call, jobs[name]), variables, quiet=True)
                    running[seat] = _Job(name, worker, time.monotonic())
                ended = wait([job.worker.pipe for job in running.values()], timeout=0.2)
                if stop.received:
                    raise RunError("Stopped by a signal. Give the same command to go on.")
                for seat in [seat for seat, job in running.items() if job.worker.pipe in ended]:
                    _finish(running.pop(seat))
        finally:
            for job in running.values():
                job.worker.stop()
            for job in running.values():
                job.worker.join()


def _call(function: Callable[[], Any], _: Connection) -> None:
    function()


def _finish(job: _Job) -> None:
    error = job.worker.receive().error
    job.worker.join()
    if error:
        raise (UserError if isinstance(error, UserError) else RunError)(f"{job.name}: {error}")
    log.info("%s took %.1f minutes.", job.name, (time.monotonic() - job.started) / 60)
