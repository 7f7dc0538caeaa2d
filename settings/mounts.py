"""The paths in the settings as this machine sees them, and as a container with mounts does."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from unite.settings.layers import PUBLISHED_WEIGHTS, Layer, flatten, is_on_master, is_path, nest
from unite.settings.schema import FOLDER, has

Mounts = Sequence[Mapping[str, Any]]

_WORKING_DIRECTORY = PurePosixPath("/run/determined/workdir")  # a relative mount starts there


def on_the_host(settings: Mapping[str, Any], mounts: Mounts) -> dict[str, Any]:
    """Return nested `settings` with each path mapped back through an experiment's bind_mounts."""
    hosts = {_inside(mount): PurePosixPath(mount["host_path"]) for mount in mounts}

    def mapped(_: str, path: str) -> str:
        if outside := _moved(path, hosts):
            # This may itself be a container with the same mounts, such as a Determined shell.
            return path if os.path.exists(path) and not os.path.exists(outside) else outside
        return path.removeprefix(f"{_WORKING_DIRECTORY}/")  # uploaded, as the experiment had it

    return nest(_with_paths(settings, mapped))


def found_here(layer: Layer, mounts: Mounts) -> Layer:
    """Return the layer with the host's path in place of each container's path that is not here."""
    hosts = {
        _inside(mount): PurePosixPath(mount["host_path"])
        for mount in mounts
        if isinstance(mount, Mapping) and {"host_path", "container_path"} <= mount.keys()
    }

    def mapped(_: str, path: str) -> str:
        outside = _moved(path, hosts)
        return outside if os.path.exists(outside) and not os.path.exists(path) else path

    return replace(layer, values=_with_paths(layer.values, mapped)) if hosts else layer


def in_a_container(
    settings: Mapping[str, Any], mounts: Mounts = ()
) -> tuple[dict[str, Any], list[Mapping[str, Any]]]:
    """Return the settings, with dotted keys, and the bind_mounts by which a container finds paths.

    A path is mapped through `mounts` if one of them holds it. Any other gets a mount of its own,
    at the same path. Plug-ins get none, since they belong in the upload.
    """
    places = {_inside(mount): _inside(mount) for mount in mounts}
    places |= {PurePosixPath(os.path.realpath(m["host_path"])): _inside(m) for m in mounts}
    added: dict[str, Mapping[str, Any]] = {}
    entries = flatten(settings).get("MTL.WEIGHT_PER_TASK", [])

    def mapped(key: str, path: str) -> str:
        if key == "MTL.WEIGHT_DIR" and not any(map(_is_under_the_weights_folder, entries)):
            return ""
        if key == "PLUGINS" or not os.path.isabs(path):
            return path
        if inside := _moved(path, places):
            return inside
        if path not in added or key == "CACHE.DIR":
            read_only = key != "CACHE.DIR"
            added[path] = {"host_path": path, "container_path": path, "read_only": read_only}
        return path

    return _with_paths(settings, mapped), [*mounts, *added.values()]


def _is_under_the_weights_folder(entry: str) -> bool:
    is_relative = is_path(entry) and not (is_on_master(entry) or os.path.isabs(entry))
    return is_relative or entry in PUBLISHED_WEIGHTS


def _with_paths(settings: Mapping[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Return the settings with dotted keys, and `change(key, path)` in place of each path."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [changed(key, entry) for entry in value]
        return change(key, value) if isinstance(value, str) else value

    values = flatten(settings)
    return values | {
        key: changed(key, value)
        for key, value in values.items()
        if has(key, FOLDER) or key in ("MTL.WEIGHT_PER_TASK", "PLUGINS")
    }


def _inside(mount: Mapping[str, Any]) -> PurePosixPath:
    return _WORKING_DIRECTORY / mount["container_path"]


def _moved(path: str, places: Mapping[PurePosixPath, PurePosixPath]) -> str:
    """Return `path` under the new place of the innermost folder that holds it, or else ""."""
    for folder in (PurePosixPath(path), *PurePosixPath(path).parents):
        if folder in places:
            return str(places[folder] / PurePosixPath(path).relative_to(folder))
    return ""
