"""The table of backbones: which trunk and which head a name stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from unite.modules.branch import Branch
from unite.modules.heads import deeplab, detail, pyramid  # noqa: F401 (they register the heads)
from unite.modules.heads.base import Head
from unite.modules.trunks import dinov2, timm_models
from unite.modules.trunks.base import Stages, Trunk
from unite.modules.trunks.mini import Mini
from unite.modules.trunks.resnet import ResNet
from unite.modules.trunks.vgg import VGG16
from unite.utils.errors import unknown
from unite.utils.parts import HEAD, PARTS, TRUNK, register

TIMM_PREFIX = timm_models.PREFIX

HEADS: dict[str, Callable[..., Head]] = PARTS[HEAD]
BACKBONES: dict[str, Any] = PARTS[TRUNK]  # each is a `Backbone`, or a subclass of `Trunk`


@dataclass(frozen=True)
class Backbone:
    """A trunk, with the head and the starting weights that it gets unless the settings differ."""

    role = TRUNK
    trunk: Callable[..., Trunk]  # takes the output stride and the trunk's options
    head: str
    imagenet: str = ""  # the Hugging Face repository or the URL of its ImageNet weights, if any
    n_stages: int = 5
    default_weights: str = "imagenet"  # an entry of MTL.WEIGHT_PER_TASK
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


def _register_dinov2(suffix: str = "", infix: str = "", registers: int = 0) -> None:
    for size, shape in _DINOV2_SIZES.items():
        backbone = Backbone(
            partial(dinov2.DINOv2, *shape, registers=registers),
            "pyramid",
            n_stages=dinov2.N_STAGES,
            default_weights=f"hf:facebook/dinov2-{infix}{size}",
            is_transformer=True,
            has_fixed_stride=True,
        )
        register(f"DINOv2{size[0].upper()}{suffix}")(backbone)


def _register_resnet(depth: int) -> None:
    # timm's `a1` ResNets were trained with an adaptive optimiser, and SGD does far worse from them.
    for_sgd, for_adamw = f"timm/resnet{depth}.tv_in1k", f"timm/resnet{depth}.a1_in1k"
    for suffix, head in _RESNET_HEADS.items():
        backbone = Backbone(partial(ResNet, depth), head, for_sgd, imagenet_for_adamw=for_adamw)
        register(f"R{depth}{suffix}")(backbone)


register("VGG16V1")(Backbone(VGG16, "large-fov", "timm/vgg16_bn.tv_in1k"))
_register_resnet(18)
_register_resnet(50)
_register_resnet(101)
_register_dinov2()
register("Mini")(Backbone(Mini, "deeplab-v3-plus", head_options={"width": 32}))
_register_dinov2("Reg", "with-registers-", 4)


@cache
def _backbone_of(cls: Any) -> Backbone:
    """Describe a subclass of `Trunk` that has been registered without a `Backbone`."""
    with torch.device("meta"):  # which makes no weights
        trunk = cls(16, **{option.name.lower(): option.default for option in cls.options})
    return Backbone(
        cls,
        "pyramid" if trunk.is_transformer else "deeplab-v3-plus",
        n_stages=len(trunk.stages),
        default_weights=cls.default_weights,
        is_transformer=trunk.is_transformer,
        fuses_residually=True,
    )


def backbone_named(name: str) -> Backbone:
    """Return the entry of `BACKBONES`, or for `timm:NAME` the backbone of that timm model."""
    if not name.startswith(TIMM_PREFIX):
        if name not in BACKBONES:
            raise unknown("Backbone", name, BACKBONES)
        entry = BACKBONES[name]
        return entry if isinstance(entry, Backbone) else _backbone_of(entry)
    model = timm_models.describe(name := name.removeprefix(TIMM_PREFIX))
    otherwise = "imagenet" if model.url else "random"
    return Backbone(
        partial(timm_models.TimmTrunk, name),
        "pyramid" if model.has_one_scale else "deeplab-v3-plus",
        model.repository or model.url,
        model.n_stages,
        default_weights=f"hf:{model.repository}" if model.repository else otherwise,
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
