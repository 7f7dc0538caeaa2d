"""Fetching the model that `trial:NUMBER` or `checkpoint:UUID` names from a master's storage."""

import fcntl
import re
import tempfile
from pathlib import Path

from appdirs import user_cache_dir
from determined.experimental import client

from unite.storage.checkpoint import read_checkpoint
from unite.training.master import ENDED_TRIAL, first_request, master_address, step_of
from unite.utils.atomic import PARTIAL
from unite.utils.errors import DISK_FULL, RunError, TemporaryError, UserError
from unite.utils.isolation import cached_for_the_call
from unite.utils.logs import log

_NAME = re.compile(r"trial:(\d{1,9})|checkpoint:([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_WHERE_LISTED = "`det experiment list-trials` and `list-checkpoints` show an experiment's."


@cached_for_the_call
def fetch_model(name: str) -> Path:
    """Return a file in the user's cache that holds the model, and download it if it is not there.

    The master is the one that `det` would use. In a container, that is the trial's own.

    Raises:
        UserError: If the master, the trial, the checkpoint or its storage cannot be had.
    """
    if not (match := _NAME.fullmatch(name)):
        raise UserError(f"{name} is neither trial:NUMBER nor checkpoint:UUID. {_WHERE_LISTED}")
    uuid = match[2] or _last_checkpoint(int(match[1]))
    model = Path(user_cache_dir("unite"), "checkpoints", f"{uuid}.pth")
    try:
        model.parent.mkdir(parents=True, exist_ok=True)
        with (model.parent / ".lock").open("a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # the other slots wait for the one that downloads
            if not model.is_file():
                _download(uuid, model)
    except OSError as error:
        raise RunError(
            f"Cannot store {name} in {model.parent}: {error.strerror}. Set the variable "
            "XDG_CACHE_HOME to a folder that may be written to, and has room."
        ) from None
    return model


def _last_checkpoint(number: int) -> str:
    """Return the UUID of a trial's last checkpoint. All slots must get the same one."""
    with first_request(master_address(None), f"trial {number}", _WHERE_LISTED) as master:
        trial = master.get_trial(number)
        checkpoints = trial.list_checkpoints()
    if trial.state not in ENDED_TRIAL:
        raise UserError(f"Trial {number} has not ended. Wait for it, or give checkpoint:UUID.")
    if not checkpoints:
        raise UserError(f"Trial {number} has saved no checkpoint. Give another trial.")
    return max(checkpoints, key=lambda c: (step_of(c), c.report_time or "")).uuid


def _download(uuid: str, model: Path) -> None:
    with first_request(master_address(None), f"checkpoint {uuid}", _WHERE_LISTED) as master:
        checkpoint = master.get_checkpoint(uuid)
    if checkpoint.state != client.CheckpointState.COMPLETED:
        raise UserError(
            f"The master has deleted checkpoint {uuid}, or some of its files. Give one that "
            "`det experiment list-checkpoints` shows as COMPLETED, or a run that you have pulled."
        )
    log.info("Fetching checkpoint %s, of step %d.", uuid, step_of(checkpoint))
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=model.parent) as staging:
        try:
            folder = checkpoint.download(str(Path(staging, uuid)))
        except Exception as error:  # each cloud's library has errors of its own
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise
            raise TemporaryError(
                f"Checkpoint {uuid} cannot be fetched from the checkpoint storage, directly or "
                f"through the master ({type(error).__name__}). Give this machine access to that "
                "storage, or train on the cluster."
            ) from None
        read_checkpoint(Path(folder)).save_model(model)
