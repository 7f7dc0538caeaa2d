"""Train one model to segment images and predict their normals, depth and edges.

docs/python.md describes the public names. All others are private.
"""

from unite.api import *  # noqa: F403
from unite.api import __all__ as __all__
