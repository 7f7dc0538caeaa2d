"""This module defines the base class of a user's callbacks."""

from collections.abc import Mapping
from typing import Any, ClassVar

from unite.utils.parts import CALLBACK, Option


class Callback:
    """A callback is told of a run's progress, for example to pass it to an experiment tracker.

    Every registered callback is made once for each run, on its first slot only, and again when the
    run resumes. Without a constructor of its own, it gets each of its options as an attribute in
    lower case. Its methods do nothing by default.
    """

    role = CALLBACK
    options: ClassVar[tuple[Option, ...]] = ()

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)

    def on_start(self, step: int, settings: Mapping[str, Any]) -> None:
        """Called before training, with the steps trained so far and the settings by dotted key."""

    def on_report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called at each training report, with the mean losses and the learning rates."""

    def on_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called after each validation, with its metrics."""

    def on_end(self) -> None:
        """Called when the run ends, stops or fails."""
