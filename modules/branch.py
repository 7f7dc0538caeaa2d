"""One task's own network."""

from torch import nn

from modules.heads import Head
from modules.trunk import Trunk


class Branch(nn.Module):
    """A trunk and a head. UNITENet runs them, stage by stage, for one task or several."""

    def __init__(self, trunk: Trunk, head: Head) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head
