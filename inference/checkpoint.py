"""Reading a checkpoint without running any of its code.

A checkpoint is Determined's folder. Its `state_dict.pth` has one more entry, RECORD_KEY, which
docs/files.md describes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unite.utils.errors import UserError

FORMAT_VERSION = 2
RECORD_KEY = "unite"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: dict[str, Tensor]
    record: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return self.record["settings"]


def read_checkpoint(folder: Path) -> Checkpoint:
    state = read_tensors(folder / "state_dict.pth", mmap=True)  # the optimiser's state stays unread
    record = read_record(state, str(folder))
    return Checkpoint(folder, state["models_state_dict"][0], record)


def read_record(state: Any, source: str) -> dict[str, Any]:
    if not isinstance(state, dict) or RECORD_KEY not in state:
        raise UserError(f"{source} was not written by unite. Give one of its runs or checkpoints.")
    version = state[RECORD_KEY]["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version}, and this unite reads up to {FORMAT_VERSION}. "
            "Upgrade unite."
        )
    return state[RECORD_KEY]


def read_tensors(path: Path, mmap: bool = False) -> Any:
    """A safetensors file, or a torch file that holds only tensors and plain values."""
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=mmap)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path, or copy the file again.") from None
    except PermissionError:
        raise UserError(f"{path} may not be read. Make it readable.") from None
    except Exception as error:  # torch raises a dozen kinds for a damaged file
        if isinstance(error, MemoryError | ImportError) or "allocate memory" in str(error):
            raise
        raise UserError(
            f"{path} cannot be read as weights ({type(error).__name__}): it is damaged, or holds "
            "more than tensors. Copy it again, or save a plain state dict."
        ) from None
