"""The table of backbones: which trunk and which head a name stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from unite.modules.branch import Branch
from unite.modules.heads.base import Head
from unite.modules.heads.deeplab import DeepLabV3, DeepLabV3Plus, LargeFOV
from unite.modules.heads.pyramid import PyramidHead
from unite.modules.trunks import dinov2
from unite.modules.trunks.adapters import Adapters
from unite.modules.trunks.base import Stages, Trunk
from unite.modules.trunks.mini import Mini
from unite.modules.trunks.resnet import ResNet
from unite.modules.trunks.vgg import VGG16
from unite.utils.errors import unknown


@dataclass(frozen=True)
class Backbone:
    trunk: Callable[[int], Trunk]  # from the output stride
    head: Callable[[Stages, int], Head]  # from the trunk or adapters, and the number of outputs
    imagenet: str = ""  # the Hugging Face repository of the trunk's ImageNet weights, if any
    n_stages: int = 5
    default_weights: str = "imagenet"  # an entry of MTL.WEIGHT_PER_TASK
    packages: tuple[str, ...] = ()  # that only it needs

    def branch(self, trunk: Trunk, n_outputs: int, adapters: Adapters | None = None) -> Branch:
        return Branch(trunk, self.head(adapters or trunk, n_outputs), adapters)


_DINOV2_SIZES = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}  # width and depth


def _dinov2(suffix: str = "", infix: str = "", registers: int = 0) -> dict[str, Backbone]:
    return {
        f"DINOv2{size[0].upper()}{suffix}": Backbone(
            partial(dinov2.DINOv2, *shape, registers=registers),
            PyramidHead,
            n_stages=dinov2.N_STAGES,
            default_weights=f"hf:facebook/dinov2-{infix}{size}",
            packages=("timm",),
        )
        for size, shape in _DINOV2_SIZES.items()
    }


# The weights are torchvision's. From timm's newer `a1` weights, SGD and AdamW both do worse.
BACKBONES = {
    "VGG16V1": Backbone(VGG16, LargeFOV, "timm/vgg16_bn.tv_in1k"),
    **{
        f"R{depth}{suffix}": Backbone(partial(ResNet, depth), head, f"timm/resnet{depth}.tv_in1k")
        for depth in (18, 50, 101)
        for suffix, head in (("V1", LargeFOV), ("V3", DeepLabV3), ("V3P", DeepLabV3Plus))
    },
    **_dinov2(),
    "Mini": Backbone(Mini, partial(DeepLabV3Plus, width=32)),
    **_dinov2("Reg", "with-registers-", 4),
}


def build_branch(backbone: str, n_outputs: int, output_stride: int = 8) -> Branch:
    """A branch with random weights. A transformer ignores `output_stride`."""
    if backbone not in BACKBONES:
        raise unknown("Backbone", backbone, BACKBONES)
    if output_stride not in (8, 16):
        raise ValueError(f"expected an output stride of 8 or 16, got {output_stride}")
    return BACKBONES[backbone].branch(BACKBONES[backbone].trunk(output_stride), n_outputs)
