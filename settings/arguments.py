"""Checking the arguments that the public functions share. `import unite` imports this file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unite.utils.errors import UserError
from unite.utils.parts import load_plugins

if TYPE_CHECKING:
    from unite.settings.layers import Layer

Place = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


def as_path(place: Place) -> Path:
    return Path(os.path.expanduser(place))


def as_paths(places: Place | Iterable[Place]) -> list[Path]:
    return list(map(as_path, [places] if isinstance(places, str | os.PathLike) else places))


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def output_file(place: Place, *suffixes: str, inputs: Iterable[Place]) -> Path:
    """Return the path of an output file, after checking its suffix, and that it is no input.

    Of an input that is a run or a checkpoint's folder, every checkpoint's weights count.
    """
    if (path := as_path(place)).suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"{path} must end in {' or '.join(suffixes)}, and be no folder.")
    for source in as_paths(inputs):
        for file in (source, *source.glob("checkpoints/*/state_dict.pth")):
            if path.exists() and file.exists() and path.samefile(file):
                raise UserError(
                    f"{path} is an input, and would be written over. Give another name."
                )
    return path


def check_counts(least: int = 1, **counts: int | None) -> None:
    """Refuse each count that is neither None nor a whole number from `least`."""
    for name, count in counts.items():
        if count is not None and not (type(count) is int and least <= count < 2**32):
            raise UserError(f"{name} must be a whole number from {least}, not {count!r}.")


def as_layer(settings: Settings) -> "Layer":
    """Check the caller's settings, and import the plug-ins that they name."""
    from unite.settings.layers import Layer

    if not isinstance(settings or {}, Mapping):
        raise UserError(f'settings must be a dict such as {{"BASE_LR": 0.01}}, not {settings!r}.')
    layer = Layer(settings or {}, getattr(settings, "source", "settings"), Path.cwd())
    load_plugins(layer.parsed().get("PLUGINS", []))
    return layer
