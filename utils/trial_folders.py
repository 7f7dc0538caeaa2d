"""Trial folders: the one that is running, finding an experiment's, and writing a new one."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from unite.utils.errors import UserError

INSTALLED = Path(__file__).resolve().parents[1]
OWN_DATA_RECIPE = "experiments/folder/dinov2.yaml"  # what reads a data set that is given alone

_NOT_CODE = ("const.yaml", "distributed.yaml", "startup-hook.sh", ".detignore", "Dockerfile")
_NOT_SHIPPED = ("tests", "benchmarks")


def or_installed(path: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """Return `folder / path`, or if that does not exist, the installed recipe of that name."""
    local = folder / Path(path).expanduser()
    return local if local.exists() or not (INSTALLED / path).is_file() else INSTALLED / path


def trial_folder_of(experiment: Path) -> Path | None:
    """Return the nearest folder above the experiment file that holds model_def.py, if any."""
    parents = experiment.resolve().parents
    return next((folder for folder in parents if (folder / "model_def.py").is_file()), None)


def is_built_in_trial(module: str, folder: Path) -> bool:
    """Return whether the module of an entrypoint in `folder` stands for unite's own trial."""
    return module == "model_def" and (
        (folder / "modules").is_dir() or not (folder / "model_def.py").is_file()
    )


def code_files(folder: Path) -> Iterator[Path]:
    """Yield the files of a folder's code and packages, but not of a trial folder inside it."""
    suffixes = (".py",) if (folder / "model_def.py").exists() else (".py", ".html")  # templates
    for path in sorted(folder.iterdir()):
        if path.suffix in suffixes and path.is_file():
            yield path
        elif (
            path.name not in _NOT_SHIPPED
            and not path.is_symlink()
            and os.path.isfile(path / "__init__.py")
            and not (path / "model_def.py").exists()
        ):
            yield from code_files(path)


def has_other_code(folder: Path) -> bool:
    """Return whether `folder` holds a copy of unite that differs from the running one."""
    if not (folder / "modules").is_dir() or folder.samefile(INSTALLED):
        return False
    names = [path.relative_to(INSTALLED) for path in code_files(INSTALLED)]
    return any(filecmp.cmpfiles(INSTALLED, folder, names)[1:])


def copy_files(source: Path, files: list[Path], target: Path) -> None:
    """Copy `files` into `target`, keeping their paths relative to `source`."""
    for file in files:
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def write_trial_folder(folder: Path) -> None:
    """Copy the code and the recipes into `folder`. After a failure, remove what was copied."""
    files = [*(INSTALLED / name for name in _NOT_CODE), *code_files(INSTALLED)]
    files += INSTALLED.glob("experiments/*/*.yaml")
    tops = list(dict.fromkeys(folder / file.relative_to(INSTALLED).parts[0] for file in files))
    if taken := next(filter(os.path.lexists, tops), None):
        raise UserError(f"{taken} exists. Give a new folder.")
    try:
        copy_files(INSTALLED, files, folder)
    except BaseException as error:
        for path in filter(os.path.lexists, tops):  # leftovers would block the next try
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if isinstance(error, OSError):
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Nothing was left."
            ) from None
        raise
