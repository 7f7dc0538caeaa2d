"""Keeps a local run's folder up to date."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from determined.pytorch import PyTorchCallback
from torch.utils.tensorboard import SummaryWriter

from utils.callbacks.previews import Previews
from utils.callbacks.record import Record
from utils.results import to_json
from utils.run_folder import RunFolder, write_atomically


class RunWriter(PyTorchCallback):
    """The files mirror the record, so a resume also takes back what followed its checkpoint."""

    def __init__(
        self,
        run: RunFolder,
        config: Mapping[str, Any],
        record: Record,
        previews: Previews,
        keep_best: int,
    ) -> None:
        self._run, self._config, self._keep_best = run, config, keep_best
        self._record, self._previews = record, previews

    def on_training_start(self) -> None:
        self._run.write_config(self._config)
        self._run.discard_incomplete()
        self._write_history()
        self._write_results()
        self._run.prune(self._keep_best)
        if self._run.tensorboard.exists():
            SummaryWriter(str(self._run.tensorboard), purge_step=self._record.step + 1).close()

    def on_training_workload_end(self, avg_metrics: Any, batch_metrics: Any) -> None:
        self._write_history()

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._write_history()
        self._write_results()
        if self._previews.latest is not None:
            picture = io.BytesIO()
            self._previews.latest.save(picture, "PNG")
            write_atomically(self._run.samples, picture.getvalue())

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Put the state on the disk before metadata.json declares it complete."""
        for name in ("state_dict.pth", "trial_state.pkl", "load_data.json"):
            _sync(Path(checkpoint_dir, name))

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        _sync(self._run.checkpoints / uuid / "metadata.json")
        self._run.note_saved()
        self._run.prune(self._keep_best)

    def _write_history(self) -> None:
        lines = "".join(f"{to_json(entry)}\n" for entry in self._record.history)
        write_atomically(self._run.history, lines.encode())

    def _write_results(self) -> None:
        for path, results in (
            (self._run.metrics, self._record.metrics),
            (self._run.details, self._record.details),
        ):
            if results:
                write_atomically(path, f"{to_json(results, indent=2)}\n".encode())
            else:
                path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
