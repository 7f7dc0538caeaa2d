"""The kinds of task, a file each, and what works on any of them: losses, scores and pictures."""

from unite.tasks.depth import Depth
from unite.tasks.edge import Edge
from unite.tasks.loss import Loss
from unite.tasks.normal import Chord, Cosine, Normal
from unite.tasks.seg import Seg
from unite.tasks.task import Task
from unite.utils.parts import TASK_OPTIONS

KINDS: dict[str, type[Task]] = {kind.kind: kind for kind in (Seg, Normal, Depth, Edge)}
LOSSES: dict[str, type[Loss]] = {"cosine": Cosine, "chord": Chord}

TASK_OPTIONS.update((option.name, option) for kind in KINDS.values() for option in kind.options)
