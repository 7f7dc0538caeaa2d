"""Reading an experiment's hyperparameters: four that the trial reads, and the settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unite.settings.layers import Layer
from unite.settings.schema import RUN_SECTION, SCHEMA
from unite.settings.values import integer, parse, switch, text
from unite.utils.errors import UserError, unknown
from unite.utils.trial_folders import or_installed
from unite.utils.yaml_files import read_yaml

_OWN = ("global_batch_size", "n_workers", "config", "debug")
_FIRST_VALUE = {
    "const": lambda space: space["val"],
    "categorical": lambda space: space["vals"][0],
    "int": lambda space: space["minval"],
    "double": lambda space: space["minval"],
    "log": lambda space: space["base"] ** space["minval"],
}


@dataclass(frozen=True)
class Hyperparameters:
    """An experiment's checked hyperparameters, with its settings as layers."""

    global_batch_size: int
    n_workers: int
    debug: bool
    layers: list[Layer]  # the yacs file, then the other hyperparameters


def read_hyperparameters(
    raw: Mapping[str, Any], folder: Path, source: str = "hyperparameters"
) -> Hyperparameters:
    """Check the hyperparameters, and read the file of settings that `config` names.

    `folder` is where `config` and other relative paths start from.
    """
    values = {key: _pick(value, key, source) for key, value in raw.items()}
    for key in values:
        if key not in _OWN and str(key).islower():  # settings are in capitals
            raise UserError(f"{source}: {unknown('the hyperparameter', key, [*_OWN, *SCHEMA])}")
    if "global_batch_size" not in values:
        raise UserError(f"{source}: global_batch_size is missing. Add it to the hyperparameters.")
    layers = []
    if config := parse(text, values.get("config"), "config", source):
        path = or_installed(config, folder)
        if not path.is_file():
            raise UserError(
                f"{source}: config names {path}, which is not a file. Correct the path."
            )
        settings = read_yaml(path)
        stored = settings.pop(RUN_SECTION, None) is not None
        layers.append(Layer(settings, str(path), folder, stored))
    layers.append(Layer({k: v for k, v in values.items() if k not in _OWN}, source, folder))
    return Hyperparameters(
        parse(integer(1), values["global_batch_size"], "global_batch_size", source),
        parse(integer(0), values.get("n_workers", 0), "n_workers", source),
        parse(switch, values.get("debug", False), "debug", source),
        layers,
    )


def _pick(value: Any, key: str, source: str) -> Any:
    """Replace each search space by its first value. Without a master, no searcher has done so."""
    if not isinstance(value, Mapping):
        return value
    if "type" not in value:
        return {name: _pick(inner, f"{key}.{name}", source) for name, inner in value.items()}
    try:
        return _FIRST_VALUE[value["type"]](value)
    except (LookupError, TypeError):
        raise UserError(
            f"{source}: {key} is {dict(value)}, which is no complete search space. "
            f"Give a value, or a type ({', '.join(_FIRST_VALUE)}) with its fields."
        ) from None
