"""Finding the experiment file that an argument stands for: a file, a data set or a planned run."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from yacs.config import CfgNode

from unite.building.experiment import Overrides, load_experiment, read_experiment
from unite.building.unused import warn_of_unused
from unite.settings.arguments import Place, Settings, as_layer, as_path
from unite.settings.hyperparameters import read_hyperparameters
from unite.storage.run_folder import RunFolder
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.trial_folders import (
    INSTALLED,
    OWN_DATA_RECIPE,
    has_other_code,
    or_installed,
    trial_folder_of,
)
from unite.utils.yaml_files import read_yaml

_ENTRYPOINT = "model_def:UNITETrial"


class ExperimentFile(NamedTuple):
    """An experiment file, with the settings by which the caller overrides it."""

    path: Path
    folder: Path  # where its relative paths start
    settings: dict[str, Any]

    def resolve(self) -> CfgNode:
        """Return the resolved settings, and warn of those that have no effect."""
        loaded = load_experiment(self.path, self.folder, Overrides(self.settings))
        warn_of_unused(loaded.cfg, loaded.layers)
        return loaded.cfg

    def refuse_unnamed_plugins(self) -> None:
        """Refuse an experiment whose files name plug-ins that the caller's settings do not."""
        hyperparameters = read_experiment(self.path)["hyperparameters"]
        layers = read_hyperparameters(hyperparameters, self.folder, str(self.path)).layers
        trusted = self.settings.get("PLUGINS", [])
        named = [plugin for layer in layers for plugin in layer.parsed().get("PLUGINS", [])]
        if unnamed := [plugin for plugin in named if plugin not in trusted]:
            plugins = shlex.quote(f"PLUGINS=[{', '.join(dict.fromkeys([*named, *trusted]))}]")
            raise UserError(
                f"{self.path} names the plug-in {unnamed[0]}, and importing that runs its code. If "
                f"you trust it, add --set {plugins}."
            )


def find_experiment(place: Place, settings: Settings) -> ExperimentFile:
    """Return the experiment of a file, an installed recipe, a planned run or a data set."""
    if not (folder := as_path(place)).is_dir():
        return find_file(place, settings)
    if RunFolder(folder).has_begun():
        return stored_plan(RunFolder(folder), settings)
    if "DATASET_DIR" in (overrides := as_layer(settings).parsed()):
        raise UserError(f"{folder} is the data set, so leave out DATASET_DIR.")
    overrides["DATASET_DIR"] = str(folder.resolve())
    return ExperimentFile(INSTALLED / OWN_DATA_RECIPE, INSTALLED, overrides)


def find_file(place: Place, settings: Settings) -> ExperimentFile:
    """Return the experiment of a file, or else of the installed recipe of that name."""
    if not (path := or_installed(place)).is_file():
        raise UserError(
            f"{path} is not a file. Give an experiment, or an installed recipe such as "
            "experiments/folder/dinov2.yaml, or where the command takes one, a data set's folder."
        )
    overrides = as_layer(settings).parsed()
    if path != as_path(place):  # an installed recipe
        return ExperimentFile(path, Path.cwd(), overrides)
    if (folder := trial_folder_of(path)) and has_other_code(folder):
        log.warning(
            "The code in %s differs from the installed unite, which runs. To run that folder's, "
            "use `python -m unite` in it. To add parts of your own, write a plug-in.",
            folder,
        )
    return ExperimentFile(path, folder or path.resolve().parent, overrides)


def stored_plan(run: RunFolder, settings: Settings) -> ExperimentFile:
    """Return a run's plan. It may be a stranger's, so it must run none but trusted code."""
    if not run.plan.is_file():
        raise UserError(
            f"{run.path} has no {run.plan.name}, so it was trained from an experiment file. Give "
            "that file."
        )
    if read_yaml(run.plan).get("entrypoint") != _ENTRYPOINT:
        raise UserError(
            f"{run.plan} has an entrypoint of its own, which can run any code. If you trust it, "
            "give that file as the experiment."
        )
    plan = ExperimentFile(run.plan, INSTALLED, as_layer(settings).parsed())
    plan.refuse_unnamed_plugins()
    return plan
