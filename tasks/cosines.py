"""The cosines between the tasks' gradients, and their names in a run's history."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from torch import Tensor, nn

from unite.tasks.shared_parameters import SharedParameters

ALL_STAGES = "all"


def cosine_prefix(first: str, second: str) -> str:
    """Return how the names of two tasks' cosines start. A stage's number or `all` follows."""
    return f"cosine/{first}-{second}/"


def stage_cosines(
    tasks: Sequence[str], shared: SharedParameters, stages: Mapping[int, Sequence[nn.Parameter]]
) -> dict[str, Tensor]:
    """Return each pair of tasks' cosine over all shared parameters, and over those of each stage.

    A cosine is NaN where one of its gradients is zero.
    """
    gramians = {ALL_STAGES: shared.gramian()}
    gramians |= {str(stage): shared.gramian(parameters) for stage, parameters in stages.items()}
    cosines = {}
    for (i, first), (j, second) in combinations(enumerate(tasks), 2):
        for stage, gramian in gramians.items():
            lengths = (gramian[i, i] * gramian[j, j]).sqrt()
            cosines[cosine_prefix(first, second) + stage] = gramian[i, j] / lengths
    return cosines
