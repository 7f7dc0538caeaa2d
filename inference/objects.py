"""Which of a model's tasks give objects, and what is known of each object besides its pixels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from unite.tasks import Task
from unite.tasks.instances import Instances


class ObjectTable(NamedTuple):
    """This table describes one image's objects. Entry i is that of the object with the id i + 1."""

    classes: np.ndarray  # indices into the task's `object_classes.names`
    scores: np.ndarray  # from 0 to 1


def object_tasks(tasks: Mapping[str, Task]) -> dict[str, Instances]:
    """Return the tasks whose predictions are objects' ids."""
    return {name: task for name, task in tasks.items() if isinstance(task, Instances)}
