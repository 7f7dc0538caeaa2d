"""The ways to join the tasks' branches: by fusion layers, by one shared trunk, or not at all."""

from collections.abc import Callable

from unite.modules.fusion.mixing import CrossStitch, FusionLayer, NDDRLayer
from unite.modules.fusion.unite_layer import UNITELayer
from unite.utils.parts import FUSION, PARTS, register

FUSIONS: dict[str, Callable[..., FusionLayer]] = PARTS[FUSION]
ONE_TRUNK, SEPARATE_TRUNKS = "shared", "none"


class NoFusion(FusionLayer):
    """Stands in the table for the two ways that need no layer. It is never built."""


register("unite")(UNITELayer)
register("nddr")(NDDRLayer)
register("cross-stitch")(CrossStitch)
register(ONE_TRUNK)(NoFusion)
register(SEPARATE_TRUNKS)(NoFusion)
