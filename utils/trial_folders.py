"""Trial folders: the one that is running, finding an experiment's, and writing a new one."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from unite.utils.errors import UserError

INSTALLED = Path(__file__).resolve().parents[1]

_NOT_CODE = ("const.yaml", "distributed.yaml", "startup-hook.sh", ".detignore", "Dockerfile")
_NOT_SHIPPED = ("tests", "benchmarks")


def or_installed(path: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """`path` from `folder`, or where there is none, the installed recipe of that name."""
    own = folder / Path(path).expanduser()
    return own if own.exists() or not (INSTALLED / path).is_file() else INSTALLED / path


def trial_folder_of(experiment: Path) -> Path | None:
    """The nearest at or above it."""
    parents = experiment.resolve().parents
    return next((folder for folder in parents if (folder / "model_def.py").is_file()), None)


def code_files(folder: Path) -> Iterator[Path]:
    """Its Python files and packages, but no other trial folder that lies in it."""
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
    """Whether it holds a copy of unite that differs from the one that is running."""
    own = [path.relative_to(INSTALLED) for path in code_files(INSTALLED)]
    return (folder / "modules").is_dir() and any(filecmp.cmpfiles(INSTALLED, folder, own)[1:])


def copy_files(source: Path, files: list[Path], target: Path) -> None:
    for file in files:
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def write_trial_folder(folder: Path) -> None:
    files = [*(INSTALLED / name for name in _NOT_CODE), *code_files(INSTALLED)]
    files += INSTALLED.glob("experiments/*/*.yaml")
    tops = list(dict.fromkeys(folder / file.relative_to(INSTALLED).parts[0] for file in files))
    for taken in filter(os.path.lexists, tops):
        raise UserError(f"{taken} exists. Give a new folder.")
    try:
        copy_files(INSTALLED, files, folder)
    except BaseException as error:
        for path in filter(os.path.lexists, tops):  # which would block the next try
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if isinstance(error, OSError):
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Nothing was left."
            ) from None
        raise
