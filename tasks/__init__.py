"""The kinds of task, a file each, and what works on any of them: losses, scores and pictures."""

# Importing a kind registers it, and lists of the kinds keep this order.
from unite.tasks.seg import Seg  # noqa: I001
from unite.tasks.normal import Normal
from unite.tasks.depth import Depth
from unite.tasks.edge import Edge
from unite.tasks.instances import Instances
from unite.tasks import gradient_balancing
from unite.tasks.balancing import Weighting
from unite.tasks.cross_task_loss import CrossTaskLoss
from unite.tasks.loss import Loss
from unite.tasks.task import Task
from unite.utils.parts import CROSS_TASK_LOSS, KIND, LOSS, PARTS, WEIGHTING

__all__ = [
    "CROSS_TASK_LOSSES",
    "KINDS",
    "LOSSES",
    "WEIGHTINGS",
    "CrossTaskLoss",
    "Depth",
    "Edge",
    "Instances",
    "Loss",
    "Normal",
    "Seg",
    "Task",
    "Weighting",
    "gradient_balancing",
]

KINDS: dict[str, type[Task]] = PARTS[KIND]
LOSSES: dict[str, type[Loss]] = PARTS[LOSS]
CROSS_TASK_LOSSES: dict[str, type[CrossTaskLoss]] = PARTS[CROSS_TASK_LOSS]
WEIGHTINGS: dict[str, type[Weighting]] = PARTS[WEIGHTING]
