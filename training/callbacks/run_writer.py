"""Keep a local run's folder up to date."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from determined.pytorch import PyTorchCallback
from torch.utils.tensorboard import SummaryWriter

from unite.storage.run_folder import RunFolder
from unite.storage.selection import write_listing
from unite.training.state import TrialState
from unite.utils.atomic import replacing, sync


class RunWriter(PyTorchCallback):
    """This mirrors the record in files, so a resume also undoes what followed its checkpoint."""

    def __init__(self, state: TrialState, run: RunFolder, config: Mapping[str, Any]) -> None:
        self._state, self._run, self._config = state, run, config

    def on_training_start(self) -> None:
        self._run.write_config(self._config)
        self._run.discard_incomplete()
        self._run.write_history(self._state.history)
        self._run.write_results(self._state.metrics, self._state.details)
        self._prune()
        if self._run.tensorboard.exists():
            SummaryWriter(str(self._run.tensorboard), purge_step=self._state.step + 1).close()

    def on_training_workload_end(self, avg_metrics: Any, batch_metrics: Any) -> None:
        self._run.write_history(self._state.history)

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._run.write_history(self._state.history)
        self._run.write_results(self._state.metrics, self._state.details)
        if self._state.preview is not None:
            with replacing(self._run.samples) as path:
                self._state.preview.save(path, compress_level=1)

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Put the state on the disk before metadata.json declares it complete."""
        for name in ("state_dict.pth", "trial_state.pkl", "load_data.json"):
            sync(Path(checkpoint_dir, name))

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        sync(self._run.checkpoints / uuid / "metadata.json")
        self._run.note_saved()
        self._prune()

    def _prune(self) -> None:
        self._run.prune(self._state.loop.keep_best, self._state.history)
        write_listing(self._run, self._state.history, self._state.tasks)
