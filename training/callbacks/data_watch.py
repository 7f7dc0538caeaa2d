"""Notice on resume that data files were edited since the checkpoint."""

from typing import Any

import numpy as np
from determined.pytorch import PyTorchCallback

from unite.data.splits.seen import Seen
from unite.storage.checkpoint import RECORD_KEY
from unite.training.state import TrialState
from unite.utils.logs import log


class DataWatch(PyTorchCallback):
    """This only warns of edited files, since repairing a file that stopped a run is an edit too."""

    def __init__(self, state: TrialState) -> None:
        self._state = state

    def on_training_start(self) -> None:
        state = self._state  # which reads the files here, before any is edited
        log.debug("Watching %d images, and %s.", len(state.seen.training), state.scored_set)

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
        edited = self._edited(record, "validation")
        before, now = record["validation_set"], state.scored_set["validation_set"]
        if before and before.split()[0] != now.split()[0]:
            edited = f"it was ({before}) and is now ({now})"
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
        before, now = (
            getattr(seen, split) for seen in (Seen.from_record(record), self._state.seen)
        )
        if not before.rows["stem"].any():
            return ""
        if len(before) != len(now) or before.listing() != now.listing():
            return "it has other images or labels"
        frames = self._state.listed[split]
        rows = np.flatnonzero(before.rows["digest"] != now.rows["digest"]).tolist()
        files = [frames.root / frames.name(row) for row in rows]
        for name, checksums in before.labels.items():
            rows = np.flatnonzero(checksums != now.labels[name]).tolist()
            files += [frames.label_files(row)[name][0] for row in rows]
        files = list(dict.fromkeys(files))
        more = f" and {len(files) - 1} more files were" if files[1:] else " was"
        return f"{files[0]}{more} edited" if files else ""
