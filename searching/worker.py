"""A worker trains one trial after another, and asks at each validation whether to go on."""

import gc
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from unite.building.experiment import Overrides
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.utils.errors import Diverged, RunError, UserError
from unite.utils.isolation import isolated
from unite.utils.logs import file_log

# The kinds of message from a worker. SCORED is answered with a reason to stop, or "" to go on.
SCORED, ENDED, DIVERGED, FAILED, HALTED, DIED = range(6)


def serve(folder: Path, pipe: Connection) -> None:
    """Train each trial that arrives on the pipe, and answer with how it ended."""
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_outcome(pipe, folder, *pipe.recv()))
            gc.collect()


def _outcome(pipe: Connection, folder: Path, recipe: Path, run: Path) -> tuple[int, Any]:
    try:
        _train(pipe, folder, recipe, RunFolder(run))
        return ENDED, read_without_weights(find_checkpoint(run)).record["run"]["steps"]
    except RunError as error:  # only Diverged is the trial's fault; a full disk is not
        return DIVERGED if isinstance(error, Diverged) else HALTED, str(error)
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
