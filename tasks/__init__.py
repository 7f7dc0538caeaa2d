"""The kinds of task, a file each, and what works on any of them: losses, scores and pictures."""

from unite.tasks.depth import Depth
from unite.tasks.edge import Edge
from unite.tasks.normal import Normal
from unite.tasks.seg import Seg
from unite.tasks.task import Task

KINDS: dict[str, type[Task]] = {kind.kind: kind for kind in (Seg, Normal, Depth, Edge)}
