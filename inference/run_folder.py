"""The folder of a local run: its files, its lock and its checkpoints."""

import io
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from unite.settings.schema import RUN_SECTION
from unite.utils.errors import UserError
from unite.utils.whole_files import PARTIAL, write_text

_LOCK, _LOG = ".lock", "train.log"
_SAVED = ".saved"  # tells a run whose checkpoints were removed from one that never reached any
_UUID = "????????-????-????-????-????????????"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.json"
        self.details = path / "details.json"
        self.history = path / "history.jsonl"
        self.samples = path / "samples.png"
        self.log = path / _LOG
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Hold the folder for one run. A run that fails before its first step leaves nothing."""
        import fcntl  # Unix has it, and only training needs it

        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a new folder.")
        if resume and not self.path.exists():
            raise UserError(f"{self.path} does not exist. Correct --out, or leave out --resume.")
        if self._is_a_run():
            if not resume:
                raise UserError(
                    f"{self.path} holds an earlier run. Add --resume, or give --out a new folder."
                )
            if (self.path / _SAVED).exists() and not self.complete_checkpoints():
                raise UserError(
                    f"{self.checkpoints} no longer holds a checkpoint to resume from. "
                    "Put it back, or give --out a new folder."
                )
        elif self.path.exists() and not self._holds_only_an_aborted_start():
            raise UserError(f"{self.path} is not empty, and is no run. Give --out a new folder.")
        created = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("a")
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Change --out."
            ) from None
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # not inherited by loader workers
            except (BlockingIOError, PermissionError):
                raise UserError(
                    f"{self.path} is still being trained. Stop that run first."
                ) from None
            try:
                yield
            finally:
                if not self.config.exists():
                    self.log.unlink(missing_ok=True)
                    (self.path / _LOCK).unlink()
                    if created:
                        with suppress(OSError):
                            self.path.rmdir()

    def _is_a_run(self) -> bool:
        try:
            return bool(self.read_config())
        except UserError:
            return False

    def _holds_only_an_aborted_start(self) -> bool:
        names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(PARTIAL)}
        early = {_LOCK, _LOG, self.checkpoints.name, ".config.yaml.partial"}
        return not names or (_LOCK in names and names <= early and not self.complete_checkpoints())

    def read_config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, YAMLError, LookupError, TypeError):
            config = YAML(typ="safe", pure=True).load(self.config)
            if "overrides" in config[RUN_SECTION]:
                return config
        raise UserError(f"{self.config} is not as unite wrote it. Restore the file.")

    def write_config(self, config: Mapping[str, Any]) -> None:
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.representer.sort_base_mapping_type_on_output = False
        yaml.dump(json.loads(json.dumps(config)), text)  # a copy, so that YAML writes no aliases
        self.checkpoints.mkdir(exist_ok=True)
        write_text(self.config, text.getvalue())

    def complete_checkpoints(self) -> dict[int, Path]:
        """By step, oldest first. Determined writes metadata.json last."""
        return {step: folder for step, _, folder in self._saves()}

    def _saves(self) -> list[tuple[int, int, Path]]:
        """A step is saved twice if it was validated only after a resume. The later save counts."""
        steps = {folder: _step_of(folder) for folder in self._own_checkpoints()}
        return sorted(
            (step, (folder / "metadata.json").stat().st_mtime_ns, folder)
            for folder, step in steps.items()
            if step is not None
        )

    def _own_checkpoints(self) -> list[Path]:
        """A link, or a folder with another name, is the user's and is left alone."""
        return [path for path in self.checkpoints.glob(_UUID) if not path.is_symlink()]

    def ranked_checkpoints(self) -> list[Path]:
        """The validated ones, best first by the searcher's metric."""
        if not (self.config.exists() and self.history.exists()):
            return []
        run, complete = self.read_config()[RUN_SECTION], self.complete_checkpoints()
        sign = 1 if run["smaller_is_better"] else -1
        scored = [
            (sign * entry[run["metric"]], -entry["step"])
            for entry in map(json.loads, self.history.read_bytes().splitlines())
            if entry["kind"] == "validation" and entry.get(run["metric"]) is not None
        ]
        return [complete[-step] for _, step in sorted(scored) if -step in complete]

    def prune(self, keep_best: int) -> None:
        """Delete the checkpoints that are neither the latest nor among the best."""
        complete = [folder for _, _, folder in self._saves()]
        for folder in set(complete[:-1]) - set(self.ranked_checkpoints()[:keep_best]):
            (folder / "metadata.json").unlink()  # first, so that half a deletion is incomplete
            shutil.rmtree(folder)

    def discard_incomplete(self) -> None:
        for folder in self.path.glob(f"{PARTIAL}*"):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in self._own_checkpoints():
            if _step_of(folder) is None:
                shutil.rmtree(folder)

    def reset(self) -> None:
        """Remove what a run wrote before its first checkpoint."""
        self.discard_incomplete()
        shutil.rmtree(self.tensorboard, ignore_errors=True)
        for path in (self.metrics, self.details, self.history, self.samples, self.config):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.checkpoints.rmdir()

    def note_saved(self) -> None:
        (self.path / _SAVED).touch()


def _step_of(checkpoint: Path) -> int | None:
    """None if its save did not finish."""
    try:
        return json.loads((checkpoint / "metadata.json").read_bytes())["steps_completed"]
    except (FileNotFoundError, ValueError):
        return None


def find_checkpoint(path: Path, best: bool = False) -> Path:
    """`path` itself if it is a checkpoint; else that run's latest or best."""
    if (path / "state_dict.pth").is_file():
        return path
    if path.name == "state_dict.pth" and path.is_file():
        return path.parent
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give a run folder, or one checkpoint's folder.")
    run = RunFolder(path)
    complete = list(run.complete_checkpoints().values())
    if not complete:
        raise UserError(
            f"{path} holds no complete checkpoint. Give a run folder that has trained as far as "
            "one, or one checkpoint's folder."
        )
    if not best:
        return complete[-1]
    if ranked := run.ranked_checkpoints():
        return ranked[0]
    raise UserError(f"{path} has no validated checkpoint. Leave out --best.")
