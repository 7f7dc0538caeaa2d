"""Telling the files that `predict` wrote from a user's own, so that only those are passed over."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from unite.utils.atomic import write_text

PREVIEWS = "preview"

_LIST = ".unite-predictions.json"  # in the folder of predictions: each file's size, by its path
_FIRST_TASKS = {"seg": ".png", "normal": ".npy", "depth": ".npy"}  # before there was that list


def note_written(out: Path, files: Iterable[Path]) -> None:
    sizes = {path.relative_to(out).as_posix(): path.stat().st_size for path in files}
    if sizes:
        write_text(out / _LIST, json.dumps(_listed(out) | sizes))


def _listed(folder: Path) -> dict[str, int]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _LIST).read_bytes()))
    return {}


class WrittenFiles:
    def __init__(self) -> None:
        self._folders: dict[Path, tuple[dict[str, int], bool]] = {}

    def __contains__(self, path: Path) -> bool:
        for folder in path.parents:
            if folder not in self._folders:
                self._folders[folder] = _listed(folder), (folder / PREVIEWS).is_dir()
            listed, has_previews = self._folders[folder]
            if listed or has_previews:
                name = path.relative_to(folder)
                if (size := listed.get(name.as_posix())) is not None:
                    return path.exists() and size == path.stat().st_size
                if has_previews and _is_of_the_first_release(folder, name):
                    return True
        return False


def _is_of_the_first_release(out: Path, name: Path) -> bool:
    """A preview and a task's file, which only come together."""
    part, *rest = name.with_suffix("").parts
    files = {key: out.joinpath(key, "/".join(rest) + end) for key, end in _FIRST_TASKS.items()}
    preview = out.joinpath(PREVIEWS, "/".join(rest) + ".png")
    fitting = out / name == files.get(part, preview)
    return fitting and preview.is_file() and any(map(Path.is_file, files.values()))
