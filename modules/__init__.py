"""Networks, built from plain arguments. Only the names in `__all__` are public."""

from unite.modules.backbones import BACKBONES, build_branch
from unite.modules.branch import Branch
from unite.modules.fusion.mixing import CrossStitch, NDDRLayer
from unite.modules.fusion.unite_layer import UNITELayer
from unite.modules.predictor import Predictor
from unite.modules.unite_net import UNITENet

__all__ = [
    "BACKBONES",
    "Branch",
    "CrossStitch",
    "NDDRLayer",
    "Predictor",
    "UNITELayer",
    "UNITENet",
    "build_branch",
]
