"""The record of the parts that plug-ins have added, and importing the plug-ins' files.

A part is a trunk, a head, a fusion layer, a loss, a kind of task, a transform or a callback.
"""

import importlib
import importlib.util
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from zlib import crc32

from unite.utils.errors import UserError

TRUNK, HEAD, FUSION = "trunk", "head", "fusion layer"
LOSS, KIND, CALLBACK = "loss", "kind of task", "callback"
TRANSFORM = "transform"
ENTRY_POINTS = "unite.plugins"


@dataclass(frozen=True)
class Option:
    """One option of a part, which users set, and search over, like any other setting.

    The part's constructor gets it as a keyword argument, with its name in lower case.

    Args:
        name: The name in capitals. The setting is `OPTIONS.part.NAME`, or for a kind of task
            `TASKS.task.NAME`.
        default: The value if none is given. Its type is the option's: bool, int, float, str, or a
            list of one of those.
        meaning: A sentence that describes the option.
        minimum: The least value of a number.
        maximum: The greatest value of a number.
        choices: The values that a text may have. If it is empty, any text will do.
        overrides: For unite's own parts, the setting that applies where this option is not given.
        for_all: If false, `overrides` applies only to the task that has the name of its kind.
    """

    name: str
    default: Any = ""
    meaning: str = ""
    minimum: float = -math.inf
    maximum: float = math.inf
    choices: Sequence[str] = ()
    overrides: str = ""
    for_all: bool = True


@dataclass(frozen=True)
class Part:
    """A class that a plug-in has registered."""

    role: str  # TRUNK, HEAD and so on
    cls: Any
    source: str  # the plug-in's file or module. Empty if a script or a notebook defined the class

    @property
    def options(self) -> Sequence[Option]:
        return self.cls.options


PARTS: dict[str, Part] = {}  # by name
TASK_OPTIONS: dict[str, Option] = {}  # the options of all kinds of task, built-in too, by name


def source_of(cls: type) -> str:
    """Return what another process must import to get `cls`, or "" if it cannot import it."""
    module = sys.modules.get(cls.__module__)
    path = getattr(module, "__file__", None)
    if module is None or not path or cls.__module__ == "__main__":
        return ""
    return cls.__module__ if module.__package__ else str(Path(path).resolve())


def sources() -> list[str]:
    """Return the plug-ins that this process has imported."""
    return list(dict.fromkeys(part.source for part in PARTS.values() if part.source))


def load_plugins(names: Iterable[str]) -> None:
    """Import the installed plug-ins, and these files or modules, unless they are imported already.

    Raises:
        UserError: If one does not exist, or needs a package that is missing.
    """
    for name in (*_installed(), *names):
        try:
            if not name.endswith(".py"):
                importlib.import_module(name)
            elif name not in sources():
                _import_file(Path(name))
        except ImportError as error:
            raise UserError(
                f"PLUGINS: {name} cannot be imported ({error}). Give a path that ends in .py, or "
                "install what is missing."
            ) from None


@cache
def _installed() -> list[str]:
    return [entry.module for entry in metadata.entry_points(group=ENTRY_POINTS)]


def _import_file(path: Path) -> None:
    """Import a file under a unique module name, so that a user's `utils.py` hides no module."""
    name = f"unite_plugin_{crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"PLUGINS: {path} is not a file. Correct the path.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
