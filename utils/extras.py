"""The optional packages, which only some trunks, files and commands need."""

import importlib
import os
import site
from importlib.util import find_spec

from unite.utils import packages
from unite.utils.errors import TemporaryError, UserError


def require(*modules: str, needed_by: object) -> None:
    """Make sure that these modules, which `packages` lists, can be imported.

    In a container that ran the start-up hook, where no one can type a command, a missing one is
    installed. `needed_by` starts the error's message, and is a file or a feature.
    """
    absent = [module for module in modules if not find_spec(module)]
    lacking = [packages.EXTRAS.get(module) or packages.requirement(module) for module in absent]
    if not lacking:
        return
    if not os.environ.get("UNITE_INSTALLS_PACKAGES"):
        names = " ".join(text.partition(">")[0] for text in lacking)
        amount = "more packages" if lacking[1:] else "one more package"
        raise UserError(f"{needed_by} needs {amount}. Run: pip install {names}")
    if problem := packages.install(lacking):
        raise TemporaryError(problem)
    if site.ENABLE_USER_SITE:  # pip may have made that folder just now
        site.addsitedir(site.getusersitepackages())
    importlib.invalidate_caches()
