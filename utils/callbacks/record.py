"""A run's history, and what a checkpoint carries besides Determined's own state."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from determined.pytorch import PyTorchCallback

from utils.callbacks.validation import ValidationScores
from utils.checkpoint import FORMAT_VERSION, RECORD_KEY, read_record
from utils.errors import UserError
from utils.results import as_line, with_protocol

log = logging.getLogger("unite")

_FIXED = {
    "global_batch_size": "global_batch_size",
    "accumulation": "optimizations.aggregation_frequency",
}


class Record(PyTorchCallback):
    def __init__(
        self,
        settings: Mapping[str, Any],
        scores: ValidationScores,
        forbidden_changes: Callable[[Mapping[str, Any], Mapping[str, Any]], list[str]],
    ) -> None:
        self._settings, self._scores, self._forbidden_changes = settings, scores, forbidden_changes
        self.step = 0  # batches trained
        self.steps_per_epoch = 1
        self.run: dict[str, int] = {}  # the seed, batch size, accumulation and length
        self.training_set = self.validation_set = ""  # their fingerprints
        self._scored_set = ""  # the validation set's, when `metrics` were taken
        self.history: list[dict[str, Any]] = []
        self.metrics: dict[str, Any] = {}  # of the last validation
        self.details: dict[str, Any] = {}

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        self.step = first_batch_idx

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        self._note(
            "training", {k: v for k, v in avg_metrics.items() if k not in ("batches", "epochs")}
        )

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self.metrics = with_protocol(metrics, self._settings["NORMAL_PROTOCOL"])
        self.details, self._scored_set = self._scores.details, self.validation_set
        self._note("validation", self.metrics)

    def _note(self, kind: str, results: Mapping[str, Any]) -> None:
        epoch = self.step / self.steps_per_epoch
        self.history.append({"kind": kind, "step": self.step, "epoch": epoch, **results})
        log.info("step %d, epoch %.4g, %s: %s", self.step, epoch, kind, as_line(results))

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "class_names": self._settings["CLASS_NAMES"],
            "step": self.step,
            "training_set": self.training_set,
            "validation_set": self._scored_set,
            "run": self.run,
            "history": self.history,
            "metrics": self.metrics,
            "details": self.details,
        }

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        record = read_record(checkpoint, "The checkpoint")
        if self.step > 0:  # else the checkpoint is another trial's, and only its weights count
            self._check_resume(record)
            self.history, self.metrics = record["history"], record["metrics"]
            self.details, self._scored_set = record["details"], record["validation_set"]

    def _check_resume(self, record: Mapping[str, Any]) -> None:
        """A cluster lets `det experiment continue` change anything."""
        before, steps = record["run"], self.run["steps"]
        changes = self._forbidden_changes(record["settings"], self._settings) + [
            f"{name} was {before[key]} and is now {self.run[key]}"
            for key, name in _FIXED.items()
            if before.get(key, self.run[key]) != self.run[key]
        ]
        if changes:
            raise UserError(
                f"Cannot resume: {'; '.join(changes)}. Undo the change, or start a new trial "
                "from this one's weights, with searcher.source_trial_id."
            )
        if record["training_set"] != self.training_set:
            raise UserError(
                f"Cannot resume: the training set was ({record['training_set']}) and is now "
                f"({self.training_set}). Restore its files, or start a new run."
            )
        if steps < self.step:
            raise UserError(
                f"Cannot resume: the length (searcher.max_length) is now {steps} steps, and "
                f"{self.step} are already trained. Give a longer one."
            )
        if steps != before["steps"]:
            log.info(
                "The run now has %d steps, not %d. It joins that length's schedule at step %d.",
                *(steps, before["steps"], self.step),
            )
