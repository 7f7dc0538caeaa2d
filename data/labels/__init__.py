"""Define how each kind of label is stored, decoded and transformed."""

from unite.data.labels.class_map import MAX_CLASSES, VOID, ClassMap
from unite.data.labels.depth_map import DepthMap
from unite.data.labels.kind import LabelKind
from unite.data.labels.normal_map import NORMAL_PROTOCOLS, NormalMap
from unite.data.labels.object_map import OBJECTS, ObjectMap

__all__ = [
    "MAX_CLASSES",
    "NORMAL_PROTOCOLS",
    "OBJECTS",
    "VOID",
    "ClassMap",
    "DepthMap",
    "LabelKind",
    "NormalMap",
    "ObjectMap",
]
