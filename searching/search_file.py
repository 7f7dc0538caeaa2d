"""Read a search's experiment file, and make the plain recipe for one choice of its values."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from optuna import create_study
from optuna.samplers import RandomSampler
from yacs.config import CfgNode

from unite.building import build, splits
from unite.building.datasets import DATASETS
from unite.building.experiment import Experiment, Overrides, experiment_from, read_experiment
from unite.building.named_tasks import involved
from unite.searching.searcher import read_searcher
from unite.searching.spaces import check_ranges, filled, find_spaces
from unite.settings.determined_keys import check_searcher_keys
from unite.settings.layers import flatten, nest
from unite.settings.loop import check_one_length
from unite.settings.schema import FREE, RESULT, has
from unite.training.earlier_run import refuse_other_models
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.yaml_files import to_yaml

HOLDOUT = "TRAIN.HOLDOUT"
_N_TRIED = 16
# A search around an experiment tries each of `_FACTORS` from its value over this to times this.
_N_TRIALS = 8
_FACTORS = {"BASE_LR": 3, "WEIGHT_DECAY": 10}
_DICE_WEIGHTS = (0.5, 1.0, 2.0)


class SearchFile:
    """This is a search's experiment file. It raises at once any error common to all trials."""

    def __init__(self, path: Path, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder, self._source, self._settings = folder, str(path), dict(settings)
        self._config = read_experiment(path)
        self.first_trial: dict[str, Any] = {}  # the values that are tried before any is drawn
        is_single = self._config["searcher"].get("name") == "single"
        if is_single and not find_spaces(self._config["hyperparameters"], False, self._source):
            alone = experiment_from(self._config, self._source, folder, Overrides(self._settings))
            self._config, self.first_trial = search_around(self._config, alone.cfg)
            log.info("%s has no ranges, so it is trial 1, and the others lie around it.", path)
        self.is_grid = (section := self._config["searcher"]).get("name") == "grid"
        spaces = find_spaces(self._config["hyperparameters"], self.is_grid, self._source)
        self.spaces = {key: space for key, space in spaces.items() if key not in settings}
        size = math.prod(len(space.choices) for space in self.spaces.values())
        self.searcher = read_searcher(section, size, self._source)
        if not self.spaces:
            raise UserError(
                f"{path} ranges over nothing. Give a hyperparameter as, for example, "
                "{type: categorical, vals: [1, 2]}."
            )
        self.name = str(self._config.get("name") or path.stem)
        self.example = self._first_sound()
        self.loop, cfg = self.example.loop, self.example.cfg
        if cfg.TRAIN.START_FROM:
            refuse_other_models(cfg, self.spaces, settings)
        tasks = involved(flatten(cfg))
        for key in (key for key in self.spaces if key.startswith("TASKS.")):
            if (task := key.split(".")[1]) not in tasks and "MTL.TASKS" not in self.spaces:
                raise UserError(
                    f"{path} ranges over {key}, but {task} is not among the tasks. Remove that "
                    "range, or fix it with --set."
                )
        frames = splits.validation_samples(self.example.cfg).frames
        self.share = splits.share_held_out(cfg)
        self.frees_hold_out = bool(self.share) and splits.has_split(cfg, "val")
        self.scored_on = f"a {self.share:.0%} hold-out" if self.share else "the validation split"
        self._data = {"the number of images": len(frames), "the data": splits.summary(cfg, frames)}
        log.info("Trials are scored on %s, of %d images.", self.scored_on, len(frames))

    def check_as_a_master_would(self) -> None:
        """Refuse a file that a master or its trials would refuse, though it could run here."""
        check_searcher_keys(self._config["searcher"], self._source)
        check_one_length(self._config, self._source)
        check_ranges(self._config["hyperparameters"], self._source)

    def _first_sound(self) -> Experiment:
        """Return the first randomly drawn experiment that loads without an error."""
        errors = []
        for values in self._examples():
            try:
                return self._loaded(values)
            except UserError as error:
                errors.append(error)
        raise errors[0]

    def _examples(self) -> Iterator[dict[str, Any]]:
        study = create_study(sampler=RandomSampler(0))
        for _ in range(_N_TRIED):
            params = study.ask(
                {key: space.distribution for key, space in self.spaces.items()}
            ).params
            yield {key: self.spaces[key].value(param) for key, param in params.items()}

    def _loaded(self, values: Mapping[str, Any]) -> Experiment:
        config = self._config | {"hyperparameters": filled(self._config["hyperparameters"], values)}
        loaded = experiment_from(config, self._source, self.folder, Overrides(self._settings))
        told = any(HOLDOUT in layer.parsed() for layer in loaded.layers if not layer.stored)
        if told or loaded.cfg.TRAIN.HOLDOUT or not DATASETS[loaded.cfg.DATASET_NAME].tests_on_val:
            return loaded
        settings = self._settings | {HOLDOUT: splits.HELD_OUT}
        return experiment_from(config, self._source, self.folder, Overrides(settings))

    def identity(self) -> dict[str, Any]:
        """Return everything that must stay the same for the trials to be comparable."""
        facts: dict[str, Any] = {
            f"the range of {key}": str(space.distribution) for key, space in self.spaces.items()
        }
        for key, value in flatten(self.example.cfg).items():
            if key not in self.spaces and (has(key, RESULT) or not has(key, FREE)):
                facts[key] = value
        facts |= {key: str(value) for key, value in vars(self.loop).items()}
        facts["global_batch_size"] = self.example.config["hyperparameters"]["global_batch_size"]
        facts["the rungs"] = [bracket.rungs for bracket in self.searcher.brackets]
        facts |= {"time_metric": self.searcher.time_metric, "divisor": self.searcher.divisor}
        return json.loads(json.dumps(facts | self._data))

    def recipe(self, values: Mapping[str, Any], as_trial: bool) -> str:
        """Return the YAML recipe for `values`.

        It holds its config file's settings too, and so trains from any folder.
        Unless `as_trial`, it has no hold-out.
        """
        resolved = flatten((loaded := self._loaded(values)).cfg)
        stated = {key: resolved[key] for layer in loaded.layers for key in layer.parsed()}
        config, loop = dict(loaded.config), loaded.loop
        if as_trial:
            if loop.is_halving:
                stated["TRAIN.PATIENCE"] = 0
            config.setdefault("checkpoint_storage", {"save_trial_best": 1})
        else:
            for key in (HOLDOUT, "TRAIN.SPLIT_BY_CONTENT", "TRAIN.SPLIT_BY_CLASS"):
                stated.pop(key, None)
        trial_hparams = {k: v for k, v in config["hyperparameters"].items() if k.islower()}
        config["hyperparameters"] = trial_hparams | nest(stated)
        kept = ("metric", "smaller_is_better", "max_length")
        config["searcher"] = {"name": "single"} | {
            key: value for key, value in config["searcher"].items() if key in kept
        }
        return to_yaml(config)


def search_around(config: dict[str, Any], cfg: CfgNode) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a search around an experiment, and the experiment's own value in each range.

    Every trial runs to its end, so that the first, which has those values, is a fair baseline.
    """
    ranges: dict[str, Any] = {}
    first = {key: cfg[key] for key in _FACTORS if cfg[key]}
    for key, value in first.items():
        least, most = (math.log10(value * _FACTORS[key] ** power) for power in (-1, 1))
        ranges[key] = {"type": "log", "base": 10, "minval": least, "maxval": most}
    if any(task.class_names for task in build.tasks(cfg).values()):
        first["LOSS.DICE"] = dice = float(cfg.LOSS.DICE)
        ranges["LOSS.DICE"] = {"type": "categorical", "vals": sorted({dice, *_DICE_WEIGHTS})}
    return config | {
        "hyperparameters": config["hyperparameters"] | ranges,
        "searcher": config["searcher"] | {"name": "random", "max_trials": _N_TRIALS},
    }, first
