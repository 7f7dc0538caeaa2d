"""What an experiment file says about the course of training, as opposed to the settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unite.settings.values import integer, parse, switch, text
from unite.tasks import Task
from unite.tasks.evaluator import metric_names
from unite.tasks.overall import is_larger_better
from unite.utils.errors import UserError, unknown

_UNITS = ("epochs", "batches", "records")


@dataclass(frozen=True)
class Length:
    unit: str
    count: int

    def batches(self, per_epoch: int, global_batch_size: int) -> int:
        if self.unit == "records":
            return max(self.count // global_batch_size, 1)
        return self.count * (per_epoch if self.unit == "epochs" else 1)


@dataclass(frozen=True)
class Plan:
    length: Length
    validation_period: Length | None
    checkpoint_period: Length | None
    report_every: int
    accumulation: int
    initial_validation: bool
    metric: str
    smaller_is_better: bool
    keep_best: int
    seed: int
    is_halving: bool = False  # whether the searcher stops trials

    def updates(self, batches: int) -> int:
        """How often the optimiser steps in so many batches."""
        if batches < self.accumulation:
            raise UserError(
                f"The run has {batches} batches, too few for one update at an "
                f"optimizations.aggregation_frequency of {self.accumulation}. Train for longer."
            )
        return batches // self.accumulation


def read_plan(config: Mapping[str, Any], source: str = "the experiment") -> Plan:
    """`config` may be as the user wrote it, with no defaults filled in."""

    def get(path: str, parser: Any, default: Any) -> Any:
        value: Any = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else parse(parser, value, path, source)

    length = get("searcher.max_length", _length, None)
    if length is None:
        raise UserError(f"{source}: searcher.max_length is missing or 0. Give it as {{epochs: N}}.")
    return Plan(
        length=length,
        validation_period=get("min_validation_period", _length, None),
        checkpoint_period=get("min_checkpoint_period", _length, None),
        report_every=get("scheduling_unit", integer(1), 100),
        accumulation=get("optimizations.aggregation_frequency", integer(1), 1),
        initial_validation=get("perform_initial_validation", switch, False),
        metric=get("searcher.metric", text, "validation_loss"),
        smaller_is_better=get("searcher.smaller_is_better", switch, True),
        keep_best=get("checkpoint_storage.save_trial_best", integer(0), 3),
        seed=get("reproducibility.experiment_seed", integer(0, below=2**32), 0),
        is_halving=get("searcher.name", text, "") in ("adaptive_asha", "async_halving"),
    )


def check_metric(plan: Plan, tasks: Mapping[str, Task], source: str = "the experiment") -> None:
    """The wrong direction would keep the worst checkpoints and trials, and delete the best."""
    if plan.metric not in metric_names(tasks):
        raise UserError(f"{source}: {unknown('searcher.metric', plan.metric, metric_names(tasks))}")
    smaller = not is_larger_better(plan.metric, tasks.values())
    if plan.smaller_is_better != smaller:
        raise UserError(
            f"{source}: a {'smaller' if smaller else 'larger'} {plan.metric} is better. "
            f"Set searcher.smaller_is_better to {str(smaller).lower()}."
        )


def _length(value: Any) -> Length | None:
    """Determined writes "never" as a length of 0."""
    if isinstance(value, Mapping) and len(value) == 1:
        ((unit, count),) = value.items()
        if unit in _UNITS and type(count) is int and count >= 0:
            return Length(unit, count) if count else None
    raise ValueError("{epochs: N}, {batches: N} or {records: N}")
