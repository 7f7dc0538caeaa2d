"""One task's own network."""

from torch import nn

from modules.adapters import Adapters
from modules.heads import Head
from modules.trunk import Trunk


class Branch(nn.Module):
    """A trunk, perhaps adapters, and a head. UNITENet runs them, stage by stage."""

    def __init__(self, trunk: Trunk, head: Head, _adapters: Adapters | None = None) -> None:
        super().__init__()
        self.trunk = trunk
        self.adapters = _adapters
        self.head = head
