"""Notice on resume that data files were edited since the checkpoint."""

import logging
from functools import cached_property
from typing import Any

from determined.pytorch import PyTorchCallback

from unite.data.checksums import checksums
from unite.storage.checkpoint import RECORD_KEY
from unite.training.state import TrialState

log = logging.getLogger("unite")


class DataWatch(PyTorchCallback):
    """This only warns of edited files, since repairing a file that stopped a run is an edit too."""

    def __init__(self, state: TrialState) -> None:
        self._state = state

    @cached_property
    def _now(self) -> dict[str, dict[str, int]]:
        splits = {"training": self._state.training, "validation": self._state.validation}
        return {split: checksums(samples.frames) for split, samples in splits.items()}

    def on_training_start(self) -> None:
        log.debug("Watching %d files.", sum(map(len, self._now.values())))  # before any is edited

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY]["checksums"] = {
            split: " ".join(f"{value:x}" for value in by_file.values())
            for split, by_file in self._now.items()
        }

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        state, record = self._state, checkpoint[RECORD_KEY]
        if not state.step:  # the checkpoint is another trial's
            return
        if edited := self._edited(record, "training"):
            log.warning(
                "The training data has changed since step %d: %s. The run goes on with the files "
                "as they are now. If that was not meant, stop it and restore them. For a whole "
                "schedule on the new labels, train into a new folder with --from this run.",
                *(state.step, edited),
            )
        images = state.validation.frames.fingerprint(with_labels=False)
        if record["validation_set"] not in ("", images):
            edited = f"it was ({record['validation_set']}) and is now ({images})"
        else:
            edited = self._edited(record, "validation")
        if edited and (scored := [e for e in state.history if e["kind"] == "validation"]):
            log.warning(
                "The validation data has changed since step %d: %s. Earlier scores no longer "
                "count for --best or TRAIN.PATIENCE, and their checkpoints are kept. To score one "
                "on the data as it is now, give it to unite evaluate.",
                *(state.step, edited),
            )
            for entry in scored:
                entry["outdated"] = True

    def _edited(self, record: dict[str, Any], split: str) -> str:
        """Say in words which files of `split` have been edited, as far as the record tells."""
        if not record["checksums"]:
            return ""
        before, now = record["checksums"][split].split(), self._now[split]
        if len(before) != len(now):
            return "its images have other label files"
        names = [name for name, old in zip(now, before, strict=True) if now[name] != int(old, 16)]
        more = f" and {len(names) - 1} more files were" if names[1:] else " was"
        return f"{names[0]}{more} edited" if names else ""
