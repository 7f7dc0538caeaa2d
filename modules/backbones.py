"""The table of backbones: which trunk and which head a name stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from modules.branch import Branch
from modules.heads import DeepLabV3, DeepLabV3Plus, Head, LargeFOV
from modules.mini import Mini
from modules.resnet import ResNet
from modules.trunk import Trunk
from modules.vgg import VGG16
from utils.errors import unknown


@dataclass(frozen=True)
class Backbone:
    trunk: Callable[[int], Trunk]  # from the output stride
    head: Callable[[Trunk, int], Head]  # from the trunk and the number of outputs
    imagenet: str = ""  # the Hugging Face repository of the trunk's ImageNet weights, if any
    n_stages: int = 5


BACKBONES = {
    "VGG16V1": Backbone(VGG16, LargeFOV, "timm/vgg16_bn.tv_in1k"),
    **{
        f"R{depth}{suffix}": Backbone(partial(ResNet, depth), head, f"timm/resnet{depth}.a1_in1k")
        for depth in (18, 50, 101)
        for suffix, head in (("V1", LargeFOV), ("V3", DeepLabV3), ("V3P", DeepLabV3Plus))
    },
    "Mini": Backbone(Mini, partial(DeepLabV3Plus, width=32)),
}


def build_branch(backbone: str, n_outputs: int, output_stride: int = 8) -> Branch:
    """A branch with random weights."""
    if backbone not in BACKBONES:
        raise unknown("Backbone", backbone, BACKBONES)
    trunk = BACKBONES[backbone].trunk(output_stride)
    return Branch(trunk, BACKBONES[backbone].head(trunk, n_outputs))
