"""Choosing which of a run's checkpoints a command uses, and telling the user."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from unite.building.datasets import DATASETS
from unite.settings.schema import RUN_SECTION
from unite.storage.checkpoint import (
    STATE,
    Damaged,
    check_resumable,
    is_exported,
    read_without_weights,
)
from unite.storage.run_folder import RunFolder
from unite.tasks import Task
from unite.tasks.intervals import stored_intervals
from unite.tasks.overall import OVERALL
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.text import as_line, interval_in_words, short, to_json


def find_checkpoint(path: Path, best: bool = False) -> Path:
    """Return `path` if it is a checkpoint or a model file, or else the run's latest or best."""
    if is_exported(path):
        raise UserError(f"{path} is an exported file. Give the run that it came from.")
    if path.is_file() or (path / STATE).is_file() or (path / "load_data.json").is_file():
        return path
    if not path.is_dir():
        raise UserError(
            f"{path} is not a folder or a file. Give a run, a checkpoint or a .pth file."
        )
    run = RunFolder(path)
    if not (saved := _saved(run)):
        raise UserError(
            f"{path} holds no complete checkpoint. Give a run folder that has trained as far as "
            "one, or one checkpoint's folder."
        )
    try:
        history = read_without_weights(chosen := saved[max(saved)]).record["history"]
        if best:
            if not (ranked := [step for step in run.ranked_steps(history) if step in saved]):
                raise UserError(f"{path} has no validated checkpoint. Leave out --best.")
            read_without_weights(chosen := saved[ranked[0]])
    except Damaged as error:
        intact = [f"{folder} (step {step})" for step, folder in saved.items() if _opens(folder)]
        remedy = (
            f"give one of the whole checkpoints: {', '.join(intact)}" if intact else "train anew"
        )
        raise UserError(f"{error.path} {error.how}. Restore it, or {remedy}.") from None
    return chosen


def short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Map each absolute path to its name, or to its relative path where names collide."""
    absolute = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    root = os.path.commonpath([path.parent for path in absolute])
    names = [path.name for path in absolute]
    return {p: p.name if names.count(p.name) == 1 else str(p.relative_to(root)) for p in absolute}


def _saved(run: RunFolder) -> dict[int, Path]:
    """Return the checkpoints by step, including intact weights with no valid metadata.json."""
    saved = {}
    for folder in run.incomplete_checkpoints():
        with suppress(Damaged):
            saved[read_without_weights(folder).record["step"]] = folder
    return dict(sorted((saved | run.complete_checkpoints()).items()))


def _opens(folder: Path) -> bool:
    with suppress(Damaged):
        return bool(read_without_weights(folder))
    return False


def resume_point(run: RunFolder) -> tuple[int, Path | None, list[Path]]:
    """Return the newest intact checkpoint's step and folder, and the damaged ones after it."""
    for folder in run.incomplete_checkpoints():
        with suppress(Damaged):
            if (folder / "load_data.json").exists():  # this file shows that the save had finished
                metadata = {"steps_completed": check_resumable(folder)}
                write_text(folder / "metadata.json", to_json(metadata))
    faults: dict[Path, Damaged] = {}
    for step, folder in reversed(run.saves()):
        try:
            check_resumable(folder)
        except Damaged as error:
            faults[folder] = error
            continue
        for fault in faults.values():
            log.warning("%s %s, so the run goes back to step %d.", fault.path, fault.how, step)
        return step, folder, list(faults)
    if faults:
        fault = next(iter(faults.values()))
        raise UserError(
            f"{fault.path} {fault.how}, and no whole checkpoint is left to resume from. Restore "
            "it, or give --out a new folder."
        )
    if run.has_saved():
        raise UserError(
            f"{run.checkpoints} no longer holds a checkpoint to resume from. "
            "Put it back, or give --out a new folder."
        )
    return 0, None, []


def tell_choice(path: Path, chosen: Path, best: bool, tasks: Mapping[str, Task]) -> None:
    """Log the chosen checkpoint's step and scores. With `best`, log the latest's to compare."""
    record = read_without_weights(chosen).record
    how = ""
    if path != chosen:
        how = ", the latest"
    if path != chosen and best:
        how = f", the best by {RunFolder(path).read_config()[RUN_SECTION]['metric']}"
    steps = f"step {record['step']} of {record['run']['steps']}"
    if best and _was_validated_on_a_test_set(record["settings"]):
        log.warning(
            "--best chooses by this benchmark's test frames, so its score there is too good to "
            "publish. Use the latest checkpoint, or train with TRAIN.HOLDOUT."
        )
    log.info("Using %s%s. %s", steps, how, _scores_with_intervals(record, tasks))
    if not best:
        return
    latest = read_without_weights(find_checkpoint(path)).record
    if latest["step"] != record["step"]:
        log.info("The latest is step %d. %s", latest["step"], _scores_with_intervals(latest, tasks))


def _scores_with_intervals(record: Mapping[str, Any], tasks: Mapping[str, Task]) -> str:
    return scores_line(record["history"], tasks, stored_intervals(record["details"]))


def _was_validated_on_a_test_set(settings: Mapping[str, Any]) -> bool:
    return DATASETS[settings["DATASET_NAME"]].tests_on_val and not settings["TRAIN"]["HOLDOUT"]


def write_listing(
    run: RunFolder, history: Sequence[Mapping[str, Any]], tasks: Mapping[str, Task]
) -> None:
    """Write checkpoints.txt, so that no one has to open the checkpoints to tell them apart."""
    saved = run.complete_checkpoints()
    lines = []
    best = next((step for step in run.ranked_steps(history) if step in saved), None)
    for step, folder in saved.items():
        marks = [mark for mark, at in (("latest", max(saved)), ("best", best)) if at == step]
        scores = scores_line([entry for entry in history if entry["step"] <= step], tasks, {})
        place = folder.relative_to(run.path)
        lines.append(f"step {step:<7} {', '.join(marks):<12}  {place}  {scores}\n")
    if lines:
        write_text(run.listing, "".join(lines))


def scores_line(
    history: Sequence[Mapping[str, Any]], tasks: Mapping[str, Task], intervals: Mapping[str, Any]
) -> str:
    """Return the scores of the last validation in `history`, as one line of text."""
    entry = next((entry for entry in reversed(history) if entry["kind"] == "validation"), None)
    if entry is None:
        return "It has not been validated."
    shown = {name: entry[name] for task in tasks.values() for name in task.summary}
    if OVERALL in entry and len(tasks) > 1:
        shown[OVERALL] = entry[OVERALL]
    for name in shown.keys() & intervals:
        shown[name] = f"{short(shown[name])} ({interval_in_words(intervals[name])})"
    return f"At step {entry['step']}: {as_line(shown)}"
