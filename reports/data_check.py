"""Checking a data set: its findings, and a picture of its labels."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL.PngImagePlugin import PngInfo
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.frames import spread
from unite.data.sources.pictures import PictureFile
from unite.storage.experiment_file import ExperimentFile
from unite.tasks.sheet import draw_sheet
from unite.utils.atomic import replacing
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES, files_under
from unite.utils.logs import quiet_log

_SHEET_ROWS = 8
_FIELD, _MAKER = "Software", "unite check"  # by which a later call knows that a sheet is no data


def check_data(experiment: ExperimentFile, picture: Path | None) -> dict[str, Any]:
    """Read every file of the data set, and return the findings that `unite.check` describes."""
    experiment.refuse_unnamed_plugins()
    cfg = experiment.resolve()
    if picture:
        _refuse_data_file(picture, cfg)
    survey = splits.survey(cfg)
    findings = {key: getattr(survey, key) for key in ("format", "problems", "warnings", "splits")}
    findings["skipped_points"] = survey.skipped_points
    findings["files"] = survey.account and asdict(survey.account)
    if count := len(survey.problems):
        problems = f"{count} problems" if count > 1 else "1 problem"
        raise UserError(f"The data set has {problems}. The first: {survey.problems[0]}", findings)
    if picture:
        _write_sheet(picture, cfg)
    return findings


def _write_sheet(path: Path, cfg: CfgNode) -> None:
    """Draw some augmented training samples, with their labels over them."""
    with quiet_log():  # the survey has already reported these warnings
        samples = splits.training_samples(cfg, seed=0)
    chosen = spread(samples.frames, _SHEET_ROWS)
    shown = list(map(samples.load, chosen))
    images = [sample["image"] for sample in shown]
    names = [samples.frames.name(index).encode(errors="replace").decode() for index in chosen]
    sheet = draw_sheet(build.tasks(cfg), images, labels=shown, overlays=True, names=names)
    (info := PngInfo()).add_text(_FIELD, _MAKER)
    with replacing(path) as partial:
        sheet.save(partial, pnginfo=info)


def _refuse_data_file(path: Path, cfg: CfgNode) -> None:
    """Raise a UserError if `path` is a file under DATASET_DIR, even through a link."""
    if not (cfg.DATASET_DIR and path.exists()):
        return
    with suppress(UserError), PictureFile(path).opened() as picture:
        if picture.info.get(_FIELD) == _MAKER:
            return
    root = Path(cfg.DATASET_DIR)
    files = (root / name for name in files_under(root, LABEL_SUFFIXES))
    if any(file.exists() and path.samefile(file) for file in files):
        raise UserError(
            f"{path} is an input, since it belongs to {root}, and would be written over. "
            "Give --sheet another name."
        )
