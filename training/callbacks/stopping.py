"""End a trial early: when it no longer improves, or when a local search says so."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from determined.pytorch import PyTorchCallback, PyTorchTrialContext

from unite.training.state import TrialState
from unite.utils.logs import log

# A judge takes the validations so far, and returns the reason to stop, or "" to go on.
Judge = Callable[[Sequence[Mapping[str, Any]]], str]


class Stopping(PyTorchCallback):
    """This stops when `judge` says so. It reads only the history, so slots and resumes agree."""

    def __init__(self, state: TrialState, context: PyTorchTrialContext, judge: Judge) -> None:
        self._state, self._context, self._judge = state, context, judge

    def on_training_start(self) -> None:
        self._ask()

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._ask()

    def _ask(self) -> None:
        state = self._state
        scored = [e for e in state.history if e["kind"] == "validation" and not e.get("outdated")]
        if scored and (reason := self._judge(scored)) and state.step < state.steps:
            log.info("Stopping at step %d of %d. %s", state.step, state.steps, reason)
            self._context.set_stop_requested(True)


class Patience(Stopping):
    """This stops the trial after TRAIN.PATIENCE validations without a better score."""

    def __init__(self, state: TrialState, context: PyTorchTrialContext) -> None:
        super().__init__(state, context, self._is_spent)
        self._patience = 0 if state.loop.is_halving else state.cfg.TRAIN.PATIENCE

    def on_training_start(self) -> None:
        state, period = self._state, self._state.loop.validation_period
        if state.cfg.TRAIN.PATIENCE and state.loop.is_halving:
            log.warning("TRAIN.PATIENCE has no effect under ASHA, which stops the trials itself.")
        elif self._patience:
            every = state.in_steps(period) if period else state.steps
            if (self._patience + 1 - state.loop.initial_validation) * every >= state.steps:
                log.warning(
                    "The run has too few validations for a TRAIN.PATIENCE of %d to end it. "
                    "Shorten min_validation_period, or train for longer.",
                    self._patience,
                )
        super().on_training_start()

    def _is_spent(self, scored: Sequence[Mapping[str, Any]]) -> str:
        loop = self._state.loop
        best = min(scored, key=loop.sort_key)
        if not self._patience or loop.sort_key(best) == math.inf:
            return ""
        if sum(entry["step"] > best["step"] for entry in scored) < self._patience:
            return ""
        return (
            f"The best {loop.metric} is still that of step {best['step']}, which --best takes. "
            "To go on, raise TRAIN.PATIENCE."
        )
