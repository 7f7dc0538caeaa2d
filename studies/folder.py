"""A study's folder: study.json, and which of the run folders there is the run that is wanted."""

import json
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.building.experiment import Experiment
from unite.data.splits.seen import scored_alike, training_difference
from unite.settings import migrations
from unite.settings.layers import flatten
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_config import settings_to_keep
from unite.storage.run_folder import PULLED, RunFolder
from unite.storage.selection import find_checkpoint
from unite.studies.identity import data_of, is_described_by
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.locks import locked
from unite.utils.logs import log
from unite.utils.text import as_line, to_json

FINISHED, DIVERGED, FAILED = "finished", "diverged", "failed"
WAITING, RUNNING, CANCELLED = "waiting", "running", "cancelled"


class StudyFolder:
    """The folder of a study's runs. Nothing is written to it before `begin`.

    `runs` has the `key`, `state` and `reason` of every run that a study here has had, by name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._file = self.path / "study.json"
        self._content: dict[str, Any] = {"runs": {}}
        if self._file.exists():
            self._content = self._read()
        self.runs: dict[str, dict[str, Any]] = self._content["runs"]
        self._earlier = {name: dict(entry) for name, entry in self.runs.items()}
        self._named: set[str] = set()

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            content = json.loads(self._file.read_bytes())
            if all({"key", "state", "reason"} <= run.keys() for run in content["runs"].values()):
                return content
        raise UserError(
            f"{self._file} is damaged. Restore it, or delete it. The runs are then known by their "
            "settings and data, and no longer by their plug-ins' code."
        )

    def locked(self) -> AbstractContextManager[None]:
        """Keep other commands out of the folder during the block."""
        message = f"{self.path} is in use by another `unite compare`. Stop that one first."
        return locked(self.path / ".study-lock", message)

    def begin(self, table: Mapping[str, Any]) -> None:
        """Write study.json, with the `seeds`, `against`, `single` and `rows` that it shows."""
        self._content = {**table, **{k: v for k, v in self._content.items() if k not in table}}
        self._write()

    def note(self, name: str, state: str, reason: str = "") -> None:
        """Record the state of a run in study.json."""
        self.runs[name] |= {"state": state, "reason": reason}
        self._write()

    def has_ended(self, name: str) -> bool:
        """Return whether a run has finished, or has diverged, as it would again."""
        state = self.runs[name]["state"]
        return state == DIVERGED or (state == FINISHED and bool(self._saved_run(name)))

    def make_room(self, name: str, origin: Mapping[str, Any] | None = None) -> None:
        """Rename a run's folder if it holds a try that was made in another place.

        `origin` is the master and the experiment of the new try, or None for this machine.
        """
        marker = (place := self.path / name) / PULLED
        earlier = json.loads(marker.read_bytes()) if marker.is_file() else None
        if place.exists() and earlier != origin:
            names = (self.path / f"{name}.earlier-{number}" for number in count(1))
            place.rename(next(path for path in names if not path.exists()))

    def _write(self) -> None:
        write_text(self._file, f"{to_json(self._content, indent=2)}\n")

    def settings_as_begun(self, cfg: CfgNode) -> dict[str, Any]:
        """Return the settings that keep new runs like those of a comparison from before studies."""
        if not self._file.exists() and (run := self._saved_run(f"{cfg.MTL.TASKS[0]}-0")):
            config = flatten(run.read_config())
            kept = migrations.settings_to_compare_with(config, flatten(cfg))
            self._content["kept"] = kept | {"MODEL.SHORTCUT": config["MODEL.SHORTCUT"]}
        kept = _without_plugins(self._content.get("kept", {}))
        if changed := {k: v for k, v in kept.items() if k != "MODEL.SHORTCUT"}:
            log.info("New runs keep what this comparison began with: %s.", as_line(changed))
        return kept

    def settings_kept_by(self, name: str, cfg: CfgNode) -> dict[str, Any]:
        """Return the settings that an earlier release's run keeps, though its recipe has moved."""
        if name not in self._earlier and (run := self._saved_run(name)):
            kept = settings_to_keep(run, cfg)
            if any(entry.endswith("-first") for entry in kept.get("MTL.WEIGHT_PER_TASK", [])):
                del kept["MTL.WEIGHT_PER_TASK"]  # which came from --pretrain, not from the recipe
            return kept
        return _without_plugins(self._earlier.get(name, {}).get("kept", {}))

    def _saved_run(self, name: str) -> RunFolder | None:
        return run if (run := RunFolder(self.path / name)).saves() else None

    def name_run(
        self,
        key: str,
        wanted: str,
        experiment: Experiment,
        kept: Mapping[str, Any],
        code: Collection[str],
    ) -> str:
        """Return the name of the folder that holds this run, or else of one that is free for it.

        `kept` is what `settings_kept_by` gave for the name that is `wanted`, and `code` names the
        plug-ins' parts that the run uses.
        """
        names = [wanted, f"{wanted}-{key[:6]}", f"{wanted}-{key}"]
        known = [name for name, entry in self._earlier.items() if entry["key"] == key]
        entry: dict[str, Any] = {"key": key, "state": WAITING, "reason": ""}
        for name in (*known, *(name for name in reversed(names) if name not in self._earlier)):
            if name not in self._named and self._holds(name, experiment):
                if name not in known and code:
                    log.warning(
                        "%s is taken to have been trained with today's code of %s. If it was not, "
                        "move it elsewhere.",
                        *(self.path / name, " and ".join(code)),
                    )
                entry = self._earlier.get(name, entry) | ({"kept": dict(kept)} if kept else {})
                break
        else:
            free = [n for n in names if n not in self._named and not self._is_occupied(n)]
            if not free:
                raise UserError(f"{self.path / names[-1]} holds another run. Move it elsewhere.")
            name = free[0]
        self._named.add(name)
        self.runs[name] = entry
        return name

    def _is_occupied(self, name: str) -> bool:
        run = RunFolder(self.path / name)
        return run.path.exists() and (run.path.is_file() or not run.holds_only_an_aborted_start())

    def _holds(self, name: str, experiment: Experiment) -> bool:
        """Return whether a folder holds this run, as far as its own files tell.

        They do not tell the plug-ins' code. For that, and for pulled runs, there is the key.
        """
        run, has_key = RunFolder(self.path / name), name in self._earlier
        if (run.path / PULLED).exists():
            return has_key
        if not (run.config.exists() or run.saves()):
            return False
        config = run.read_config()
        if not is_described_by(experiment, config):  # which `unite train --resume` can change
            return False
        if has_key:
            return True
        if self._starts(flatten(config)) != self._starts(flatten(experiment.cfg)):
            return False
        if not run.saves():
            return True
        record, data = (
            read_without_weights(find_checkpoint(run.path)).record,
            data_of(experiment.cfg),
        )
        if training_difference(record, data).differs:
            return False
        has_steps_left = (
            record["step"] < record["run"]["steps"] and not experiment.cfg.TRAIN.PATIENCE
        )
        if has_steps_left or not record["metrics"] or scored_alike(record, data):
            return True
        return migrations.counts_the_same_images(record, data["validation_set"])

    def _starts(self, values: Mapping[str, Any]) -> list[str]:
        """Return a run's starting weights. A run in this folder is named as if it had not moved."""
        entries = [*values["MTL.WEIGHT_PER_TASK"], values.get("TRAIN.START_FROM", "")]
        return [name if (name := Path(entry).name) in self._named else entry for entry in entries]


def _without_plugins(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out PLUGINS, since what a folder has stored must never make us import code."""
    return {key: value for key, value in settings.items() if key != "PLUGINS"}
