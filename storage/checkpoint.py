"""Reading a checkpoint without running any of its code, and without trusting a damaged one.

A checkpoint is Determined's folder. Its `state_dict.pth` has one more entry, RECORD_KEY, which
docs/files.md describes. That file is a model by itself, under any name.
"""

import pickle
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unite.settings.migrations import FORMAT_VERSION, upgrade_checkpoint
from unite.utils.atomic import replacing, save_whole
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

RECORD_KEY = "unite"
STATE, TRIAL_STATE = "state_dict.pth", "trial_state.pkl"

_COUNTERS = {"trial_id", "last_ckpt", "step_id", "last_val", "batches_trained", "epochs_trained"}


class Damaged(UserError):
    """A checkpoint's file is missing or corrupt. `how` says in what way."""

    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} {how}. Copy it again.")
        self.path, self.how = path, how

    def __reduce__(self) -> Any:
        return UserError, (str(self),)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's weights and its record: settings, step, scores and history."""

    path: Path
    weights: dict[str, Tensor]
    record: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return self.record["settings"]

    def save_model(self, path: Path) -> None:
        """Save the weights and the record as one file, without what only training needs."""
        state = {"models_state_dict": [self.weights], RECORD_KEY: self.record}
        with replacing(path) as partial:
            save_whole(lambda file: torch.save(state, file), partial)


def is_exported(path: Path) -> bool:
    return path.suffix.lower() in (".onnx", ".pt2") and path.is_file()


def read_checkpoint(place: Path) -> Checkpoint:
    """Read a checkpoint's folder or file. The optimiser's state is checked, but not loaded."""
    state = read_tensors(place if place.is_file() else place / STATE, mmap=True)
    record = read_record(state, str(place))
    return Checkpoint(place, state["models_state_dict"][0], record)


def read_without_weights(place: Path) -> Checkpoint:
    """Read only a checkpoint's record. Its weights are still checked for damage."""
    with suppress(OSError):
        status = (place if place.is_file() else place / STATE).stat()
        return _without_weights(place.resolve(), place, status.st_size, status.st_ctime_ns)
    return read_checkpoint(place)  # raises the right error for the file


@cached_for_the_call
def _without_weights(_real: Path, place: Path, *_version: int) -> Checkpoint:
    return Checkpoint(place, {}, read_checkpoint(place).record)


class _PlainUnpickler(pickle.Unpickler):
    """Reads only plain values, and so runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name}")


def check_resumable(folder: Path) -> int:
    """Return the checkpoint's step, or raise Damaged if a file that a resume reads is damaged."""
    step = read_without_weights(folder).record["step"]
    path = folder / TRIAL_STATE
    try:
        with path.open("rb") as file:
            counters = dict(_PlainUnpickler(file).load())
    except FileNotFoundError:
        raise Damaged(path, "is missing") from None
    except Exception:  # pickle raises many exception types for a damaged file
        raise Damaged(path, "is damaged, or holds more than numbers") from None
    if not counters.keys() >= _COUNTERS or counters["batches_trained"] != step:
        raise Damaged(path, "is damaged")
    return step


def read_record(state: Any, source: str) -> dict[str, Any]:
    """Return the record of a loaded state, after upgrading both to the current format in place."""
    if not isinstance(state, dict) or RECORD_KEY not in state:
        raise UserError(f"{source} was not written by unite. Give one of its runs or checkpoints.")
    version = state[RECORD_KEY]["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version}, and this unite reads up to {FORMAT_VERSION}. "
            "Upgrade unite."
        )
    upgrade_checkpoint(state[RECORD_KEY], state["models_state_dict"][0])
    return state[RECORD_KEY]


def read_tensors(path: Path, mmap: bool = False) -> Any:
    """Load a safetensors file, or a torch file that holds only tensors and plain values."""
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if _fails_its_checksums(path, (status := path.stat()).st_size, status.st_mtime_ns):
            raise Damaged(path, "is damaged: it fails its own checksums")
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=mmap)
    except Damaged:
        raise
    except FileNotFoundError:
        raise Damaged(path, "does not exist") from None
    except PermissionError:
        raise UserError(f"{path} may not be read. Make it readable.") from None
    except Exception as error:  # torch raises many exception types for a damaged file
        if isinstance(error, MemoryError | ImportError) or "allocate memory" in str(error):
            raise
        how = f"cannot be read as weights ({type(error).__name__}): it is damaged, or holds"
        raise Damaged(path, f"{how} more than tensors") from None


@cached_for_the_call
def _fails_its_checksums(path: Path, *_version: int) -> bool:
    """Return whether a torch file fails its zip checksums, which torch writes but never checks.

    A file without checksums passes: they are optional, and torch's legacy format has none.
    """
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None
