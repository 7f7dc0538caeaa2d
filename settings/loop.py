"""What an experiment file says about the training loop, as opposed to the settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unite.settings.values import integer, parse, switch, text
from unite.utils.errors import UserError

HALVING_SEARCHERS = ("adaptive_asha", "async_halving")
_UNITS = ("epochs", "batches", "records")


@dataclass(frozen=True)
class Length:
    """A length of training, in epochs, batches or records."""

    unit: str
    count: int

    def batches(self, per_epoch: int, global_batch_size: int) -> int:
        """Convert the length to batches.

        Determined divides `records` by the batch size as the experiment states it, even where it
        rounds that size down for the slots. So `global_batch_size` must be the stated one.
        """
        if self.unit == "records":
            return max(self.count // global_batch_size, 1)
        return self.count * (per_epoch if self.unit == "epochs" else 1)


@dataclass(frozen=True)
class LoopConfig:
    """How long a run trains, when it validates and saves, and how it ranks its checkpoints."""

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
    is_test: bool = False  # whether `det experiment create --test` replaced the searcher

    def sort_key(self, metrics: Mapping[str, Any]) -> float:
        """Return a number that is smaller for a better score, and infinite if there is none."""
        score = metrics.get(self.metric, math.nan) * (1 if self.smaller_is_better else -1)
        return score if math.isfinite(score) else math.inf

    def updates(self, batches: int) -> int:
        """Return the number of optimiser steps in `batches` batches."""
        if self.is_test:
            return 1
        if batches < self.accumulation:
            raise UserError(
                f"The run has {batches} batches, too few for one update at an "
                f"optimizations.aggregation_frequency of {self.accumulation}. Train for longer."
            )
        return batches // self.accumulation


def read_loop_config(config: Mapping[str, Any], source: str = "the experiment") -> LoopConfig:
    """Read the training loop's part of an experiment's `config`, which may lack defaults."""

    def get(path: str, parser: Any, default: Any) -> Any:
        value: Any = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else parse(parser, value, path, source)

    length = get("searcher.max_length", _length, None)
    if length is None:
        raise UserError(f"{source}: searcher.max_length is missing or 0. Give it as {{epochs: N}}.")
    return LoopConfig(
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
        is_halving=get("searcher.name", text, "") in HALVING_SEARCHERS,
        is_test=str(config.get("description")).startswith("[test-mode]")
        and length == Length("batches", 1),
    )


def check_one_length(config: Mapping[str, Any], source: str = "the experiment") -> None:
    """Refuse an ASHA search whose searcher and training loop disagree on a trial's length.

    A master does not replace a trial that ends before `max_time`, so it would skip trials and still
    report the search as complete. A trial that it ends before `max_length` would leave its
    schedule unfinished.
    """
    loop = read_loop_config(config, source)
    searcher = config["searcher"]
    if not loop.is_halving:
        return
    unit, count = loop.length.unit, loop.length.count
    if unit == "records":
        raise UserError(
            f"{source}: ASHA cannot count records. Give searcher.max_length in epochs or batches, "
            "and the same unit and number as searcher.time_metric and searcher.max_time."
        )
    if (searcher.get("time_metric"), searcher.get("max_time")) != (unit, count):
        raise UserError(
            f"{source}: searcher.max_length is {count} {unit}, but searcher.max_time is "
            f"{searcher.get('max_time')} and searcher.time_metric is "
            f"{searcher.get('time_metric')}. A trial has one length. Set max_time: {count} and "
            f"time_metric: {unit}, or change max_length."
        )
    if not loop.validation_period:
        raise UserError(
            f"{source}: ASHA stops trials at their validations. Add min_validation_period: "
            "{epochs: 1}."
        )


def _length(value: Any) -> Length | None:
    """Parse a length. Return None for a length of 0, which is Determined's way to say "never"."""
    if isinstance(value, Mapping) and len(value) == 1:
        ((unit, count),) = value.items()
        if unit in _UNITS and type(count) is int and count >= 0:
            return Length(unit, count) if count else None
    raise ValueError("{epochs: N}, {batches: N} or {records: N}")
