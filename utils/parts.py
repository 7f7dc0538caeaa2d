"""The table of parts, `register`, which fills it, and importing the plug-ins' files.

A part is a class that users choose by name, such as a head or a loss. Its base class states its
`role`. unite's own parts and those of plug-ins are registered in the same way.
"""

import importlib
import importlib.util
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from traceback import walk_tb
from typing import Any, TypeVar

from unite.utils.errors import UserError, unknown

TRUNK, HEAD, FUSION = "trunk", "head", "fusion layer"
LOSS, KIND, CALLBACK = "loss", "kind of task", "callback"
TRANSFORM, WEIGHTING, CROSS_TASK_LOSS = "transform", "weighting", "loss across tasks"
# The parts in these roles are known to `OPTIONS`, to `check_part` and to checkpoints by their name
# alone, so no two of them may have the same name. Any other role has its names to itself, and so
# have unite's own weightings: a plug-in's loss may well be called `geometric`.
TRAINING_ROLES = (TRUNK, HEAD, FUSION, KIND, LOSS, TRANSFORM, CALLBACK, WEIGHTING, CROSS_TASK_LOSS)
# unite took these names when users could have them already. So a user's part or task goes first,
# and so does a plug-in's option that such a kind has too. Add the name of each new part here.
OPEN_NAMES = ("instances",)
ENTRY_POINTS = "unite.plugins"
_FILE_MODULE = "unite_plugin_"  # followed by the path of the file, in hexadecimal

PARTS: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # by role, and then by name
_Part = TypeVar("_Part")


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


def register(name: str) -> Callable[[_Part], _Part]:
    """Return a class decorator that makes a part known under `name`.

    Args:
        name: What the settings call the part. It has letters, digits, `_` and `-`.

    Returns:
        A decorator for a subclass of one of the base classes in `unite.plugins`.

    Raises:
        UserError: If the name is taken, the class has another base, or an option is unsound.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise UserError(f'{name!r} cannot name a part. Write, for example, @register("my-part").')

    def add(part: Any) -> Any:
        if not hasattr(part, "role"):
            raise UserError(f"{part.__name__} must be a subclass of a class in unite.plugins.")
        for role in TRAINING_ROLES if part.role in TRAINING_ROLES else [part.role]:
            earlier = PARTS[role].get(name)
            gives_way = name in OPEN_NAMES or role == WEIGHTING != part.role
            if earlier and is_built_in(earlier) and gives_way:
                continue
            # A notebook's cell that runs again may replace its own part.
            if earlier and (role, source_of(earlier)) != (part.role, source_of(part)):
                owner = "unite" if is_built_in(earlier) else source_of(earlier) or "this script"
                raise UserError(f"{owner} already has a part called {name!r}. Choose another name.")
        if not isinstance(getattr(part, "options", ()), tuple | list):
            raise UserError(f"The options of {name} must be a tuple. Add a comma: (Option(...),).")
        if part.role == KIND:
            part.kind = name
        PARTS[part.role][name] = part
        return part

    return add


def part_named(role: str, name: str, chosen_by: str) -> Any:
    """Return a registered part, or raise a UserError that names the setting or flag `chosen_by`."""
    if name not in PARTS[role]:
        raise UserError(
            f"{chosen_by}: {unknown('the value', name, PARTS[role])} For a part of your own, name "
            "its file in PLUGINS."
        )
    return PARTS[role][name]


def is_built_in(part: Any) -> bool:
    """Return whether a part is unite's own, and not a plug-in's."""
    return part.__module__.startswith("unite.")


def plugged_in(roles: Iterable[str] = TRAINING_ROLES) -> dict[str, Any]:
    """Return the parts that plug-ins have added in these roles, by name."""
    return {
        name: part for role in roles for name, part in PARTS[role].items() if not is_built_in(part)
    }


def task_options(task: str = "") -> dict[str, Option]:
    """Return the options of all kinds of task, by name. The kind that is called `task` decides."""
    kinds = sorted(PARTS[KIND].values(), key=lambda kind: kind.kind == task)
    return {option.name: option for kind in kinds for option in kind.options}


def source_of(cls: Any) -> str:
    """Return what another process must import to get `cls`, or "" if it cannot import it."""
    module = sys.modules.get(cls.__module__)
    path = getattr(module, "__file__", None)
    if module is None or not path or cls.__module__ == "__main__":
        return ""
    return cls.__module__ if module.__package__ else str(Path(path).resolve())


def sources() -> list[str]:
    """Return the plug-ins that this process has imported."""
    paths = (source_of(part) for role in PARTS for part in plugged_in([role]).values())
    return list(dict.fromkeys(filter(None, paths)))


def place_in_plugin(error: BaseException) -> str:
    """Return the file and line of a plug-in at which `error` arose, or "" if it passed none."""
    modules = {part.__module__ for part in plugged_in(list(PARTS)).values()}
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") in modules:
            return f"{frame.f_code.co_filename}, line {line}"
    return ""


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
    if not path.is_file():
        raise UserError(f"PLUGINS: {path} is not a file. Correct the path.")
    name = _FILE_MODULE + bytes(path.absolute()).hex()
    sys.modules.pop(name, None)  # it has no parts in the table, so it runs again
    importlib.import_module(name)


class _FileFinder:
    """Finds a plug-in's file by its module's name.

    So a loader's worker that was not forked, as on macOS, imports the file as it unpickles a part.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (match := re.fullmatch(f"{_FILE_MODULE}((?:[0-9a-f][0-9a-f])+)", name)):
            return None
        file = os.fsdecode(bytes.fromhex(match[1]))
        return importlib.util.spec_from_file_location(name, file, submodule_search_locations=None)


sys.meta_path.append(_FileFinder)
