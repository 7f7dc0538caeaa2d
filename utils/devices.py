"""Which device does the work, and preparing it."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def default_device() -> torch.device:
    """This process's GPU if torch can use one, and else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def reuse_freed_memory() -> None:
    """On a CPU, stop glibc from returning large tensors' pages, only to fault them in again.

    That saves about a tenth of a training step, and leaves gaps that raise the peak memory.
    """
    if default_device().type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
