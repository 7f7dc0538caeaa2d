"""Record a run's history, and what a checkpoint carries besides Determined's own state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from determined.pytorch import PyTorchCallback

from unite.building import splits
from unite.building.datasets import normal_axes
from unite.data.sizes import measure_sizes
from unite.modules import UNITENet
from unite.settings.layers import flatten, plain
from unite.settings.migrations import FORMAT_VERSION, is_as_recorded
from unite.storage.checkpoint import RECORD_KEY, read_record
from unite.storage.plugin_record import describe_plugins
from unite.storage.run_config import forbidden_changes, versions
from unite.training.feature_summary import feature_summary
from unite.training.head_crops import FrozenSource
from unite.training.state import TrialState
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.text import as_line, with_protocol

_FIXED = {
    "global_batch_size": "global_batch_size",
    "accumulation": "optimizations.aggregation_frequency",
}


class Record(PyTorchCallback):
    def __init__(self, state: TrialState, net: UNITENet, cached: FrozenSource) -> None:
        self._cached = cached
        self._state, self._net, self._settings = state, net, plain(state.cfg)
        # What the validation set was when the metrics were taken.
        self._scored_set: dict[str, Any] = {"validation_set": "", "validation_labels": {}}

    @cached_property
    def _training_set(self) -> str:
        return f"{len(self._state.training)} images, {self._state.seen.training.listing()}"

    @cached_property
    def _of_the_camera(self) -> dict[str, Any]:
        length = splits.focal_length(cfg := self._state.cfg, self._state.training.frames)
        return {
            "focal_length": length,
            "fields_of_view": splits.fields_of_view(cfg, self._state.training_frames),
            "normal_axes": normal_axes(flatten(cfg)),
        }

    @cached_property
    def _image_sizes(self) -> dict[str, Any] | None:
        sizes = measure_sizes(self._state.training_frames, self._state.cfg.INPUT_SHORT_SIDE)
        return sizes._asdict() if sizes else None

    @property
    def _run(self) -> dict[str, int]:
        state = self._state
        run = {"seed": state.seed, "global_batch_size": state.batch_size, "steps": state.steps}
        return run | {"accumulation": state.loop.accumulation}

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        self._state.step = first_batch_idx

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        self._note(
            "training", {k: v for k, v in avg_metrics.items() if k not in ("batches", "epochs")}
        )

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._state.metrics = with_protocol(metrics, self._settings["NORMAL_PROTOCOL"])
        self._scored_set = self._state.scored_set
        self._note("validation", self._state.metrics)

    def _note(self, kind: str, results: Mapping[str, Any]) -> None:
        step, epoch = self._state.step, self._state.epochs_at(self._state.step)
        self._state.history.append({"kind": kind, "step": step, "epoch": epoch, **results})
        log.info("step %d, epoch %.4g, %s: %s", step, epoch, kind, as_line(results))

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "class_names": self._settings["CLASS_NAMES"],
            "training_set": self._training_set,
            **self._scored_set,
            "run": self._run,
            "versions": versions(),
            "images": self._state.seen.as_record() | {"n_training": self._state.n_training_images},
            **describe_plugins(self._state.cfg, self._net),
            **self._of_the_camera,
            "image_sizes": self._image_sizes,
            **feature_summary(self._state, self._net, self._cached),
            **{key: getattr(self._state, key) for key in ("step", "history", "metrics", "details")},
        }

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        record, state = read_record(checkpoint, "The checkpoint"), self._state
        if state.step > 0:  # else the checkpoint is another trial's, and only its weights count
            self._check_resume(record)
            state.history, state.metrics = record["history"], record["metrics"]
            state.details = record["details"]
            self._scored_set = {key: record[key] for key in self._scored_set}

    def _check_resume(self, record: Mapping[str, Any]) -> None:
        """Refuse changes that break a resume, since `det experiment continue` allows any."""
        before, steps = record["run"], self._run["steps"]
        changes = forbidden_changes(record["settings"], self._settings) + [
            f"{name} was {before[key]} and is now {self._run[key]}"
            for key, name in _FIXED.items()
            if not is_as_recorded(before[key], self._run[key])
        ]
        if changes:
            raise UserError(
                f"Cannot resume: {'; '.join(changes)}. Undo the change: a master has stored it, "
                "so continue once more with the earlier value. Or start a new trial from this "
                "one's checkpoint, with TRAIN.START_FROM."
            )
        if not is_as_recorded(record["training_set"], self._training_set):
            raise UserError(
                f"Cannot resume: the training set was ({record['training_set']}) and is now "
                f"({self._training_set}). To learn from the data as it is now, train into a new "
                "folder with --from this run (TRAIN.START_FROM). Or restore the files."
            )
        if steps < self._state.step:
            raise UserError(
                f"Cannot resume: the length (searcher.max_length) is now {steps} steps, and "
                f"{self._state.step} are already trained. Give a longer one."
            )
        if steps != before["steps"]:
            log.info(
                "The run now has %d steps, not %d. It joins that length's schedule at step %d.",
                *(steps, before["steps"], self._state.step),
            )
