"""The folder that a study uploads to a master: the running unite, and the user's own code.

unite lies in it as a package, so that the user's modules can have any name, as they can here.
"""

import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unite.studies.identity import modules_of
from unite.studies.runs import PlannedRun
from unite.utils import parts
from unite.utils.trial_folders import INSTALLED, code_files, copy_files, is_built_in_trial

_HOOK = "startup-hook.sh"


@dataclass(frozen=True)
class Upload:
    """A folder for `create_experiment`, and how an experiment names the code in it."""

    folder: Path
    entrypoint: str
    plugins: list[str]  # the value of PLUGINS


def write_upload(run: PlannedRun, folder: Path) -> Upload:
    """Fill `folder` with the code of a run, which is that of all runs of its study."""
    copy_files(INSTALLED, list(code_files(INSTALLED)), folder / "unite")
    hooks = (place / _HOOK for place in (INSTALLED, run.file.folder))
    scripts = dict.fromkeys(hook.read_bytes() for hook in hooks if hook.is_file())
    (folder / _HOOK).write_bytes(b"\n".join(scripts))
    entrypoint = str(run.experiment.config.get("entrypoint"))
    if is_built_in_trial(entrypoint.partition(":")[0], run.file.folder):
        entrypoint = f"unite.{entrypoint}"
    else:
        copy_files(run.file.folder, list(code_files(run.file.folder)), folder)
    modules = dict.fromkeys(_plugin_modules(run.experiment.cfg.PLUGINS))
    plugins = [_copy_plugin(name, number, folder) for number, name in enumerate(modules)]
    return Upload(folder, entrypoint, plugins)


def _plugin_modules(entries: Sequence[str]) -> Iterator[str]:
    """Yield the modules that PLUGINS names, and those of parts that were imported otherwise."""
    for entry in entries:
        for name, module in list(sys.modules.items()):
            if entry in (name, getattr(module, "__dict__", {}).get("__file__")):
                yield name
    for role in list(parts.PARTS):
        yield from (p.__module__ for p in parts.plugged_in([role]).values() if parts.source_of(p))


def _copy_plugin(name: str, number: int, folder: Path) -> str:
    """Copy a plug-in, and the user's modules that it imports. Return its entry in PLUGINS."""
    entry = name
    for module, path in (modules_of(name) | modules_of(name.partition(".")[0])).items():
        place = Path(*module.split("."))
        if path.name == "__init__.py":
            copy_files(path.parent, list(code_files(path.parent)), folder / place)
            continue
        if path.stem != place.name:  # it was imported as a file, under a name of unite's choice
            place = Path("plugin-files", str(number), path.stem)
            entry = f"../{place}.py"  # from the trial's folder
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / f"{place}.py")
    return entry
