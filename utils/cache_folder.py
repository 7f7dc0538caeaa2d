"""The feature cache as a folder: its size, its limit, and clearing it."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from appdirs import user_cache_dir

from unite.utils.errors import UserError

SUFFIX = ".safetensors"

_PROBES = f"*-{'[0-9a-f]' * 16}-*/probe{SUFFIX}"  # a probe file marks a folder as the cache's
_VIEWS = f"??/{'?' * 30}{SUFFIX}"


def cache_root(folder: str | os.PathLike[str] = "") -> Path:
    """Return `folder`, or if it is empty, the default folder of the feature cache."""
    return Path(folder or Path(user_cache_dir("unite"), "features"))


def views_in(folder: Path) -> list[tuple[float, int, Path]]:
    """Return the time of last use, the bytes and the path of each cached view of one model."""
    views = []
    for path in folder.glob(_VIEWS):
        with suppress(FileNotFoundError):  # another run removed it
            views.append(((status := path.stat()).st_mtime, status.st_size, path))
    return views


def describe(root: Path, clear: bool = False) -> dict[str, Any]:
    """Return what the cache holds. With `clear`, then remove its files, and no other files."""
    try:
        models = _models(root, clear)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}. Check its permissions.") from None
    total = sum(model["bytes"] for model in models.values())
    return {"folder": str(root), "bytes": total, "cleared": clear, "models": models}


def _models(root: Path, clear: bool) -> dict[str, Any]:
    models: dict[str, Any] = {}
    for probe in sorted(root.glob(_PROBES)):
        views = views_in(folder := probe.parent)
        used = max([probe.stat().st_mtime, *(last_used for last_used, _, _ in views)])
        models[folder.name] = {
            "views": len(views),
            "bytes": sum(size for _, size, _ in views),
            "last_used": time.strftime("%Y-%m-%d", time.localtime(used)),
        }
        if clear:
            # The probe goes first, so that a run which is writing here puts it back.
            probe.unlink(missing_ok=True)
            for _, _, path in views_in(folder):
                path.unlink(missing_ok=True)
            for path in [*folder.glob("??"), folder]:
                with suppress(OSError):
                    path.rmdir()
    return models


class SizeLimit:
    """Keeps the whole cache under `limit` bytes, by removing the least recently used views.

    It keeps the views that were used since it was created. Otherwise a run would remove the views
    that it needs in its next epoch.
    """

    def __init__(self, root: Path, limit: float) -> None:
        self._root, self._limit = root, limit
        self._since = time.time() - 1
        self._held, self._unmeasured = 0, float("inf")
        self._oldest_last: list[tuple[float, int, Path]] = []

    def forget(self) -> None:
        """Measure the cache anew before the next view, since it has been cleared."""
        self._unmeasured = float("inf")

    def take(self, size: int) -> bool:
        """Reserve `size` bytes, removing old views if needed. Return whether there was room."""
        if self._unmeasured > self._limit / 50:  # other runs write too
            views = [view for probe in self._root.glob(_PROBES) for view in views_in(probe.parent)]
            self._held = sum(n_bytes for _, n_bytes, _ in views)
            self._unmeasured = 0
            self._oldest_last = sorted(views, reverse=True)
        while self._held + size > self._limit >= size and self._oldest_last:
            _, freed, path = self._oldest_last.pop()
            with suppress(OSError):
                if path.stat().st_mtime < self._since:
                    path.unlink()
                    self._held -= freed
        if fits := self._held + size <= self._limit:
            self._held += size
            self._unmeasured += size
        return fits


def as_size(count: float) -> str:
    """Format a number of bytes in GB or MB."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
