"""Tuning the allocator for a CPU's large tensors. That cannot be undone, so only commands do it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_owned = False


def own_the_process() -> None:
    """Mark this process as started by unite, which lets `reuse_freed_memory` take effect."""
    global _owned
    _owned = True


def reuse_freed_memory(device_type: str = "cpu") -> None:
    """Stop glibc from returning large tensors' pages, only to fault them in again.

    That saves about a tenth of a training step, and leaves gaps that raise the peak memory.
    """
    if _owned and device_type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
