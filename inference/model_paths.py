"""Finding the model that a command's `run` stands for."""

from pathlib import Path

from unite.building import build
from unite.inference.trained import stored_settings
from unite.settings.arguments import Place, as_path
from unite.storage.checkpoint import is_exported, read_without_weights
from unite.storage.selection import find_checkpoint, short_names, tell_choice
from unite.utils.errors import UserError


def model_path(run: Place, best: bool, trust: bool) -> Path:
    """Return the path of an exported file that may be opened, or that of the run's checkpoint."""
    if not is_exported(path := as_path(run)):
        return checkpoint_path(run, best)
    if path.suffix.lower() != ".onnx" and not trust:
        raise UserError(
            f"Opening {path} can run any code that its author put in it. If you trust the file, "
            "add --trust (in Python, trust=True). An .onnx or a .pth file needs no trust."
        )
    return path


def named_model_paths(runs: list[Path], best: bool, trust: bool) -> dict[str, Path]:
    """Return each run's `model_path`, by a short name that tells it from the others."""
    if not runs:
        raise UserError("There is no run to score. Give one or more.")
    return {name: model_path(path, best, trust) for path, name in short_names(runs).items()}


def checkpoint_path(run: Place, best: bool) -> Path:
    """Return the path of the run's latest or best checkpoint, and log which one it is."""
    chosen = find_checkpoint(path := as_path(run), best)
    tell_choice(path, chosen, best, build.tasks(stored_settings(read_without_weights(chosen))))
    return chosen
