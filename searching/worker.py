"""A process that trains one trial after another, and asks at each validation whether to go on."""

import gc
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from unite.building.experiment import Overrides
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.utils.devices import usable_gpus
from unite.utils.errors import RunError, UserError
from unite.utils.isolation import isolated
from unite.utils.logs import file_log
from unite.utils.memory import own_the_process
from unite.utils.slots import end_with_the_parent, start_alone

# What it says. The first is answered with a reason to stop, or an empty one.
SCORED, ENDED, DIVERGED, FAILED, HALTED, DIED = range(6)


class Worker:
    """Seat `seat` of `n_seats`: one of the GPUs in turn, and an even share of the cores."""

    def __init__(self, seat: int, n_seats: int, folder: Path) -> None:
        variables = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // n_seats, 1))}
        if n_gpus := usable_gpus():
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = listed.split(",") if listed else list(map(str, range(n_gpus)))
            variables["CUDA_VISIBLE_DEVICES"] = gpus[seat % n_gpus].strip()
        context = multiprocessing.get_context("spawn")
        self.seat, (self.pipe, theirs) = seat, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder))
        with theirs, patch.dict(os.environ, variables):
            start_alone(self._process)

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # which the next `receive` tells
            self.pipe.send(message)

    def receive(self) -> tuple[int, Any]:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return DIED, f"Its process ended with status {self._process.exitcode}."

    def end(self) -> None:
        """A trial that is under way saves first."""
        self._process.terminate()
        self.pipe.close()

    def join(self) -> None:
        self._process.join()


def _serve(pipe: Connection, folder: Path) -> None:
    os.setpgrp()  # Ctrl-C is for the search, which passes it on
    own_the_process()
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    with open(os.devnull, "w") as nowhere:  # each trial has its log
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_outcome(pipe, folder, *pipe.recv()))
            gc.collect()


def _outcome(pipe: Connection, folder: Path, recipe: Path, run: Path) -> tuple[int, Any]:
    try:
        _train(pipe, folder, recipe, RunFolder(run))
        return ENDED, read_without_weights(find_checkpoint(run)).record["run"]["steps"]
    except RunError as error:  # any other is no fault of the trial's, such as a full disk
        return DIVERGED if str(error).startswith("Training diverged") else HALTED, str(error)
    except UserError as error:
        return FAILED, str(error)
    except Exception as error:
        with suppress(OSError), RunFolder(run).log.open("a", encoding="utf-8") as file:
            traceback.print_exc(file=file)
        return FAILED, f"{type(error).__name__}: {error}"


@isolated()
def _train(pipe: Connection, folder: Path, recipe: Path, run: RunFolder) -> None:
    from unite.training import local_run

    def judge(curve: Sequence[Mapping[str, Any]]) -> str:
        with suppress(EOFError, ConnectionError):  # the search is stopping, and has signalled
            pipe.send((SCORED, curve))
            return pipe.recv()
        return "The search is stopping."

    with run.claim(resume=run.path.exists()), file_log(run.log):
        local_run.train(recipe, folder, run, Overrides(), judge=judge)
