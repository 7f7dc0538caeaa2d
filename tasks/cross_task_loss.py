"""The base class of losses that compare several tasks' outputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from unite.utils.parts import CROSS_TASK_LOSS, Option


class CrossTaskLoss(ABC):
    """A training loss of several tasks together, which `LOSS.ACROSS_TASKS` adds.

    Its mean over the global batch is added to the tasks' total after their balancing. A run with
    one task leaves it out, and so does validation. Without a constructor of its own, a subclass
    gets each of its options as an attribute in lower case.
    """

    role = CROSS_TASK_LOSS
    options: ClassVar[tuple[Option, ...]] = ()
    tasks: ClassVar[tuple[str, ...]]  # the names of the tasks that it reads

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)

    @abstractmethod
    def __call__(
        self,
        outputs: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        valid: Mapping[str, Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Compute the loss of each pixel. Every argument has an entry for each of `tasks`.

        Args:
            outputs: The network's B×n_outputs×H×W float32 outputs.
            labels: The B×H×W or B×C×H×W labels. Classes are int64. Unlabelled pixels hold zero.
            valid: B×H×W booleans that say which pixels have a label.

        Returns:
            The B×H×W losses, and B×H×W booleans that say which of them count. All must be finite.
        """
