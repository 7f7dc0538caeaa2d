"""Checking a data set: its findings, and a picture of its labels."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from unite.building import splits
from unite.reports.sheet_file import refuse_data_file, save_sheet
from unite.storage.experiment_file import ExperimentFile
from unite.utils.errors import UserError


def check_data(experiment: ExperimentFile, picture: Path | None) -> dict[str, Any]:
    """Read every file of the data set, and return the findings that `unite.check` describes."""
    experiment.refuse_unnamed_plugins()
    cfg = experiment.resolve()
    if picture:
        refuse_data_file(picture, cfg)
    survey = splits.survey(cfg)
    findings = {key: getattr(survey, key) for key in ("format", "problems", "warnings", "splits")}
    findings["files"] = survey.account and asdict(survey.account)
    if count := len(survey.problems):
        problems = f"{count} problems" if count > 1 else "1 problem"
        raise UserError(f"The data set has {problems}. The first: {survey.problems[0]}", findings)
    if picture:
        save_sheet(splits.training_sheet(cfg), picture)
    return findings
