"""A run's config.yaml, and which changes to it a resume allows."""

import platform
from collections.abc import Collection, Mapping
from functools import cache
from importlib import metadata
from itertools import islice
from typing import Any

from yacs.config import CfgNode

from unite.building.experiment import Experiment, Overrides
from unite.building.unused import without_effect
from unite.settings import migrations
from unite.settings.layers import flatten, nest, plain
from unite.settings.schema import FREE, RUN_SECTION, has, setting_of
from unite.storage.run_folder import RunFolder
from unite.utils.errors import UserError
from unite.utils.version import VERSION

_PACKAGES = ("determined", "torch", "torchvision", "numpy", "pillow", "yacs")
_FIXED_IN_RUN = ("seed", "global_batch_size", "accumulation")


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python, of unite, and of the packages that decide a run's numbers."""
    installed = {
        name: d.version for name in _PACKAGES for d in islice(metadata.distributions(name=name), 1)
    }
    return {"python": platform.python_version(), "unite": VERSION} | installed


def describe(experiment: Experiment, overrides: Overrides) -> dict[str, Any]:
    """Return the content of a run's config.yaml: its settings, length and package versions."""
    loop = experiment.loop
    return plain(experiment.cfg) | {
        RUN_SECTION: {
            "format": migrations.FORMAT_VERSION,
            "seed": experiment.seed,
            "global_batch_size": experiment.config["hyperparameters"]["global_batch_size"],
            "length": f"{loop.length.count} {loop.length.unit}",
            "accumulation": loop.accumulation,
            "metric": loop.metric,
            "smaller_is_better": loop.smaller_is_better,
            "overrides": vars(overrides),
            "versions": versions(),
        }
    }


def earlier_overrides(run: RunFolder) -> Overrides:
    """Return the overrides that a run was started with, without PLUGINS."""
    overrides = Overrides(**run.read_config()[RUN_SECTION]["overrides"])
    overrides.settings.pop("PLUGINS", None)  # what a run has stored must never make us import code
    return overrides


def settings_to_keep(run: RunFolder, cfg: CfgNode) -> dict[str, Any]:
    """Return an older run's stored values for settings whose default or recipe has changed."""
    return migrations.settings_to_keep(flatten(run.read_config()), flatten(cfg))


def check_resume(
    run: RunFolder, config: Mapping[str, Any], also_fixed: Collection[str] = ()
) -> None:
    """Refuse what would make the rest of the run differ from an uninterrupted one."""
    fixed = [*(f"{RUN_SECTION}.{key}" for key in _FIXED_IN_RUN), *also_fixed]
    if changes := forbidden_changes(run.read_config(), config, fixed):
        raise UserError(
            f"Cannot resume {run.path}: {'; '.join(changes)}. "
            "Undo the change, or give --out a new folder, where --from starts from this run."
        )


def forbidden_changes(
    before: Mapping[str, Any], now: Mapping[str, Any], also_fixed: Collection[str] = ()
) -> list[str]:
    """Describe each difference between two sets of settings that a resume does not allow."""
    before, now = migrations.upgrade_settings(flatten(before)), flatten(now)
    keys = [key for key in now | before if setting_of(key) and not has(key, FREE)]
    options = [key for key in keys if key.startswith(("OPTIONS.", "TASKS."))]
    if changed := [key for key in options if before.get(key) != now.get(key)]:
        idle = without_effect(CfgNode(nest(now)), changed)  # those of other parts and tasks
        keys = [key for key in keys if key not in idle]
    return [
        f"{key.removeprefix(f'{RUN_SECTION}.')} was {before.get(key)} and is now {now.get(key)}"
        for key in (*keys, *also_fixed)
        if before.get(key) != now.get(key)
    ]
