"""Which device does the work, and preparing it."""

import ctypes
import logging
import os
import platform
import subprocess
import warnings
from functools import cache

import torch

log = logging.getLogger("unite")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def default_device() -> torch.device:
    """This process's GPU if torch can use one, and else the CPU."""
    if usable_gpus():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@cache
def usable_gpus() -> int:
    """How many GPUs torch can compute on. If there are only others, the chief warns once.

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


def reuse_freed_memory() -> None:
    """On a CPU, stop glibc from returning large tensors' pages, only to fault them in again.

    That saves about a tenth of a training step, and leaves gaps that raise the peak memory.
    """
    if default_device().type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
