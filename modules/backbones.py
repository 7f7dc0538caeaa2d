"""The table of backbones: which trunk and which head a name stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unite.modules.branch import Branch
from unite.modules.heads.base import Head
from unite.modules.heads.deeplab import DeepLabV3, DeepLabV3Plus, LargeFOV
from unite.modules.heads.detail import DetailHead
from unite.modules.heads.pyramid import PyramidHead
from unite.modules.trunks import dinov2, timm_models
from unite.modules.trunks.base import Stages, Trunk
from unite.modules.trunks.mini import Mini
from unite.modules.trunks.resnet import ResNet
from unite.modules.trunks.vgg import VGG16
from unite.utils.errors import unknown

TIMM_PREFIX = timm_models.PREFIX

HEADS: dict[str, Callable[..., Head]] = {
    "large-fov": LargeFOV,
    "deeplab-v3": DeepLabV3,
    "deeplab-v3-plus": DeepLabV3Plus,
    "pyramid": PyramidHead,
    "detail": DetailHead,
}


@dataclass(frozen=True)
class Backbone:
    """A trunk, with the head and the starting weights that it gets unless the settings differ."""

    trunk: Callable[..., Trunk]  # takes the output stride and the trunk's options
    head: str
    imagenet: str = ""  # the Hugging Face repository or the URL of its ImageNet weights, if any
    n_stages: int = 5
    default_weights: str = "imagenet"  # an entry of MTL.WEIGHT_PER_TASK
    packages: tuple[str, ...] = ()  # the optional packages that this backbone needs
    is_transformer: bool = False
    has_fixed_stride: bool = False
    # The default of MODEL.RESIDUAL. The published fusion ends in a ReLU and a norm, and so would
    # destroy the features that a pretrained ConvNeXt or transformer hands from stage to stage.
    fuses_residually: bool = False
    imagenet_for_adamw: str = ""  # other ImageNet weights, where AdamW does better from those
    head_options: Mapping[str, Any] = field(default_factory=dict)

    def usual_head(self, stages: Stages, n_outputs: int) -> Head:
        """Build this backbone's default head on top of `stages`."""
        return HEADS[self.head](stages, n_outputs, **self.head_options)


_DINOV2_SIZES = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}  # width and depth
_RESNET_HEADS = {"V1": "large-fov", "V3": "deeplab-v3", "V3P": "deeplab-v3-plus"}


def _dinov2(suffix: str = "", infix: str = "", registers: int = 0) -> dict[str, Backbone]:
    return {
        f"DINOv2{size[0].upper()}{suffix}": Backbone(
            partial(dinov2.DINOv2, *shape, registers=registers),
            "pyramid",
            n_stages=dinov2.N_STAGES,
            default_weights=f"hf:facebook/dinov2-{infix}{size}",
            packages=("timm",),
            is_transformer=True,
            has_fixed_stride=True,
        )
        for size, shape in _DINOV2_SIZES.items()
    }


# timm's `a1` ResNets were trained with an adaptive optimiser, and SGD does far worse from them.
BACKBONES = {
    "VGG16V1": Backbone(VGG16, "large-fov", "timm/vgg16_bn.tv_in1k"),
    **{
        f"R{depth}{suffix}": Backbone(
            partial(ResNet, depth),
            head,
            f"timm/resnet{depth}.tv_in1k",
            imagenet_for_adamw=f"timm/resnet{depth}.a1_in1k",
        )
        for depth in (18, 50, 101)
        for suffix, head in _RESNET_HEADS.items()
    },
    **_dinov2(),
    "Mini": Backbone(Mini, "deeplab-v3-plus", head_options={"width": 32}),
    **_dinov2("Reg", "with-registers-", 4),
}


def backbone_named(name: str) -> Backbone:
    """Return the entry of `BACKBONES`, or for `timm:NAME` the backbone of that timm model."""
    if not name.startswith(TIMM_PREFIX):
        if name not in BACKBONES:
            raise unknown("Backbone", name, BACKBONES)
        return BACKBONES[name]
    model = timm_models.describe(name := name.removeprefix(TIMM_PREFIX))
    otherwise = "imagenet" if model.url else "random"
    return Backbone(
        partial(timm_models.TimmTrunk, name),
        "pyramid" if model.has_one_scale else "deeplab-v3-plus",
        model.repository or model.url,
        model.n_stages,
        default_weights=f"hf:{model.repository}" if model.repository else otherwise,
        packages=("timm",),
        is_transformer=model.is_transformer,
        has_fixed_stride=model.tiles_image,
        fuses_residually=True,
    )


def build_branch(backbone: str, n_outputs: int, output_stride: int = 8) -> Branch:
    """Build one task's network, with random weights.

    Args:
        backbone: A key of `BACKBONES`, or `timm:NAME`.
        n_outputs: The number of output channels.
        output_stride: 8 or 16. A transformer ignores it.

    Returns:
        The trunk with its usual head.

    Raises:
        ValueError: If the backbone is unknown, or `output_stride` is not 8 or 16.
    """
    chosen = backbone_named(backbone)
    if output_stride not in (8, 16):
        raise ValueError(f"expected an output stride of 8 or 16, got {output_stride}")
    trunk = chosen.trunk(output_stride)
    return Branch(trunk, chosen.usual_head(trunk, n_outputs))
