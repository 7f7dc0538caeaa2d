"""Pulling a whole experiment: a run folder for a single trial, or a search's folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unite.pulling.checkpoints import Downloader
from unite.pulling.search import write_search
from unite.pulling.trial import PulledTrial, pull_trial
from unite.searching.outcome import folder_name
from unite.settings.loop import read_loop_config
from unite.storage.run_folder import PULLED, RunFolder
from unite.training.master import first_request, later_requests, master_address
from unite.utils.atomic import PARTIAL, write_text
from unite.utils.errors import UserError
from unite.utils.locks import locked
from unite.utils.logs import log

_LOCK = ".lock"


def pull_experiment(number: int, out: Path, master: str | None) -> dict[str, Any]:
    """Bring `out` up to date with the experiment. `unite.pull` describes the result."""
    origin = {"master": (address := master_address(master)), "experiment": number}
    where_listed = "`det experiment list` shows the numbers."
    with first_request(address, f"experiment {number}", where_listed) as session:
        experiment = session.get_experiment(number)
    with later_requests(address):
        config = experiment.config or {}
        read_loop_config(config, f"Experiment {number} is not one of unite's")
        is_search = config["searcher"]["name"] != "single"
        downloader = Downloader(config.get("bind_mounts") or [])
        with _claimed(out, origin):
            trials, pulled = experiment.list_trials(), list[PulledTrial]()
            for trial in trials:
                log.info("Pulling trial %d, %d of %d.", trial.id, len(pulled) + 1, len(trials))
                run = RunFolder(out / folder_name(trial.id) if is_search else out)
                pulled.append(pull_trial(trial, config, run, origin, downloader))
            search = write_search(config, pulled, out) if is_search and pulled else None
    result = {
        "experiment": number,
        "state": experiment.state.name.lower() if experiment.state else "unknown",
        "progress": experiment.progress or 0,
        "new_checkpoints": sum(trial.n_new_checkpoints for trial in pulled),
        "trials": [
            {
                "trial": trial.number,
                "state": trial.state,
                "reason": trial.reason,
                "steps": trial.history[-1]["step"] if trial.history else 0,
                "checkpoint_step": trial.checkpoint.record["step"] if trial.checkpoint else None,
            }
            for trial in pulled
        ],
        "search": search,
    }
    if reasons := [reason for trial in pulled for reason in trial.failed_downloads]:
        raise UserError(unreachable(config["checkpoint_storage"], reasons), result)
    return result


def unreachable(storage: Mapping[str, Any], reasons: list[str]) -> str:
    """Return the message for checkpoints that could not be downloaded from `storage`."""
    if folder := storage.get("host_path") or storage.get("container_path"):
        place, remedy = folder, "Pull on a machine that can read that folder"
    else:
        place = f"the {storage['type']} storage {storage.get('bucket') or storage.get('container')}"
        remedy = "Give this machine the credentials for it"
    count = "One checkpoint" if len(reasons) == 1 else f"{len(reasons)} checkpoints"
    return (
        f"{count} could not be fetched from {place} ({reasons[0]}). "
        f"{remedy}, with the same command. Everything else has been pulled."
    )


@contextmanager
def _claimed(out: Path, origin: Mapping[str, Any]) -> Iterator[None]:
    """Hold `out`, which must be new, empty, or an earlier pull of the same experiment."""
    marker = out / PULLED
    if marker.is_file():
        if (earlier := json.loads(marker.read_bytes())) != origin:
            raise UserError(
                f"{out} holds experiment {earlier['experiment']} of {earlier['master']}. Give "
                "--out a new folder, or pull that experiment from that address."
            )
    elif any(not path.name.startswith((PARTIAL, _LOCK)) for path in out.glob("*")):
        raise UserError(f"{out} is not empty, and was not pulled. Give --out a new folder.")
    with locked(out / _LOCK, f"{out} is being pulled into. Wait for that command to end."):
        write_text(marker, json.dumps(origin))
        yield
