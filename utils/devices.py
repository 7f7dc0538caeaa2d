"""Which device does the work, and preparing it."""

import os
import subprocess
import warnings
from functools import cache

import torch

from unite.utils.errors import UserError
from unite.utils.logs import log


def default_device() -> torch.device:
    """Return this process's GPU if torch can use one, and else the CPU."""
    if usable_gpus():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@cache
def usable_gpus() -> int:
    """Return how many GPUs torch can compute on. If it can use none of them, rank 0 warns once.

    torch also counts GPUs whose driver is too old for it, and calls a GPU available that it has
    no kernels for. So only a computation tells.
    """
    rank = int(os.environ.get("LOCAL_RANK", 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        counted = torch.cuda.device_count()
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if hidden or not (counted or _driver_version()):
            return 0
        try:
            torch.ones(1, device=f"cuda:{rank % max(counted, 1)}").add(1).item()
            return counted
        except (RuntimeError, AssertionError) as error:  # the latter from a torch without CUDA
            reason = str(error)
    if not rank:
        log.warning(
            "This runs on the CPU, since torch %s (%s) cannot use the GPU with NVIDIA driver %s: "
            "%s. Update the driver, or install a torch that is built for this driver and card.",
            torch.__version__,
            f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA",
            _driver_version() or "of unknown version",
            reason.strip().partition("\n")[0].partition(". ")[0],
        )
    return 0


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return ""


def chosen_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name` after checking that it works, or for None the default device."""
    try:
        return default_device() if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"device {name!r} cannot be used ({error}). Leave it out.") from None
