"""Downloading a trial's checkpoints into a run folder, each whole or not at all."""

import math
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from determined.common.api import errors
from determined.experimental import client

from unite.settings.mounts import Mounts, on_the_host
from unite.storage.checkpoint import RECORD_KEY, STATE, read_record, read_tensors
from unite.storage.run_folder import RunFolder
from unite.training.master import step_of
from unite.utils.atomic import PARTIAL, save_whole, sync
from unite.utils.errors import DISK_FULL, RunError, UserError
from unite.utils.logs import log
from unite.utils.progress import track

_ROUTES = {client.DownloadMode.DIRECT: "directly", client.DownloadMode.MASTER: "through the master"}


class Downloader:
    """A downloader tries the storage and then the master, and remembers which one worked.

    The SDK's own fallback knows only a few errors, such as missing credentials.
    """

    def __init__(self, mounts: Mounts, only_best_and_last: bool = False) -> None:
        self._mounts, self._only_best_and_last = mounts, only_best_and_last
        self._modes = list(_ROUTES)

    def download_new(
        self, trial: client.Trial, run: RunFolder, ranks: Mapping[int, float]
    ) -> tuple[int, list[str]]:
        """Download the checkpoints that the master still has and `run` lacks, the newest first.

        `ranks` has a number for each validated step, which is smaller for a better score.

        Returns:
            How many were downloaded, and the reasons for each one that could not be.
        """
        completed = client.CheckpointState.COMPLETED
        stored = [c for c in trial.list_checkpoints() if c.state == completed]
        if self._only_best_and_last and stored:  # the master keeps all until the experiment ends
            steps = sorted(map(step_of, stored), reverse=True)
            best = min(steps, key=lambda step: ranks.get(step, math.inf))
            stored = [c for c in stored if step_of(c) in (best, steps[0])]
        wanted = [c for c in stored if not (run.checkpoints / c.uuid).exists()]
        wanted.sort(key=step_of, reverse=True)
        n_downloaded, reasons = 0, []
        for checkpoint in track(wanted, f"trial {trial.id}", "checkpoint"):
            if not (failures := self._try_each_route(checkpoint, run)):
                n_downloaded += 1
                step = step_of(checkpoint)
                log.info("Trial %d: pulled the checkpoint of step %d.", trial.id, step)
            elif not _is_deleted_by_now(checkpoint):
                reasons.append("; ".join(failures))
        return n_downloaded, reasons

    def _try_each_route(self, checkpoint: client.Checkpoint, run: RunFolder) -> list[str]:
        """Download a checkpoint. Return nothing if that worked, and else each route's failure."""
        failures = []
        for mode in self._modes:
            try:
                _download(checkpoint, run, self._mounts, mode)
            except Exception as error:  # each cloud's library has errors of its own
                if any(f"[Errno {code}]" in f"{error} {error.__cause__}" for code in DISK_FULL):
                    raise RunError(
                        f"The disk of {run.path} is full. Make room, and give the same command."
                    ) from None
                cause = str(error) if isinstance(error, UserError) else type(error).__name__
                failures.append(f"{_ROUTES[mode]}: {cause}")
            else:
                # A storage that is out of reach may take minutes to fail each time.
                self._modes = sorted(self._modes, key=lambda other: other != mode)
                return []
        return failures


def _download(
    checkpoint: client.Checkpoint, run: RunFolder, mounts: Mounts, mode: client.DownloadMode
) -> None:
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=run.path) as staging:
        folder = Path(checkpoint.download(str(Path(staging, checkpoint.uuid)), mode))
        for path in (folder, *folder.rglob("*")):  # copies of read-only storage are read-only too
            path.chmod(path.stat().st_mode | 0o200)
        state = read_tensors(folder / STATE)
        settings = read_record(state, f"Checkpoint {checkpoint.uuid}")["settings"]
        if (mapped := on_the_host(settings, mounts)) != settings:
            state[RECORD_KEY]["settings"] = mapped
            save_whole(lambda file: torch.save(state, file), folder / STATE)
        for name in (STATE, "metadata.json"):
            sync(folder / name)
        run.checkpoints.mkdir(exist_ok=True)
        folder.rename(run.checkpoints / checkpoint.uuid)


def _is_deleted_by_now(checkpoint: client.Checkpoint) -> bool:
    """Ask again, since a master deletes most checkpoints when their experiment ends."""
    with suppress(errors.NotFoundException):
        checkpoint.reload()
    return checkpoint.state != client.CheckpointState.COMPLETED
