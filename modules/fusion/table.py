"""The table of ways to join the tasks' branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from unite.modules.fusion.mixing import CrossStitch, FusionLayer, NDDRLayer
from unite.modules.fusion.unite_layer import UNITELayer


@dataclass(frozen=True)
class Stage:
    """The arguments from which the fusion layer after one stage is built."""

    channels: int
    n_tasks: int
    n_patches: int | Sequence[int]
    similarity: str
    reconstruct: str
    context_from: str
    norm_first: bool
    residual: bool
    init_method: str
    init_weights: Sequence[float]


@dataclass(frozen=True)
class Fusion:
    """One way to join the branches: by fusion layers, by one shared trunk, or not at all."""

    layer: Callable[..., FusionLayer] | None = None  # takes a `Stage` and the layer's options
    one_trunk: bool = False


def _nddr(stage: Stage) -> FusionLayer:
    return NDDRLayer(
        stage.channels,
        stage.n_tasks,
        norm_first=stage.norm_first,
        residual=stage.residual,
        init_method=stage.init_method,
        init_weights=stage.init_weights,
    )


def _cross_stitch(stage: Stage) -> FusionLayer:
    if stage.residual:  # a residual layer has to start as the identity
        stage = replace(stage, init_method="constant", init_weights=(1, 0))
    return CrossStitch(
        stage.channels,
        stage.n_tasks,
        init_method=stage.init_method,
        init_weights=stage.init_weights,
    )


FUSIONS = {
    "unite": Fusion(lambda stage: UNITELayer(**vars(stage))),
    "nddr": Fusion(_nddr),
    "cross-stitch": Fusion(_cross_stitch),
    "shared": Fusion(one_trunk=True),
    "none": Fusion(),
}
