"""What a plug-in imports: the base classes, `register` and `check_part`.

docs/extending.md is the guide.
"""

from collections.abc import Mapping
from typing import Any

from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.shapes import Bitmap, Box, Ellipse, Line, Polygon, Shape
from unite.data.sampling.transforms import Transform
from unite.inference.writers.base import PredictedImage, Writer
from unite.modules.fusion.mixing import FusionLayer
from unite.modules.heads.base import Head
from unite.modules.trunks.base import Trunk
from unite.tasks import CrossTaskLoss, Loss, Task, Weighting
from unite.tasks.shared_parameters import SharedParameters
from unite.training.callbacks.base import Callback
from unite.utils.isolation import isolated
from unite.utils.parts import Option, register

__all__ = [
    "Bitmap",
    "Box",
    "Callback",
    "CrossTaskLoss",
    "Drawing",
    "Ellipse",
    "FusionLayer",
    "Head",
    "LabelFormat",
    "Line",
    "Loss",
    "Option",
    "Polygon",
    "PredictedImage",
    "Shape",
    "SharedParameters",
    "Task",
    "Transform",
    "Trunk",
    "Weighting",
    "Writer",
    "check_part",
    "register",
]


@isolated()
def check_part(name: str, *, settings: Mapping[str, Any] | None = None) -> list[str]:
    """Check that a part keeps the contract that training, loading and exporting rely on.

    It trains a small model with the part for a few steps, on made-up data. This takes seconds.

    Args:
        name: A trunk, head, fusion layer, loss, loss across tasks, weighting, kind of task or
            transform, or `timm:NAME`.
        settings: Settings for that model, such as the part's options.

    Returns:
        The names of the checks that it has passed.

    Raises:
        UserError: At the first check that fails. The message says which, and what to change.
    """
    from unite.training.contract import check_contract

    return check_contract(name, settings or {})
