"""Plan a run for a data set, and write the plan as an experiment file."""

import math
import textwrap
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from unite.building.experiment import Overrides, experiment_from, read_experiment
from unite.planning.measure import measure
from unite.planning.rules import BATCH_SIZE, Draft, draft_plan
from unite.planning.task_choice import choose_tasks
from unite.planning.timing import fit_to_minutes, time_costs
from unite.settings.layers import nest
from unite.settings.loop import Length
from unite.settings.mounts import in_a_container
from unite.training.earlier_run import earlier_resolution, earlier_shape, inherited_settings
from unite.utils.devices import default_device
from unite.utils.logs import log, quiet_log
from unite.utils.trial_folders import INSTALLED, OWN_DATA_RECIPE
from unite.utils.yaml_files import to_yaml

_SOURCE = "the plan"
_INDENT = " " * 16


def plan_run(folder: Path, overrides: Overrides, minutes: float | None, slots: int = 1) -> str:
    """Measure the data set in `folder`, log a plan for it, and return that as an experiment file.

    Whatever `overrides` states stays as it is, and the file holds it too.
    """
    started = time.perf_counter()
    stated = overrides.settings | {"DATASET_DIR": str(folder)}
    recipe = read_experiment(INSTALLED / OWN_DATA_RECIPE)
    with quiet_log():  # the run gives each warning about the data once
        first = experiment_from(recipe, _SOURCE, INSTALLED, Overrides(stated))
        inherited: dict[str, Any] = {}
        if first.cfg.TRAIN.START_FROM:
            inherited = earlier_resolution(first.cfg, stated) | inherited_settings(first, stated)
            stated = inherited | stated
            first = experiment_from(recipe, _SOURCE, INSTALLED, Overrides(stated))
        choice = choose_tasks(first.cfg, first.layers, stated)
        stated |= choice.settings
        first = experiment_from(recipe, _SOURCE, INSTALLED, Overrides(stated))
        data = measure(first.cfg, choice.sizes)
        on_gpu = default_device().type == "cuda"
        stated |= {"MTL.TASKS": list(first.cfg.MTL.TASKS)}
        if first.cfg.TRAIN.START_FROM:  # the run keeps that model, whatever the rules would choose
            chosen, shape = draft_plan(data, stated, on_gpu).chosen, earlier_shape(first.cfg)
            inherited |= {
                k: v for k, v in shape.items() if k not in stated and chosen.get(k, v) != v
            }
        draft = draft_plan(data, inherited | stated, on_gpu, inherited.keys() - overrides.settings)
        if choice.reason:
            draft.reasons = {"Objects": choice.reason} | draft.reasons
        batch_size = overrides.batch_size or BATCH_SIZE
        if overrides.length:
            ((unit, count),) = overrides.length.items()
            per_epoch = math.ceil(data.n_training / batch_size)
            draft.steps = Length(unit, count).batches(per_epoch, batch_size)
            draft.reasons["Length"] = f"You set {count} {unit}."
        config = _as_experiment(recipe, draft, overrides)
        cfg = experiment_from(config, _SOURCE, INSTALLED, replace(overrides, settings={})).cfg
        per_slot = max(batch_size // slots, 1) if on_gpu else batch_size
        costs = time_costs(cfg, data, per_slot, draft.n_workers, started)
    if minutes:
        costs = fit_to_minutes(draft, data, costs, batch_size, minutes)
    seconds = costs.total(data.n_training, draft.settings["TRAIN.VIEWS"], draft.steps, batch_size)
    draft.reasons["Time"] = f"About {max(round(seconds / 60), 1)} min on this machine."

    tasks = ", ".join(first.cfg.MTL.TASKS)
    lines = [f"The plan for {tasks}, on {data.n_training} images of {folder.name!r}:"]
    for topic, reason in draft.reasons.items():
        first_line = f"  {topic}".ljust(len(_INDENT))
        lines += textwrap.wrap(reason, 98, initial_indent=first_line, subsequent_indent=_INDENT)
    log.info("%s", "\n".join(lines))
    config = _as_experiment(recipe, draft, overrides, costs.n_validations)
    config |= {"name": f"unite-{folder.name}"}
    return "".join(f"# {line}\n" for line in lines) + to_yaml(config)


def _as_experiment(
    recipe: dict[str, Any], draft: Draft, overrides: Overrides, n_validations: int = 1
) -> dict[str, Any]:
    """Return the recipe's keys for Determined, with the plan's settings, length and mounts."""
    period = {"batches": math.ceil(draft.steps / n_validations)}
    return recipe | {
        "hyperparameters": {
            "global_batch_size": overrides.batch_size or BATCH_SIZE,
            "n_workers": draft.n_workers,
            "config": draft.base,
            "DATASET_NAME": "folder",
            **nest({key: value for key, value in draft.settings.items() if key != "PLUGINS"}),
        },
        "searcher": recipe["searcher"]
        | {"max_length": overrides.length or {"batches": draft.steps}},
        "min_validation_period": period,
        "min_checkpoint_period": period,
        # Each path is the same in the container, so that one file works here and on a cluster.
        "bind_mounts": in_a_container(draft.settings)[1],
    }
