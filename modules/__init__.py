"""Networks, built from plain arguments. Only the names in `__all__` are public."""

from modules.backbones import BACKBONES, build_branch
from modules.branch import Branch
from modules.mixing import CrossStitch, NDDRLayer
from modules.predictor import Predictor
from modules.unite_layer import UNITELayer
from modules.unite_net import UNITENet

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
