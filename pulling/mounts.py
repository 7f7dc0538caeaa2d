"""Turning the paths that a container saw into the paths of the same files on this machine."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from unite.settings.layers import flatten, nest
from unite.settings.schema import FOLDER, has

_WORKING_DIRECTORY = PurePosixPath("/run/determined/workdir")  # a relative mount starts there


def on_the_host(settings: Mapping[str, Any], mounts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return nested `settings` with each path mapped back through an experiment's bind_mounts."""
    values = flatten(settings)
    for key, value in values.items():
        if has(key, FOLDER) or key in ("MTL.WEIGHT_PER_TASK", "PLUGINS"):
            is_list = isinstance(value, list)
            values[key] = [_mapped(v, mounts) for v in value] if is_list else _mapped(value, mounts)
    return nest(values)


def _mapped(path: Any, mounts: Sequence[Mapping[str, Any]]) -> Any:
    if not isinstance(path, str):
        return path
    hosts = {_WORKING_DIRECTORY / mount["container_path"]: mount["host_path"] for mount in mounts}
    for inside in (PurePosixPath(path), *PurePosixPath(path).parents):  # the innermost mount first
        if inside in hosts:
            outside = str(hosts[inside] / PurePosixPath(path).relative_to(inside))
            # This may itself be a container with the same mounts, such as a Determined shell.
            return path if os.path.exists(path) and not os.path.exists(outside) else outside
    return path.removeprefix(f"{_WORKING_DIRECTORY}/")  # an uploaded file, as the experiment had it
