"""The table of tasks."""

from utils.tasks.depth import Depth
from utils.tasks.normal import Normal
from utils.tasks.seg import Seg
from utils.tasks.task import Task

TASKS: dict[str, type[Task]] = {"seg": Seg, "normal": Normal, "depth": Depth}
