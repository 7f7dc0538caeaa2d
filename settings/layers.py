"""Layers of settings: the values that one file or one command line gives."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from unite.settings.migrations import upgrade_settings
from unite.settings.schema import FOLDER, SCHEMA, TASK_SETTINGS, has, setting_of
from unite.settings.values import parse
from unite.utils import parts
from unite.utils.errors import UserError, unknown

AUTO = ["auto"]  # the value of MTL.TASKS that takes the tasks from the data's labels
PUBLISHED_WEIGHTS = ("DeepLab", "Seg", "Normal", "DeepLabV3", "DeepLabV3Plus")

_OPEN_SECTIONS = ("TASKS", "OPTIONS")  # plug-ins add keys to these sections
_SECTIONS = {*_OPEN_SECTIONS, *(key.partition(".")[0] for key in SCHEMA if "." in key)}


def is_path(entry: str) -> bool:
    """Return whether an entry of MTL.WEIGHT_PER_TASK is a path, and not a name of weights."""
    return entry not in ("", "random", "imagenet", *PUBLISHED_WEIGHTS) and entry[:3] != "hf:"


def is_on_master(entry: str) -> bool:
    """Return whether the path of a run stands for a trial or a checkpoint on a master."""
    return entry.startswith(("trial:", "checkpoint:"))


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as a file. A later layer overrides an earlier one."""

    values: Mapping[str, Any]  # nested, or with dotted keys
    source: str  # for error messages
    folder: Path | None = None  # what its relative paths start from
    stored: bool = False  # whether a run wrote it. It then lists every setting, chosen or not

    def parsed(self, strict: bool = False) -> dict[str, Any]:
        """Return the checked values under dotted keys, with absolute paths.

        An unknown option of a task or a part is refused only if `strict`. Else it is passed on as
        it is, since the plug-in that declares it may not have been imported yet.
        """
        written = flatten(self.values)
        values = {}
        if self.stored:  # what a run has stored must never make us import code
            written = upgrade_settings(written) | {"PLUGINS": []}
        for key, value in written.items():
            if value is None and (key in _SECTIONS or key.rpartition(".")[0] in _OPEN_SECTIONS):
                continue
            if setting := setting_of(key):
                values[key] = parse(setting.parser, value, key, self.source)
            elif not strict and key.partition(".")[0] in _OPEN_SECTIONS:
                values[key] = value
            else:
                raise UserError(f"{self.source}: {unknown('the setting', key, _candidates(key))}")
        if self.folder is not None:
            _make_absolute(values, self.folder)
        return values


def _make_absolute(values: dict[str, Any], folder: Path) -> None:
    for key, value in values.items():
        if has(key, FOLDER) and value and isinstance(value, str) and not is_on_master(value):
            values[key] = _absolute(folder, value)
    for i, entry in enumerate(values.get("MTL.WEIGHT_PER_TASK", [])):
        if is_path(entry) and os.path.exists(path := _absolute(folder, entry)):
            values["MTL.WEIGHT_PER_TASK"][i] = path  # else it is under MTL.WEIGHT_DIR
    for i, entry in enumerate(values.get("PLUGINS", [])):
        if entry.endswith(".py"):
            values["PLUGINS"][i] = _absolute(folder, entry)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not setting_of(f"{prefix}{key}"):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings with dotted keys as nested dicts."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        reduce(lambda outer, section: outer.setdefault(section, {}), sections, nested)[name] = value
    return nested


def plain(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as plain nested dicts, for JSON, YAML and checkpoints."""
    return nest(flatten(cfg))


def _candidates(key: str) -> list[str]:
    """Return the keys to suggest for an unknown one: those of the same name, or else all."""
    if key.startswith("TASKS."):
        return [
            f"TASKS.{key.split('.')[1]}.{name}" for name in (*TASK_SETTINGS, *parts.task_options())
        ]
    if key.startswith("OPTIONS."):
        declared = [
            f"OPTIONS.{n}.{o.name}" for n, part in parts.plugged_in().items() for o in part.options
        ]
        return declared or ["PLUGINS"]
    name = key.rpartition(".")[2].upper()
    return [known for known in SCHEMA if known.rpartition(".")[2] == name] or list(SCHEMA)


def _absolute(folder: Path, path: str) -> str:
    return os.path.realpath(folder / os.path.expanduser(path))
