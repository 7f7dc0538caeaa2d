"""The optional packages, which only some trunks, files and commands need."""

import importlib
import os
import site
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from unite.utils import packages
from unite.utils.errors import RunError, UserError


def require(*modules: str, needed_by: object) -> None:
    """Make sure that these modules can be imported.

    In a container that ran the start-up hook, where no one can type a command, a missing one is
    installed. `needed_by` starts the error's message, and is a file or a feature.
    """
    if os.environ.get("UNITE_INSTALLS_PACKAGES") and not sys.modules.keys() >= set(modules):
        _install([packages.ON_DEMAND.get(module, module) for module in modules])
    if absent := [module for module in modules if not find_spec(module)]:
        names = " ".join(packages.ON_DEMAND.get(name, name).partition(">")[0] for name in absent)
        amount = "more packages" if absent[1:] else "one more package"
        raise UserError(f"{needed_by} needs {amount}. Run: pip install {names}")


def _install(requirements: list[str]) -> None:
    import fcntl  # only Unix has it

    # All slots get here at once, and none may import what another has half installed.
    with Path(tempfile.gettempdir(), f"unite-pip-{os.getuid()}.lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if problem := packages.install(requirements):
            raise RunError(problem)
    if site.ENABLE_USER_SITE:  # pip may have made that folder just now
        site.addsitedir(site.getusersitepackages())
    importlib.invalidate_caches()
