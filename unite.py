"""Makes this folder the package `unite` where it is on the path itself: in a clone or a container.

An installed package needs none of this, and starts at `__init__.py`.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]

from unite.api import *  # noqa: F403
from unite.api import __all__ as __all__

if __name__ == "__main__":  # as `python3 -m unite`
    from unite.cli.main import main

    main(prog_name="unite")
