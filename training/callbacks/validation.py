"""Share validation among the slots: Determined's processes, one for each GPU."""

from functools import cached_property
from typing import Any

from determined.pytorch import MetricReducer

from unite.building import build
from unite.tasks.class_scores import with_point_counts
from unite.tasks.evaluator import Evaluator
from unite.tasks.measures import held_out_by_task, with_measures
from unite.training.state import TrialState


class ValidationScores(MetricReducer):
    """This reducer counts each slot's validation batches, and adds up the counts at the end."""

    def __init__(self, state: TrialState) -> None:
        self._state = state

    @cached_property
    def evaluator(self) -> Evaluator:
        """The counts so far. They are made at first use, since opening a checkpoint has no data."""
        return build.evaluator(self._state.cfg, len(self._state.validation))

    def reset(self) -> None:
        self.evaluator.reset()

    def per_slot_reduce(self) -> Any:
        return self.evaluator.state()

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> dict[str, float]:
        self.evaluator.merge(per_slot_metrics)
        scores = self.evaluator.compute()
        state = self._state
        frames = state.validation.frames
        held_out = held_out_by_task(state.tasks, self.evaluator.state(), frames)
        details = with_point_counts(scores.details, state.tasks, frames)
        state.details = with_measures(details, held_out)
        return scores.metrics
