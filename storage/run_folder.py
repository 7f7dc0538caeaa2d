"""The folder of a local run: its files, its lock and its checkpoints."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import lru_cache
from math import isnan
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from unite.settings.schema import RUN_SECTION
from unite.utils.atomic import PARTIAL, write_text
from unite.utils.errors import UserError
from unite.utils.locks import locked
from unite.utils.text import to_json
from unite.utils.yaml_files import MAX_CHARACTERS, load_yaml, to_yaml

_LOCK, _LOG = ".lock", "train.log"
PLAN = "plan.yaml"  # the experiment file of a run that unite planned from its data
_SAVED = ".saved"  # marks a run that has saved a checkpoint, even if that was removed later
PULLED = ".pulled.json"  # marks a folder that `unite pull` fills
_UUID = "????????-????-????-????-????????????"


class RunFolder:
    """The paths of a run's files, and the operations on them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.plan = path / PLAN
        self.metrics = path / "metrics.json"
        self.details = path / "details.json"
        self.history = path / "history.jsonl"
        self.listing = path / "checkpoints.txt"
        self.samples = path / "samples.png"
        self.log = path / _LOG
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Lock the folder for one run. A run that fails before its first step leaves nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a new folder.")
        if resume and not self.path.exists():
            raise UserError(f"{self.path} does not exist. Correct --out, or leave out --resume.")
        if (self.path / PULLED).exists():
            raise UserError(
                f"{self.path} was pulled from a master, so it cannot be trained here. Use det "
                "experiment continue there, or give it to --from, and --out a new folder."
            )
        if self._is_a_run():
            if not resume:
                raise UserError(
                    f"{self.path} holds an earlier run. Add --resume, or give --out a new folder."
                )
        elif self.path.exists() and not self.holds_only_an_aborted_start():
            raise UserError(f"{self.path} is not empty, and is no run. Give --out a new folder.")
        created = not self.path.exists()
        with locked(self.path / _LOCK, f"{self.path} is still being trained. Stop that run first."):
            try:
                yield
            finally:
                if not (self.config.exists() or self.has_saved()):
                    self.reset()
                    self.log.unlink(missing_ok=True)
                    self.plan.unlink(missing_ok=True)
                    (self.path / _LOCK).unlink()
                    if created:
                        with suppress(OSError):
                            self.path.rmdir()

    def _is_a_run(self) -> bool:
        """Return whether the folder holds a run, even one whose config.yaml is damaged."""
        with suppress(UserError):
            return bool(self.read_config())
        return self.has_saved() or bool(self.saves())

    def has_begun(self) -> bool:
        """Return whether training has begun here, which tells a run from a data set's folder."""
        return self.config.is_file() and self.checkpoints.is_dir()

    def has_saved(self) -> bool:
        """Return whether the run has ever saved a checkpoint."""
        return (self.path / _SAVED).exists()

    def holds_only_an_aborted_start(self) -> bool:
        """Return whether the folder is empty, but for what a run writes before its first step."""
        names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(PARTIAL)}
        early = {_LOCK, _LOG, PLAN, self.checkpoints.name}
        return not names or (_LOCK in names and names <= early and not self.complete_checkpoints())

    def read_config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, YAMLError, LookupError, TypeError, AttributeError):
            config = deepcopy(_parsed(self.config.read_bytes()))
            # These keys are written last, so a truncated file lacks them.
            if {"overrides", "versions"} <= config[RUN_SECTION].keys():
                return config
        raise UserError(
            f"{self.config} is {'damaged' if self.config.exists() else 'missing'}. Restore it. "
            "Only --resume and --best need it: the checkpoints still predict, and start a new run "
            "as MTL.WEIGHT_PER_TASK."
        )

    def write_config(self, config: Mapping[str, Any]) -> None:
        self.checkpoints.mkdir(exist_ok=True)
        write_text(self.config, to_yaml(config))

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        write_text(self.history, "".join(f"{to_json(entry)}\n" for entry in history))

    def write_results(self, metrics: Mapping[str, Any], details: Mapping[str, Any]) -> None:
        """Write the last validation's metrics and details. If either is empty, remove its file."""
        for path, results in ((self.metrics, metrics), (self.details, details)):
            if results:
                write_text(path, f"{to_json(results, indent=2)}\n")
            else:
                path.unlink(missing_ok=True)

    def complete_checkpoints(self) -> dict[int, Path]:
        """Return the complete checkpoints by step, oldest first.

        A checkpoint is complete if it has metadata.json, which Determined writes last.
        """
        return dict(self.saves())

    def incomplete_checkpoints(self) -> list[Path]:
        return [folder for folder in self._own_checkpoints() if _step_of(folder) is None]

    def set_aside(self, folder: Path) -> None:
        """Rename a damaged checkpoint, so that the run ignores it and the user can delete it."""
        folder.rename(folder.with_name(f"damaged-{folder.name}"))

    def saves(self) -> list[tuple[int, Path]]:
        """Return the step and folder of every complete checkpoint, oldest first.

        A step is saved twice if it was validated only after a resume. The later save counts.
        """
        steps = {folder: _step_of(folder) for folder in self._own_checkpoints()}
        saves = [(step, folder) for folder, step in steps.items() if step is not None]
        return sorted(
            saves, key=lambda save: (save[0], (save[1] / "metadata.json").stat().st_mtime_ns)
        )

    def _own_checkpoints(self) -> list[Path]:
        """Return the folders named by a UUID. Links and other names belong to the user."""
        return [path for path in self.checkpoints.glob(_UUID) if not path.is_symlink()]

    def ranked_steps(self, history: Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the steps validated on the newest data, best first by the searcher's metric."""
        run = self.read_config()[RUN_SECTION]
        sign = 1 if run["smaller_is_better"] else -1
        scored = [entry for entry in history if entry["kind"] == "validation"]
        scored = [entry for entry in scored if not entry.get("outdated")] or scored
        scores: dict[int, Any] = {entry["step"]: entry.get(run["metric"]) for entry in scored}
        known = [step for step, score in scores.items() if score is not None and not isnan(score)]
        return sorted(known, key=lambda step: (sign * scores[step], -step))

    def prune(self, keep_best: int, history: Sequence[Mapping[str, Any]]) -> None:
        """Keep only the latest checkpoint, the best, and those that were scored on older data."""
        complete, saves = self.complete_checkpoints(), [folder for _, folder in self.saves()]
        best = [complete[step] for step in self.ranked_steps(history) if step in complete]
        unranked = (complete.get(entry["step"]) for entry in history if entry.get("outdated"))
        for folder in set(saves[:-1]) - {*best[:keep_best], *unranked}:
            (folder / "metadata.json").unlink()  # first, so a half-deleted one is incomplete
            shutil.rmtree(folder)

    def discard_incomplete(self) -> None:
        for folder in self.path.glob(f"{PARTIAL}*"):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in self.incomplete_checkpoints():
            shutil.rmtree(folder)

    def reset(self) -> None:
        """Remove what a run wrote before its first checkpoint."""
        self.discard_incomplete()
        shutil.rmtree(self.tensorboard, ignore_errors=True)
        for path in (
            self.metrics,
            self.details,
            self.history,
            self.samples,
            self.listing,
            self.config,
        ):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.checkpoints.rmdir()

    def note_saved(self) -> None:
        (self.path / _SAVED).touch()


def _step_of(checkpoint: Path) -> int | None:
    """Return a checkpoint's step, or None if its save did not finish."""
    try:
        return json.loads((checkpoint / "metadata.json").read_bytes())["steps_completed"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


@lru_cache(4)
def _parsed(content: bytes) -> Any:
    """Parse YAML, with a cache: a run reads its config at every save, and parsing takes 0.1 s."""
    # A run lists its class names, of which there may be thousands.
    return load_yaml(content.decode(), "A run's config.yaml", 10 * MAX_CHARACTERS)
