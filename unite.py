"""Makes this folder the package `unite` where it is on the path itself: in a clone or a container.

An installed package needs none of this, and starts at `__init__.py`.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]

from unite.api import *  # noqa: F403
from unite.api import __all__ as __all__
