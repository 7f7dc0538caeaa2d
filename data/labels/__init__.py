"""How each kind of label is stored, decoded and transformed."""

from data.labels.classes import VOID, ClassMap
from data.labels.depths import DepthMap
from data.labels.kind import LabelKind
from data.labels.normals import NORMAL_PROTOCOLS, NormalMap

__all__ = ["NORMAL_PROTOCOLS", "VOID", "ClassMap", "DepthMap", "LabelKind", "NormalMap"]
