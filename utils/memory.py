"""Tuning the allocator for a CPU's large tensors. That cannot be undone, so only commands do it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_owned = False


def own_the_process() -> None:
    """Mark this process as started by unite, which lets the functions below take effect."""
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


def share_freed_memory() -> None:
    """Stop glibc from giving each new thread a heap of its own.

    GDAL's cache is filled by one thread after another, and would stay in each one's heap.
    """
    if _owned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
