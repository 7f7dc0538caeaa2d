"""The feature cache as a folder: its size, its limit, and clearing it."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from appdirs import user_cache_dir

SUFFIX = ".safetensors"

_PROBES = f"*-{'[0-9a-f]' * 16}-*/probe{SUFFIX}"  # which tell our folders from a user's
_VIEWS = f"??/{'?' * 30}{SUFFIX}"


def cache_root(given: str | os.PathLike[str] = "") -> Path:
    return Path(given or Path(user_cache_dir("unite"), "features"))


def views_in(folder: Path) -> list[tuple[float, int, Path]]:
    """One model's files: when each was last used, its bytes and its path."""
    found = []
    for path in folder.glob(_VIEWS):
        with suppress(FileNotFoundError):  # another run removed it
            found.append(((status := path.stat()).st_mtime, status.st_size, path))
    return found


def describe(root: Path, clear: bool = False) -> dict[str, Any]:
    """What it holds, or with `clear` held. Only the cache's own files are removed."""
    models: dict[str, Any] = {}
    for probe in sorted(root.glob(_PROBES)):
        views = views_in(folder := probe.parent)
        used = max([probe.stat().st_mtime, *(own[0] for own in views)])
        models[folder.name] = {
            "views": len(views),
            "bytes": sum(own[1] for own in views),
            "last_used": time.strftime("%Y-%m-%d", time.localtime(used)),
        }
        for path in [*(own[2] for own in views), probe] if clear else ():
            path.unlink(missing_ok=True)
        for path in [*folder.glob("??"), folder] if clear else ():
            with suppress(OSError):
                path.rmdir()
    total = sum(own["bytes"] for own in models.values())
    return {"folder": str(root), "bytes": total, "cleared": clear, "models": models}


class SizeLimit:
    """Keeps the whole cache under `limit` bytes, by removing the views that have lain longest.

    It spares those that were used since it was made, or a run would chase its own tail.
    """

    def __init__(self, root: Path, limit: float) -> None:
        self._root, self._limit, self._since = root, limit, time.time() - 1
        self._held, self._unmeasured = 0, float("inf")
        self._oldest_last: list[tuple[float, int, Path]] = []

    def take(self, size: int) -> bool:
        """Whether there is room for so many more bytes."""
        if self._unmeasured > self._limit / 50:  # other runs write too
            views = [own for probe in self._root.glob(_PROBES) for own in views_in(probe.parent)]
            self._held, self._unmeasured = sum(own[1] for own in views), 0
            self._oldest_last = sorted(views, reverse=True)
        while self._held + size > self._limit >= size and self._oldest_last:
            _, freed, path = self._oldest_last.pop()
            with suppress(OSError):
                if path.stat().st_mtime < self._since:
                    path.unlink()
                    self._held -= freed
        if fits := self._held + size <= self._limit:
            self._held, self._unmeasured = self._held + size, self._unmeasured + size
        return fits


def as_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
