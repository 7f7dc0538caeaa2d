"""The kinds of task, a file each, and what works on any of them: losses, scores and pictures."""

# Importing a kind registers it, and lists of the kinds keep this order.
from unite.tasks.seg import Seg  # noqa: I001
from unite.tasks.normal import Normal
from unite.tasks.depth import Depth
from unite.tasks.edge import Edge
from unite.tasks.loss import Loss
from unite.tasks.task import Task
from unite.utils.parts import KIND, LOSS, PARTS

__all__ = ["KINDS", "LOSSES", "Depth", "Edge", "Loss", "Normal", "Seg", "Task"]

KINDS: dict[str, type[Task]] = PARTS[KIND]
LOSSES: dict[str, type[Loss]] = PARTS[LOSS]
