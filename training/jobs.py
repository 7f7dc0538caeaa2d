"""Running several of unite's own commands, a few at a time."""

import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

import torch

from unite.utils.errors import RunError, UserError
from unite.utils.stop_signal import catching_signals

log = logging.getLogger("unite")


class _Job:
    def __init__(self, name: str, command: Sequence[str], threads: int) -> None:
        self.name, self.started = name, time.monotonic()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            stdout=self._output,
            stderr=self._output,
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        )

    def failure(self) -> Exception:
        self._output.seek(0)
        output = "\n" + self._output.read()
        _, found, reason = output.rstrip().rpartition("\nError: ")
        if not found:
            reason = f"It ended with status {self.process.returncode}.{output[-3000:]}"
        return (UserError if self.process.returncode == 2 else RunError)(f"{self.name}: {reason}")

    def end(self) -> None:
        self.process.terminate()  # on which a run saves
        self.process.wait()
        self._output.close()


def run_jobs(commands: Mapping[str, Sequence[str]], at_once: int) -> None:
    """They share the cores evenly. A failure or a signal stops them all."""
    threads = max(torch.get_num_threads() // at_once, 1)
    waiting, running = list(commands), list[_Job]()
    with catching_signals() as stop:
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    name = waiting.pop(0)
                    log.info(
                        "Starting %s, which logs to its folder; %d more to come.",
                        name,
                        len(waiting),
                    )
                    running.append(_Job(name, commands[name], threads))
                time.sleep(0.2)
                if stop.received:
                    raise RunError("Stopped by a signal. Give the same command to go on.")
                for job in [job for job in running if job.process.poll() is not None]:
                    if job.process.returncode:
                        raise job.failure()
                    log.info(
                        "%s took %.1f minutes.", job.name, (time.monotonic() - job.started) / 60
                    )
                    running.remove(job)
                    job.end()
        finally:
            for job in running:
                job.end()
