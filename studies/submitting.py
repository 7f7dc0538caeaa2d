"""A study's runs as experiments: their configs, and the labels by which they are found again."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from determined.common.api import errors
from determined.experimental import client

from unite.settings.layers import flatten
from unite.settings.mounts import in_a_container
from unite.studies.runs import PlannedRun
from unite.studies.upload import Upload
from unite.utils.errors import UserError

_RUN, _PATHS = "unite-run-", "unite-paths-"  # the labels' beginnings, which a key follows


def labels_of(run: PlannedRun) -> list[str]:
    """Return a run's labels. The second is for machines that know its data only by the path."""
    return [_RUN + run.key, (_PATHS if run.has_data else _RUN) + run.path_key]


def labels_to_look_for(run: PlannedRun) -> list[str]:
    """Return the labels that an experiment which holds this run may have, the surest first.

    A machine that has the data passes over a run that is known to have had other data at its path.
    """
    labels = [_RUN + run.key, _RUN + run.path_key]
    return list(dict.fromkeys(labels if run.has_data else [*labels, _PATHS + run.path_key]))


def config_of(run: PlannedRun, start_trials: Sequence[int], upload: Upload) -> dict[str, Any]:
    """Return a run's experiment for a master, without its seed and its labels.

    Args:
        run: The run.
        start_trials: The number of the trial that each of its tasks starts from, if any.
        upload: The code.
    """
    config, resolved = run.experiment.config, flatten(run.experiment.cfg)
    stated = {key: resolved[key] for layer in run.experiment.layers for key in layer.parsed()}
    stated.pop("SEED", None)
    if upload.plugins:
        stated["PLUGINS"] = upload.plugins
    if start_trials:
        stated["MTL.WEIGHT_PER_TASK"] = [f"trial:{number}" for number in start_trials]
    given = config.get("bind_mounts") or []
    settings, mounts = in_a_container(stated, given)
    searcher = {
        key: value
        for key, value in config["searcher"].items()
        if key in ("metric", "smaller_is_better", "max_length")
    }
    storage = config.get("checkpoint_storage") or {}
    n_latest = storage.get("save_trial_latest") or 1  # the last checkpoint holds the result
    name = [config.get("name") or "unite", run.row]
    if len(tasks := resolved["MTL.TASKS"]) == 1:
        name += tasks
    return {key: value for key, value in config.items() if key != "reproducibility"} | {
        "name": " / ".join(map(str, name)),
        "entrypoint": upload.entrypoint,
        "hyperparameters": {k: v for k, v in config["hyperparameters"].items() if k.islower()}
        | settings,
        "searcher": {"name": "grid", "max_concurrent_trials": 0, "metric": "validation_loss"}
        | searcher,
        # A path that this machine lacks may be in the image, or on a volume of the pod.
        "bind_mounts": [m for m in mounts if m in given or os.path.exists(m["host_path"])],
        "checkpoint_storage": storage | {"save_trial_latest": n_latest},
    }


def submit(
    master: client.Determined, config: Mapping[str, Any], runs: Sequence[PlannedRun], upload: Upload
) -> client.Experiment:
    """Create one grid over the seeds of `runs`, which have the same `config`.

    The labels are part of the request, so an experiment never exists without them.
    """
    labels = [*(config.get("labels") or []), *(label for run in runs for label in labels_of(run))]
    seeds = {"type": "categorical", "vals": [run.seed for run in runs]}
    grid = {
        "labels": list(dict.fromkeys(labels)),
        "hyperparameters": config["hyperparameters"] | {"SEED": seeds},
    }
    # As JSON, since the master reads YAML 1.1, in which a class that is named `no` is no text.
    file = upload.folder.with_name("experiment.json")
    file.write_text(json.dumps({**config, **grid}, ensure_ascii=False), encoding="utf-8")
    try:
        with redirect_stdout(io.StringIO()):  # where the SDK counts the files
            return master.create_experiment(file, upload.folder)
    except (errors.APIException, errors.ForbiddenException, ValueError) as error:
        raise UserError(
            f"The master did not take the experiment for {runs[0].name}: {error}\nCorrect "
            f"{runs[0].file.path}, and give the same command."
        ) from None
